"""One score for each label across the scenarios of a task: its mean share of the gap closed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kuaisim.envs.intervals import Estimate, weighted_sum_interval
from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.leaderboard import gap_closed
from kuaisim.platform.tracking.mlflow_reader import LoggedRun
from kuaisim.reporting.boards import Board
from kuaisim.reporting.standings import Standing


@dataclass(frozen=True)
class Aggregate:
    task: str
    label: str
    gap_closed: dict[str, float | None]
    """The label's result on each board, or None if it was not run there."""
    score: Estimate | None
    """Their mean, or None if one is missing. The interval is over seeds, with the boards fixed."""


def aggregates(boards: Sequence[Board]) -> Iterator[list[Aggregate]]:
    """Yield the rows, best first, of each task that has a planner on several boards."""
    by_task = defaultdict(list)
    for board in boards:
        rows = {row.algorithm: row for row in board.rows if row.label not in board.earlier}
        if "planner" in rows and rows["planner"].tiers[TASKS[board.task].tier].gap_closed:
            by_task[board.task, board.preset].append(board)
    for (task, _), group in by_task.items():
        if len(group) > 1:
            labels = {row.label for it in group for row in it.rows if row.label not in it.earlier}
            found = [_aggregate(task, label, group) for label in sorted(labels)]
            yield sorted(found, key=lambda it: -it.score["mean"] if it.score else np.inf)


def _aggregate(task: str, label: str, boards: Sequence[Board]) -> Aggregate:
    samples = {board.name: _per_seed(board, label) for board in boards}
    means = {name: float(np.mean(it)) if it else None for name, it in samples.items()}
    if not all(samples.values()):
        return Aggregate(task, label, means, None)
    score = weighted_sum_interval(list(samples.values()), [1 / len(boards)] * len(boards))
    return Aggregate(task, label, means, score)


def _per_seed(board: Board, label: str) -> list[float]:
    task = TASKS[board.task]
    metric = task.primary_metric
    by_algorithm = {row.algorithm: row.metrics[metric]["mean"] for row in board.rows}
    results: Sequence[LoggedRun | Standing]
    results = board.runs.get(label) or [row for row in board.rows if row.label == label]
    ends = by_algorithm["random"], by_algorithm["planner"]
    return [gap_closed(task, it.metrics[metric]["mean"], *ends) or 0 for it in results]
