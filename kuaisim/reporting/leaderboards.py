"""A report's leaderboards, in no format yet."""

from collections import defaultdict
from collections.abc import Iterator

from kuaisim.envs.registry import TASKS
from kuaisim.reporting.boards import Board, Report
from kuaisim.reporting.standings import TIERS, Standing
from kuaisim.reporting.tables import FORMS, Table, heading, interval, number

NOTES = (
    "Intervals are 95%: over seeds where there are several, and otherwise over users.",
    "The leader is the best row but myopic_oracle. A paired difference from it is real if its "
    "interval excludes zero, with no correction for the number of rows. With one seed, that "
    "speaks of two policies, not of their algorithms.",
    "Gap closed runs from random (0%) to myopic_oracle (100%). A lower return day is better.",
)


def parts(report: Report) -> Iterator[Table | str]:
    yield from side_by_side(report)
    for board in report.boards:
        yield from leaderboards(board)
    yield from (*NOTES, *report.notes)


def leaderboards(board: Board) -> Iterator[Table]:
    for tier in board.rows[0].tiers:
        ranked = sorted(board.rows, key=lambda row: row.tiers[tier].rank)
        cells = [_cells(row, tier) for row in ranked]
        rows = [[row.label, *of.values()] for row, of in zip(ranked, cells, strict=True)]
        yield Table(["", *cells[0]], rows, f"{board.name}, {board.task} task: {tier} tier")


def side_by_side(report: Report) -> Iterator[Table]:
    """A column for each board of a task. The paper preset never shares even this."""
    tasks = defaultdict(list)
    for board in report.boards:
        tasks[board.task, board.preset].append(board)
    for (task, _), boards in tasks.items():
        if len(boards) > 1:
            metric = TASKS[task].primary_metric
            columns = [{row.label: row.metrics[metric] for row in it.rows} for it in boards]
            rows = [
                [
                    label,
                    *(interval(of[label], FORMS[metric]) if label in of else "-" for of in columns),
                ]
                for label in sorted({label for of in columns for label in of})
            ]
            caption = f"{task} task: {heading(metric)}, side by side. Compare within a column"
            yield Table(["", *(board.name for board in boards)], rows, caption)


def _cells(row: Standing, tier: str) -> dict[str, str]:
    """By heading."""
    metric, place = TIERS[tier].primary_metric, row.tiers[tier]
    cells = {"seeds": str(row.seeds), heading(metric): interval(row.metrics[metric], FORMS[metric])}
    cells["vs leader"] = (
        interval(place.vs_leader, f"+{FORMS[metric]}") if place.vs_leader else "leader"
    )
    cells["real"] = {True: "yes", False: "no", None: ""}[place.real]
    if place.gap_closed is not None:
        cells["gap closed"] = number(place.gap_closed, ".0%")
    for name, form in FORMS.items():
        if name.startswith(f"{tier}/") and name != metric and name in row.metrics:
            cells[heading(name)] = interval(row.metrics[name], form)
    return cells
