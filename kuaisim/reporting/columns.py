"""The columns of a leaderboard's table, which `run`, `sweep` and `report` share."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kuaisim.core.errors import InputError
from kuaisim.evaluation.leaderboard import ORACLES, TIERS, LeaderboardRow, TierResult
from kuaisim.reporting.tables import Table, heading, interval, number

NOT_METRICS = ("seeds", "difference", "p", "significant", "gap_closed")
"""The columns that a user can choose besides the metrics."""
LOWER_IS_BETTER = ("retention/return_day", "retention/churn")
_FORMATS = {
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
"""The standard metrics, with their number formats. A tier's table shows those of that tier."""
_OTHER_FORMAT = ".3f"


@dataclass(frozen=True)
class Column:
    header: str
    texts: Mapping[str, str]
    """Each label's text."""
    best: set[str] = field(default_factory=set)
    """The labels with the best value."""


def tier_table(
    rows: Sequence[LeaderboardRow], tier: str, chosen: Sequence[str] | None = None
) -> Table:
    """Lay out the rows in the order of their rank on this tier, with the chosen columns if any."""
    ranked = sorted(rows, key=lambda row: row.tiers[tier].rank)
    columns = []
    for name in chosen or _default_names(rows[0], tier):
        columns += _columns_named(name, rows, tier)
    names = {row.label: row_name(row.label, row.offline) for row in ranked}
    return table_of(names, columns, set_aside=oracles_of(rows))


def oracles_of(rows: Iterable[LeaderboardRow]) -> list[str]:
    """List the labels that can neither lead a table nor have its best value."""
    return list(dict.fromkeys(row.label for row in rows if row.algorithm in ORACLES))


def _default_names(row: LeaderboardRow, tier: str) -> list[str]:
    """A row that has lifts over the task's baselines shows those, and not its leader's lead."""
    primary = TIERS[tier].primary_metric
    comparisons = ["lift"] if row.lift else ["difference", "p", "significant"]
    names = ["seeds", primary, *comparisons, "gap_closed"]
    names += [name for name in _FORMATS if name.startswith(f"{tier}/") and name != primary]
    if tier == row.own_tier:
        names += [name for name in row.metrics if _is_added(name)]
    return names


def _columns_named(name: str, rows: Sequence[LeaderboardRow], tier: str) -> list[Column]:
    """The list is empty if the rows have no such values. Comparisons are on the primary metric."""
    results = {row.label: row.tiers[tier] for row in rows}
    first = rows[0].tiers[tier]
    primary = TIERS[tier].primary_metric
    signed = f"+{_FORMATS[primary]}"
    if name == "seeds":
        return [Column("seeds", {row.label: str(row.seeds) for row in rows})]
    if name == "lift" and rows[0].lift:
        columns = []
        for baseline in rows[0].lift:
            texts = {row.label: interval(row.lift[baseline][primary], signed) for row in rows}
            columns.append(Column(f"vs {baseline}", texts))
        return columns
    if name == "difference":
        texts = {label: _difference(result, signed) for label, result in results.items()}
        return [Column(f"vs {first.baseline or 'leader'}", texts)]
    if name == "p":
        texts = {label: _p_value(result) for label, result in results.items()}
        return [Column("p (Holm)", texts)] if first.baseline else []
    if name == "significant":
        words = {True: "yes", False: "no", None: ""}
        texts = {label: words[result.significant] for label, result in results.items()}
        return [Column("significant", texts)]
    if name == "gap_closed":
        texts = {label: number(result.gap_closed, ".0%") for label, result in results.items()}
        return [] if first.gap_closed is None else [Column("gap closed", texts)]
    metric = metric_named(name, rows)
    return [metric_column(metric, rows)] if metric else []


def format_of(metric: str) -> str:
    return _FORMATS.get(metric, _OTHER_FORMAT)


def metric_column(metric: str, rows: Sequence[LeaderboardRow]) -> Column:
    spec = format_of(metric)
    texts = {row.label: interval(row.metrics[metric], spec) for row in rows}
    if metric not in _FORMATS:  # No value is marked as best, since more of it may be worse.
        return Column(metric if _is_added(metric) else heading(metric), texts)
    means = {row.label: row.metrics[metric]["mean"] for row in rows if row.algorithm not in ORACLES}
    return Column(heading(metric), texts, best_of(means, spec, metric in LOWER_IS_BETTER))


def metric_named(name: str, rows: Sequence[LeaderboardRow]) -> str | None:
    """Find a metric by its full name, as in `session/depth`, or by its last part."""
    matches = [metric for metric in rows[0].metrics if f"/{metric}".endswith(f"/{name}")]
    if not matches:
        return None
    fewest_parts = min(metric.count("/") for metric in matches)
    nearest = [metric for metric in matches if metric.count("/") == fewest_parts]
    if len(nearest) > 1:
        raise InputError(f"{name} could be {' or '.join(nearest)}. Give the full name.")
    return nearest[0]


def best_of(values: Mapping[str, float | None], spec: str, lowest: bool = False) -> set[str]:
    """Return the labels whose value prints as the best one does. If all tie, none is best."""
    known = {label: value for label, value in values.items() if value is not None}
    best = min(known.values(), default=0) if lowest else max(known.values(), default=0)
    labels = {label for label, value in known.items() if format(value, spec) == format(best, spec)}
    return set() if len(labels) == len(known) > 1 else labels


def table_of(
    names: Mapping[str, str],
    columns: Sequence[Column],
    caption: str = "",
    note: str = "",
    set_aside: Collection[str] = (),
) -> Table:
    """`names` maps each row's key in the columns to the name that is shown, in the rows' order."""
    rows = []
    best = set()
    for row, (key, name) in enumerate(names.items()):
        rows.append([name, *(column.texts.get(key, "-") for column in columns)])
        best |= {(row, place) for place, column in enumerate(columns, 1) if key in column.best}
    headers = ["", *(column.header for column in columns)]
    aside = [name for key, name in names.items() if key in set_aside]
    return Table(headers, rows, caption, frozenset(best), note, set_aside=aside)


def row_name(label: str, offline: bool) -> str:
    return f"{label} (offline)" if offline else label


def _is_added(metric: str) -> bool:
    """Whether a scenario or `evaluation.metrics` added the metric."""
    return metric.startswith(("scenario/", "metric/"))


def _difference(result: TierResult, spec: str) -> str:
    if result.baseline:
        return interval(result.vs_baseline, spec) if result.vs_baseline else "baseline"
    return interval(result.vs_leader, spec) if result.vs_leader else "leader"


def _p_value(result: TierResult) -> str:
    if result.vs_baseline is None:
        return ""
    is_tiny = result.p_holm is not None and result.p_holm < 0.001
    return "<0.001" if is_tiny else number(result.p_holm, ".3f")
