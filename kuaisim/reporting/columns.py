"""The columns that a leaderboard can have, and the text of each row in them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kuaisim.core.errors import InputError
from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.leaderboard import ORACLES, TIERS, Standing, TierResult
from kuaisim.reporting.boards import Board
from kuaisim.reporting.tables import (
    ADDED_FORMAT,
    FORMATS,
    LOWER_IS_BETTER,
    heading,
    interval,
    is_added,
    number,
)

NOT_METRICS = ("seeds", "difference", "p", "significant", "gap_closed")


@dataclass(frozen=True)
class Column:
    header: str
    texts: Mapping[str, str]
    """Each label's text."""
    best: set[str] = field(default_factory=set)
    """The labels with the best value."""


def metric_named(name: str, board: Board) -> str | None:
    """Find a metric by its full name, as in `session/depth`, or by its last part."""
    found = [it for it in board.rows[0].metrics if f"/{it}".endswith(f"/{name}")]
    nearest = [it for it in found if it.count("/") == min(it.count("/") for it in found)]
    if len(nearest) > 1:
        raise InputError(f"{name} could be {' or '.join(nearest)}. Give the full name.")
    return nearest[0] if nearest else None


def short(metric: str) -> str:
    return metric.partition("/")[2]


def default_names(board: Board, tier: str) -> Iterator[str]:
    primary, first = TIERS[tier].primary_metric, board.rows[0]
    yield from ("seeds", primary, "difference", "p", "significant", "gap_closed")
    yield from (it for it in FORMATS if it.startswith(f"{tier}/") and it != primary)
    if tier == TASKS[board.task].tier:
        yield from filter(is_added, first.metrics)


def column(name: str, board: Board, tier: str) -> Column | None:
    """Return None if the board has no such values. Comparisons are on the tier's primary metric."""
    results = {row.label: row.tiers[tier] for row in board.rows}
    first = board.rows[0].tiers[tier]
    if name == "seeds":
        return Column("seeds", {row.label: str(row.seeds) for row in board.rows})
    if name == "difference":
        spec = f"+{FORMATS[TIERS[tier].primary_metric]}"
        texts = {label: _difference(it, spec) for label, it in results.items()}
        return Column(f"vs {first.baseline or 'leader'}", texts)
    if name == "p":
        texts = {label: _p_value(it) for label, it in results.items()}
        return Column("p (Holm)", texts) if first.baseline else None
    if name == "significant":
        words = {True: "yes", False: "no", None: ""}
        return Column("significant", {label: words[it.real] for label, it in results.items()})
    if name == "gap_closed":
        texts = {label: number(it.gap_closed, ".0%") for label, it in results.items()}
        return None if first.gap_closed is None else Column("gap closed", texts)
    metric = metric_named(name, board)
    return metric_column(metric, board.rows) if metric else None


def metric_column(metric: str, rows: Sequence[Standing]) -> Column:
    spec = FORMATS.get(metric, ADDED_FORMAT)
    texts = {row.label: interval(row.metrics[metric], spec) for row in rows}
    if metric not in FORMATS:  # Nothing says whether more of it is better.
        return Column(metric if is_added(metric) else heading(metric), texts)
    means = {it.label: it.metrics[metric]["mean"] for it in rows if it.algorithm not in ORACLES}
    return Column(heading(metric), texts, best_of(means, spec, metric in LOWER_IS_BETTER))


def best_of(values: Mapping[str, float | None], spec: str, lowest: bool = False) -> set[str]:
    """Return the labels whose value prints as the best one does, unless all of several do."""
    known = {label: it for label, it in values.items() if it is not None}
    best = (min if lowest else max)(known.values(), default=0)
    labels = {label for label, it in known.items() if format(it, spec) == format(best, spec)}
    return set() if len(labels) == len(known) > 1 else labels


def _difference(result: TierResult, spec: str) -> str:
    if result.baseline:
        return interval(result.vs_baseline, spec) if result.vs_baseline else "baseline"
    return interval(result.vs_leader, spec) if result.vs_leader else "leader"


def _p_value(result: TierResult) -> str:
    if result.vs_baseline is None:
        return ""
    is_tiny = result.p_holm is not None and result.p_holm < 0.001
    return "<0.001" if is_tiny else number(result.p_holm, ".3f")
