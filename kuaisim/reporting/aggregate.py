"""One score for each label across the scenarios of a task: its mean share of the gap closed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kuaisim.core.statistics import Estimate, interval_around, linearised
from kuaisim.envs.metrics import per_episode
from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.leaderboard import Scores
from kuaisim.reporting.grouping import Board, grouped


@dataclass(frozen=True)
class Aggregate:
    task: str
    label: str
    gap_closed: dict[str, float | None]
    """The label's result on each board, or None if it was not run there."""
    score: Estimate | None
    """Their mean, or None if one is missing. The interval is over the seeds and the users."""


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
    found = {board.name: _gap_closed(board, label) for board in boards if label in board.scores}
    means: dict[str, float | None] = {board.name: None for board in boards}
    means |= {name: float(np.mean([*gap.by_seed.values()])) for name, gap in found.items()}
    if len(found) < len(boards):
        return Aggregate(task, label, means, None)
    gaps = list(found.values())
    # Boards may share their users and seeds, so errors are added episode by episode, seed by seed.
    longest = max(len(gap.errors) for gap in gaps)
    by_user = np.zeros(longest)
    for gap in gaps:
        by_user[: len(gap.errors)] += gap.errors * longest / len(gap.errors) / len(gaps)
    if all(gap.by_seed.keys() == gaps[0].by_seed.keys() for gap in gaps):
        seeds = gaps[0].by_seed
        by_seed = [np.mean([[gap.by_seed[seed] for seed in seeds] for gap in gaps], 0)]
    else:
        by_seed = [np.array([*gap.by_seed.values()]) / len(gaps) for gap in gaps]
    mean = float(sum(sample.mean() for sample in by_seed))
    return Aggregate(task, label, means, interval_around(mean, [by_user, *by_seed]))


class _Gap(NamedTuple):
    by_seed: dict[int, float]
    errors: NDArray[np.float64]
    """A value for each episode. Their mean has the error that sampling the users gives."""


def _gap_closed(board: Board, label: str) -> _Gap:
    metric = TASKS[board.task].primary_metric

    def episodes(scores: Scores) -> NDArray[np.float64]:
        return np.array([per_episode(score.per_user)[metric] for score in scores.values()])

    by_algorithm = {row.algorithm: board.scores[row.label] for row in board.rows}
    floor, ceiling = (episodes(by_algorithm[name]).mean(0) for name in ("random", "planner"))
    gains, gap = episodes(board.scores[label]) - floor, ceiling - floor
    by_seed = dict(zip(board.scores[label], (gains.mean(1) / gap.mean()).tolist(), strict=True))
    values = linearised(gains.mean(0), gap)
    return _Gap(by_seed, values - values.mean())
