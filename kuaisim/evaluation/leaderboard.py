"""Runs side by side, with the references."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from kuaisim.envs.intervals import mean_of
from kuaisim.envs.metrics import Metrics, lift
from kuaisim.envs.registry import task_named
from kuaisim.evaluation.external_rankers import is_fixed
from kuaisim.evaluation.heuristics import HEURISTICS


@dataclass(frozen=True)
class Score:
    """One evaluation of one label."""

    label: str
    algorithm: str
    metrics: Metrics
    per_user: pd.DataFrame


@dataclass(frozen=True)
class Row:
    label: str
    algorithm: str
    seeds: int
    """How many the intervals are over. With 1, as for a reference, they are over users."""
    metrics: Metrics
    lift: dict[str, Metrics]
    """The paired difference from each of the task's baselines."""
    gap_closed: float | None
    """On the headline metric: 0 is `random` and 1 is `myopic_oracle`. Retention has no oracle."""
    env_cell: dict[str, Any]
    """Its values of the env's grid, if there is one."""


def lifts(per_user: pd.DataFrame, references: Mapping[str, Score], task: str) -> dict[str, Metrics]:
    return {name: lift(per_user, references[name].per_user) for name in HEURISTICS[task].baselines}


def leaderboard(
    scores: Sequence[Score], references: Mapping[str, Score], task: str, env_cell: dict[str, Any]
) -> list[Row]:
    """Best first. `references` are added where the scores lack them."""
    kind, groups = task_named(task), defaultdict(list)
    for score in scores:
        groups[score.label, score.algorithm].append(score)
    listed = {score.algorithm for score in scores}
    groups |= {(name, name): [score] for name, score in references.items() if name not in listed}
    ends = [
        references[name].metrics[kind.primary_metric]["mean"] for name in HEURISTICS[task].gap or ()
    ]

    rows = []
    for (label, algorithm), group in groups.items():
        runs = group[:1] if is_fixed(algorithm) else group  # A seed does not change those.
        metrics = over_seeds([run.metrics for run in runs])
        each = [lifts(run.per_user, references, task) for run in runs]
        paired = {name: over_seeds([run[name] for run in each]) for name in each[0]}
        closed = gap_closed(metrics[kind.primary_metric]["mean"], *ends) if ends else None
        rows.append(Row(label, algorithm, len(runs), metrics, paired, closed, env_cell))
    sign = 1 if kind.lower_is_better else -1
    return sorted(rows, key=lambda row: sign * row.metrics[kind.primary_metric]["mean"])


def gap_closed(value: float, floor: float, ceiling: float) -> float | None:
    return (value - floor) / (ceiling - floor) if ceiling > floor else None


def over_seeds(runs: Sequence[Metrics]) -> Metrics:
    if len(runs) == 1:
        return runs[0]
    return {name: mean_of([run[name]["mean"] for run in runs]) for name in runs[0]}
