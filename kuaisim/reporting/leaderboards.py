"""Turns a report into tables and notes, which every output format shares."""

from collections import defaultdict
from collections.abc import Iterator

from kuaisim.envs.registry import TASKS
from kuaisim.reporting.aggregate import aggregates
from kuaisim.reporting.boards import Board, Report
from kuaisim.reporting.standings import TIERS, Standing
from kuaisim.reporting.tables import (
    ADDED_FORMAT,
    FORMATS,
    Table,
    heading,
    interval,
    is_added,
    number,
    row_name,
)

NOTES = (
    "Intervals are 95%: over seeds where there are several, and otherwise over users.",
    'The leader is the best row other than myopic_oracle and planner. Under "real", yes means '
    "that the paired difference from it is significant: its interval excludes zero, with no "
    "correction for the number of rows. With one seed, this compares two policies, not their "
    "algorithms.",
    "Gap closed runs from random (0%) to planner, or without one to myopic_oracle (100%). A lower "
    "return day is better.",
)


def parts(report: Report) -> Iterator[Table | str]:
    yield from across_scenarios(report)
    yield from side_by_side(report)
    for board in report.boards:
        yield from leaderboards(board)
    yield from (*NOTES, *report.notes)


def leaderboards(board: Board) -> Iterator[Table]:
    for tier in board.rows[0].tiers:
        ranked = sorted(board.rows, key=lambda row: row.tiers[tier].rank)
        texts = [_by_heading(row, tier) for row in ranked]
        if tier == TASKS[board.task].tier:
            texts = [text | _added(row) for row, text in zip(ranked, texts, strict=True)]
        rows = [
            [row_name(row.label, row.offline), *it.values()]
            for row, it in zip(ranked, texts, strict=True)
        ]
        yield Table(["", *texts[0]], rows, f"{board.name}, {board.task} task: {tier} tier")


def across_scenarios(report: Report) -> Iterator[Table]:
    offline = {row.label for board in report.boards for row in board.rows if row.offline}
    for found in aggregates(report.boards):
        rows = [
            [
                row_name(it.label, it.label in offline),
                *(number(share, ".0%") for share in it.gap_closed.values()),
                interval(it.score, ".1%") if it.score else "-",
            ]
            for it in found
        ]
        caption = f"{found[0].task} task: gap closed from random to planner, and its mean"
        yield Table(["", *found[0].gap_closed, "mean"], rows, caption)


def side_by_side(report: Report) -> Iterator[Table]:
    """Give each board of a task a column. The paper preset always has a separate table."""
    tasks = defaultdict(list)
    for board in report.boards:
        tasks[board.task, board.preset].append(board)
    for (task, _), boards in tasks.items():
        if len(boards) > 1:
            metric = TASKS[task].primary_metric
            spec = FORMATS[metric]
            columns = [
                {
                    row_name(row.label, row.offline): interval(row.metrics[metric], spec)
                    for row in it.rows
                }
                for it in boards
            ]
            labels = sorted({label for column in columns for label in column})
            rows = [[label, *(column.get(label, "-") for column in columns)] for label in labels]
            caption = f"{task} task: {heading(metric)}, side by side. Compare within a column"
            yield Table(["", *(board.name for board in boards)], rows, caption)


def _added(row: Standing) -> dict[str, str]:
    return {name: interval(it, ADDED_FORMAT) for name, it in row.metrics.items() if is_added(name)}


def _by_heading(row: Standing, tier: str) -> dict[str, str]:
    metric, result = TIERS[tier].primary_metric, row.tiers[tier]
    spec = FORMATS[metric]
    texts = {"seeds": str(row.seeds), heading(metric): interval(row.metrics[metric], spec)}
    texts["vs leader"] = interval(result.vs_leader, f"+{spec}") if result.vs_leader else "leader"
    texts["real"] = {True: "yes", False: "no", None: ""}[result.real]
    if result.gap_closed is not None:
        texts["gap closed"] = number(result.gap_closed, ".0%")
    for name in FORMATS:
        if name.startswith(f"{tier}/") and name != metric and name in row.metrics:
            texts[heading(name)] = interval(row.metrics[name], FORMATS[name])
    return texts
