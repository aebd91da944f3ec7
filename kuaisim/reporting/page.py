"""Renders one HTML file that needs no network. All text in it is escaped."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jinja2
from plotly.offline import get_plotlyjs

from kuaisim.reporting.charts import Charts
from kuaisim.reporting.tables import Table


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]
    warn: bool = False


@dataclass(frozen=True)
class Details:
    """Text that stays folded until its summary is clicked."""

    summary: str
    text: str


Part = str | Heading | Bullets | Details | Table | Charts


def render(title: str, parts: Iterable[Part]) -> str:
    loader = jinja2.PackageLoader(__package__, "")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return templates.get_template("page.html").render(
        title=title, parts=list(parts), plotly=get_plotlyjs()
    )
