"""The leaderboard that an experiment ends with: its runs, ranked with the heuristic baselines."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from kuaisim.envs.base import TaskEnv
from kuaisim.envs.intervals import mean_interval
from kuaisim.envs.metrics import Metrics, lift
from kuaisim.envs.registry import task_named
from kuaisim.evaluation.external_rankers import is_evaluation_only
from kuaisim.evaluation.heuristics import HEURISTICS, gap_ends


@dataclass(frozen=True)
class Score:
    label: str
    algorithm: str
    metrics: Metrics
    per_user: pd.DataFrame
    offline: bool = False


@dataclass(frozen=True)
class Row:
    label: str
    algorithm: str
    seeds: int
    """The intervals are over this many seeds. With 1, as for a heuristic, they are over users."""
    metrics: Metrics
    lift: dict[str, Metrics]
    """The paired difference from each of the task's baselines."""
    gap_closed: float | None
    """The primary metric, from 0 at `random` to 1 at `planner`, or else at `myopic_oracle`."""
    env_cell: dict[str, Any]
    """The row's point in the grid of env settings, if there is a grid."""
    offline: bool
    """Whether it learned from stored requests, and took no step in the simulator."""


def lifts(per_user: pd.DataFrame, heuristics: Mapping[str, Score], task: str) -> dict[str, Metrics]:
    baselines = HEURISTICS[task].baselines_among(heuristics)
    return {name: lift(per_user, heuristics[name].per_user) for name in baselines}


def leaderboard(
    scores: Sequence[Score], heuristics: Mapping[str, Score], task: str, env_cell: dict[str, Any]
) -> list[Row]:
    """Rank the labels, best first. Any of the `heuristics` that `scores` lacks is added."""
    env_type, groups = task_named(task), defaultdict(list)
    for score in scores:
        groups[score.label, score.algorithm].append(score)
    listed = {score.algorithm for score in scores}
    groups |= {(name, name): [score] for name, score in heuristics.items() if name not in listed}
    metric = env_type.primary_metric
    ends = [heuristics[name].metrics[metric]["mean"] for name in gap_ends(heuristics) or ()]

    rows = []
    for (label, algorithm), group in groups.items():
        runs = group[:1] if is_evaluation_only(algorithm) else group  # Its seeds are all the same.
        metrics = over_seeds([run.metrics for run in runs])
        per_seed = [lifts(run.per_user, heuristics, task) for run in runs]
        paired = {name: over_seeds([run[name] for run in per_seed]) for name in per_seed[0]}
        closed = gap_closed(env_type, metrics[metric]["mean"], *ends) if ends else None
        rows.append(
            Row(label, algorithm, len(runs), metrics, paired, closed, env_cell, runs[0].offline)
        )
    sign = 1 if env_type.lower_is_better else -1
    return sorted(rows, key=lambda row: sign * row.metrics[metric]["mean"])


def gap_closed(task: type[TaskEnv], value: float, floor: float, ceiling: float) -> float | None:
    """Return None if the ceiling is no better than the floor."""
    has_gap = ceiling < floor if task.lower_is_better else ceiling > floor
    return (value - floor) / (ceiling - floor) if has_gap else None


def over_seeds(runs: Sequence[Metrics]) -> Metrics:
    if len(runs) == 1:
        return runs[0]
    return {name: mean_interval([run[name]["mean"] for run in runs]) for name in runs[0]}
