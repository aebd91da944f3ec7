"""Tables and number formats, for a terminal or a page."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

INTERVALS = "Intervals are 95%, over the evaluation's users and, where there are several, seeds."


@dataclass(frozen=True)
class Table:
    """The first column holds names, and the others hold numbers."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    best: frozenset[tuple[int, int]] = frozenset()
    """The row and the column of each value that LaTeX sets in bold."""
    note: str = ""
    """What a LaTeX caption adds, since a paper shows the table without the report's notes."""
    is_text: bool = False
    """Whether every column holds text, which a page then wraps."""
    is_wide: bool = False
    """Whether LaTeX sets it across both columns of a page, and shrinks it to fit."""
    set_aside: Sequence[str] = ()
    """The names of the rows whose values cannot be the best."""


def in_words(names: Iterable[str]) -> str:
    """Join one or more names, as in "a, b and c"."""
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def scenario_note(labels: Sequence[str]) -> str:
    return f"Scenarios are assumptions, not findings from the log: {', '.join(labels)}."


def gap_note(ends: Sequence[str]) -> str:
    return f"Gap closed runs from {ends[0]} (0%) to {ends[1]} (100%)."


def heading(metric: str) -> str:
    """Name a metric in words: `session/total_reward` becomes "total reward"."""
    name = metric.partition("/")[2].replace("_l_reward", "_L-reward").replace("_", " ")
    return "ILD" if name == "ild" else name.replace("/", ": ")


def number(value: float | None, spec: str = ".4f") -> str:
    return "-" if value is None else format(value, spec)


def side_by_side(values: Iterable[float | None], spec: str = ".4f") -> str:
    return " / ".join(number(value, spec) for value in values)


def interval(estimate: Mapping[str, Any], spec: str = ".3f") -> str:
    """Format `mean ± half-width`, or the mean alone where there is no interval."""
    half = (estimate["high"] - estimate["low"]) / 2
    mean = format(estimate["mean"], spec)
    return f"{mean} ± {format(half, spec.lstrip('+'))}" if half else mean
