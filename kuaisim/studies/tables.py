"""Figures as text, for a terminal or a page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Table:
    """The first column is names, and the others are figures."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""


def number(value: float | None, form: str = ".4f") -> str:
    return "-" if value is None else format(value, form)


def interval(estimate: Mapping[str, Any], form: str = ".3f") -> str:
    """`mean ± half`, or the mean alone where there is no interval."""
    half = (estimate["high"] - estimate["low"]) / 2
    return format(estimate["mean"], form) + (f" ± {half:{form.lstrip('+')}}" if half else "")
