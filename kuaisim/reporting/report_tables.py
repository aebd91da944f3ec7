"""Turns a report into tables and notes, which every output format shares."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kuaisim.core.errors import InputError
from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.leaderboard import ORACLES, TIERS, LeaderboardRow, TierResult, row_notes
from kuaisim.reporting.aggregate import aggregates
from kuaisim.reporting.grouping import Board, Report
from kuaisim.reporting.tables import (
    ADDED_FORMAT,
    FORMATS,
    INTERVALS,
    LOWER_IS_BETTER,
    Table,
    heading,
    interval,
    is_added,
    number,
    row_name,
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


def metric_column(metric: str, rows: Sequence[LeaderboardRow]) -> Column:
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


_ONE_SEED = "With one seed, this compares two policies, not their algorithms."


def parts(report: Report) -> Iterator[Table | str]:
    yield from across_scenarios(report)
    yield from side_by_side(report)
    for board in report.boards:
        yield from leaderboards(board, report.options.columns)
    yield from (*explanations(report), *report.notes)


def explanations(report: Report) -> Iterator[str]:
    yield INTERVALS
    if any(board.baseline is None for board in report.boards):
        yield (
            "The leader is the best row other than myopic_oracle and planner. A paired difference "
            "from it is significant if its interval excludes zero, with no correction for the "
            f"number of rows. {_ONE_SEED}"
        )
    if report.options.baseline is not None:
        yield (
            f"A paired difference from {report.options.baseline} is significant if p is below "
            "0.05. The p-values are from two-sided t-tests, with Holm's correction for the number "
            f"of rows in the table. The intervals are not corrected. {_ONE_SEED}"
        )
    yield "Gap closed runs from random (0%) to planner, or without one to myopic_oracle (100%)."
    if any(board.task == "retention" for board in report.boards):
        yield "A lower return day is better."


def leaderboards(board: Board, chosen: Sequence[str] | None = None) -> Iterator[Table]:
    """Yield a table for each tier, or one table of the chosen columns, ranked as the task is."""
    for tier in [TASKS[board.task].tier] if chosen else board.rows[0].tiers:
        ranked = sorted(board.rows, key=lambda row: row.tiers[tier].rank)
        names = {row.label: row_name(row.label, row.offline) for row in ranked}
        found = (column(name, board, tier) for name in chosen or default_names(board, tier))
        note = " ".join([INTERVALS, *row_notes(ranked)])
        if board.baseline and (not chosen or {"p", "significant"} & {*chosen}):
            note += (
                f" Differences in {heading(TIERS[tier].primary_metric)} from {board.baseline} are "
                f"tested with Holm's correction for {len(ranked) - 1} comparisons."
            )
        caption = board.title if chosen else f"{board.title}: {tier} tier"
        yield _table(names, [it for it in found if it], caption, note)


def across_scenarios(report: Report) -> Iterator[Table]:
    rows = [row for board in report.boards for row in board.rows]
    offline = {row.label for row in rows if row.offline}
    oracles = {row.label for row in rows if row.algorithm in ORACLES}

    def shares(header: str, values: Mapping[str, float | None], spec: str) -> Column:
        best = best_of({label: it for label, it in values.items() if label not in oracles}, spec)
        return Column(header, {label: number(it, spec) for label, it in values.items()}, best)

    for found in aggregates(report.boards):
        columns = [
            shares(board, {it.label: it.gap_closed[board] for it in found}, ".0%")
            for board in found[0].gap_closed
        ]
        scores = {it.label: it.score for it in found if it.score}
        best = shares("mean", {label: it["mean"] for label, it in scores.items()}, ".1%").best
        columns.append(
            Column("mean", {key: interval(it, ".1%") for key, it in scores.items()}, best)
        )
        names = {it.label: row_name(it.label, it.label in offline) for it in found}
        caption = f"{found[0].task} task: gap closed from random to planner, and its mean"
        yield _table(names, columns, caption, INTERVALS)


def side_by_side(report: Report) -> Iterator[Table]:
    """Give each board of a task a column. The paper preset always has a separate table."""
    tasks = defaultdict(list)
    for board in report.boards:
        tasks[board.task, board.preset].append(board)
    for (task, _), boards in tasks.items():
        if len(boards) > 1:
            metric, columns = TASKS[task].primary_metric, []
            for board in boards:
                values = metric_column(metric, board.rows)
                names = {row.label: row_name(row.label, row.offline) for row in board.rows}
                texts = {names[label]: text for label, text in values.texts.items()}
                columns.append(Column(board.name, texts, {names[it] for it in values.best}))
            every = sorted({name for it in columns for name in it.texts})
            caption = f"{task} task: {heading(metric)}, side by side. Compare within a column"
            yield _table({name: name for name in every}, columns, caption, INTERVALS)


def _table(names: Mapping[str, str], columns: Sequence[Column], caption: str, note: str) -> Table:
    """`names` maps each row's key in the columns to the name that is shown, in the rows' order."""
    rows = [[name, *(it.texts.get(key, "-") for it in columns)] for key, name in names.items()]
    best = frozenset(
        (row, place)
        for row, key in enumerate(names)
        for place, it in enumerate(columns, 1)
        if key in it.best
    )
    return Table(["", *(it.header for it in columns)], rows, caption, best, note)
