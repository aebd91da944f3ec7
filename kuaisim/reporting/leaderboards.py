"""Turns a report into tables and notes, which every output format shares."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.leaderboard import ORACLES, TIERS, row_notes
from kuaisim.reporting.aggregate import aggregates
from kuaisim.reporting.boards import Board, Report
from kuaisim.reporting.columns import Column, best_of, column, default_names, metric_column
from kuaisim.reporting.tables import INTERVALS, Table, heading, interval, number, row_name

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
