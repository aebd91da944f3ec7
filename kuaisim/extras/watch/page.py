"""Renders recorded episodes as one HTML file that needs no network."""

from collections.abc import Mapping
from typing import Any

import jinja2


def render(recorded: Mapping[str, Any]) -> str:
    """`recorded` is the result of `episodes.watch`, with the names under `policies`."""
    loader = jinja2.PackageLoader(__package__, "")
    templates = jinja2.Environment(loader=loader, autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates.get_template("page.html").render(data=recorded)
