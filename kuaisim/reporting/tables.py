"""Tables and number formats, for a terminal or a page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

FORMATS = {
    "request/avg_l_reward": ".3f",
    "request/max_l_reward": ".2f",
    "request/coverage": ".0f",
    "request/ild": ".3f",
    "session/total_reward": ".2f",
    "session/depth": ".2f",
    "session/avg_reward": ".3f",
    "retention/return_day": ".3f",
    "retention/user_retention": ".3f",
    "retention/churn": ".4f",
}
"""The metrics that leaderboards show, and their formats."""
LOWER_IS_BETTER = ("retention/return_day", "retention/churn")
INTERVALS = "Intervals are 95%, over the evaluation's users and, where there are several, seeds."
ADDED_FORMAT = ".3f"
DIVERSITY = ("request/coverage", "request/ild")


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


def is_added(metric: str) -> bool:
    """Whether a scenario or `evaluation.metrics` added it. Leaderboards show all such metrics."""
    return metric.startswith(("scenario/", "metric/"))


def scenario_note(labels: Sequence[str]) -> str:
    return f"Scenarios are assumptions, not findings from the log: {', '.join(labels)}."


def row_name(label: str, offline: bool) -> str:
    return label + " (offline)" * offline


def heading(metric: str) -> str:
    name = metric.partition("/")[2].replace("_l_reward", "_L-reward").replace("_", " ")
    return "ILD" if name == "ild" else name.replace("/", ": ")


def number(value: float | None, spec: str = ".4f") -> str:
    return "-" if value is None else format(value, spec)


def interval(estimate: Mapping[str, Any], spec: str = ".3f") -> str:
    """Format `mean ± half-width`, or the mean alone where there is no interval."""
    half = (estimate["high"] - estimate["low"]) / 2
    return format(estimate["mean"], spec) + (f" ± {half:{spec.lstrip('+')}}" if half else "")
