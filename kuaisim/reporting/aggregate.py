"""One score for each label across the scenarios of a task: its mean share of the gap closed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kuaisim.envs.intervals import Estimate, interval_around, mean_interval, point_estimate
from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.leaderboard import gap_closed
from kuaisim.reporting.boards import Board
from kuaisim.reporting.current import grouped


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
    for board in _latest_evaluations(boards):
        rows = {row.algorithm: row for row in board.rows if row.label not in board.earlier}
        if "planner" in rows and rows["planner"].tiers[TASKS[board.task].tier].gap_closed:
            by_task[board.task, board.preset].append(board)
    for (task, _), group in by_task.items():
        if len(group) > 1:
            labels = {row.label for it in group for row in it.rows if row.label not in it.earlier}
            found = [_aggregate(task, label, group) for label in sorted(labels)]
            yield sorted(found, key=lambda it: -it.score["mean"] if it.score else np.inf)


def _latest_evaluations(boards: Sequence[Board]) -> list[Board]:
    """Of boards that differ only in how they were evaluated, keep the one that was last run."""

    def setting(board: Board) -> dict[str, str]:
        return {key: it for key, it in board.conditions.items() if "evaluation." not in key}

    def requested_at(board: Board) -> str:
        return max(run.requested_at for runs in board.runs.values() for run in runs)

    return [max(reversed(same), key=requested_at) for same in grouped(boards, setting)]


def _aggregate(task: str, label: str, boards: Sequence[Board]) -> Aggregate:
    by_board = {board.name: _per_seed(board, label) for board in boards}
    means = {name: float(np.mean([*it.values()])) if it else None for name, it in by_board.items()}
    samples = list(by_board.values())
    if not all(samples):
        return Aggregate(task, label, means, None)
    if all(it.keys() == samples[0].keys() for it in samples):  # A seed's results may be correlated.
        score = mean_interval([np.mean([it[seed] for it in samples]) for seed in samples[0]])
        return Aggregate(task, label, means, score)
    shares = [np.array([*it.values()]) / len(samples) for it in samples]
    mean = float(sum(it.mean() for it in shares))
    if min(map(len, shares)) == 1:
        return Aggregate(task, label, means, point_estimate(mean))
    return Aggregate(task, label, means, interval_around(mean, shares))


def _per_seed(board: Board, label: str) -> dict[str, float]:
    task = TASKS[board.task]
    metric = task.primary_metric
    by_algorithm = {row.algorithm: row.metrics[metric]["mean"] for row in board.rows}
    results = {run.params["seed"]: run.metrics for run in board.runs.get(label, ())}
    if not results:  # A heuristic baseline that the experiment did not list has no run.
        results = {row.algorithm: row.metrics for row in board.rows if row.label == label}
    ends = by_algorithm["random"], by_algorithm["planner"]
    return {seed: gap_closed(task, it[metric]["mean"], *ends) or 0 for seed, it in results.items()}
