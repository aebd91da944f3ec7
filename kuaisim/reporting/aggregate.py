"""One score for each label across the scenarios of a task: its mean share of the gap closed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kuaisim.core.statistics import Estimate, interval_around, linearised
from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.leaderboard import Scores
from kuaisim.reporting.current_runs import grouped
from kuaisim.reporting.grouping import Leaderboard


@dataclass(frozen=True)
class Aggregate:
    task: str
    label: str
    gap_closed: dict[str, float | None]
    """The label's result on each leaderboard, or None if it was not run there."""
    score: Estimate | None
    """Their mean, or None if one is missing. The interval is over the seeds and the users."""


def aggregates(leaderboards: Sequence[Leaderboard]) -> Iterator[list[Aggregate]]:
    """Yield the rows, best first, of each task that has a planner on several leaderboards."""
    by_task = defaultdict(list)
    for leaderboard in _latest_evaluations(leaderboards):
        by_algorithm = {row.algorithm: row for row in leaderboard.current_rows}
        if "planner" in by_algorithm and by_algorithm["planner"].gap_closed:
            by_task[leaderboard.task, leaderboard.preset].append(leaderboard)
    for (task, _), group in by_task.items():
        if len(group) > 1:
            labels = {row.label for leaderboard in group for row in leaderboard.current_rows}
            rows = [_aggregate(task, label, group) for label in sorted(labels)]
            yield sorted(rows, key=lambda row: -row.score["mean"] if row.score else np.inf)


def _latest_evaluations(leaderboards: Sequence[Leaderboard]) -> list[Leaderboard]:
    """Of leaderboards that differ only in how they were evaluated, keep the one last run."""

    def setting(leaderboard: Leaderboard) -> dict[str, str]:
        return {
            key: text for key, text in leaderboard.conditions.items() if "evaluation." not in key
        }

    def requested_at(leaderboard: Leaderboard) -> str:
        return max(run.requested_at for runs in leaderboard.runs.values() for run in runs)

    return [max(reversed(same), key=requested_at) for same in grouped(leaderboards, setting)]


def _aggregate(task: str, label: str, leaderboards: Sequence[Leaderboard]) -> Aggregate:
    gaps = []
    means: dict[str, float | None] = {leaderboard.name: None for leaderboard in leaderboards}
    for leaderboard in leaderboards:
        if label in leaderboard.scores:
            gaps.append(_gap_closed(leaderboard, label))
            means[leaderboard.name] = float(np.mean(list(gaps[-1].by_seed.values())))
    if len(gaps) < len(leaderboards):
        return Aggregate(task, label, means, None)
    # The leaderboards may share their users and seeds, so their errors are not independent.
    # They are therefore added episode by episode, and seed by seed.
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


def _gap_closed(leaderboard: Leaderboard, label: str) -> _Gap:
    metric = TASKS[leaderboard.task].primary_metric

    def episodes(scores: Scores) -> NDArray[np.float64]:
        return np.array([score.episodes[metric] for score in scores.values()])

    by_algorithm = {row.algorithm: leaderboard.scores[row.label] for row in leaderboard.rows}
    floor = episodes(by_algorithm["random"]).mean(0)
    gap = episodes(by_algorithm["planner"]).mean(0) - floor
    gains = episodes(leaderboard.scores[label]) - floor
    by_seed = dict(
        zip(leaderboard.scores[label], (gains.mean(1) / gap.mean()).tolist(), strict=True)
    )
    values = linearised(gains.mean(0), gap)
    return _Gap(by_seed, values - values.mean())
