"""The leaderboard of `run`, `sweep` and `report`: labels ranked over their seeds, and compared.

Every seed is evaluated on the same users, so more seeds do not shrink the error that comes from
sampling those users. Each interval here therefore covers both the seeds and the users.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kuaisim.core.statistics import (
    LEVEL,
    Estimate,
    half_width,
    holm,
    interval_around,
    is_significant,
    margin_of_error,
    p_value,
    point_estimate,
)
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.metrics import Metrics, per_episode
from kuaisim.envs.registry import TASKS
from kuaisim.policies.baselines import gap_ends

TIERS: dict[str, type[TaskEnv]] = {task.tier: task for task in reversed(TASKS.values())}
"""Each tier, the longest first, with the task whose primary metric ranks it."""
ORACLES = ("myopic_oracle", "planner")


@dataclass(frozen=True)
class Score:
    """The final evaluation of one run."""

    label: str
    algorithm: str
    metrics: Metrics
    per_user: pd.DataFrame
    offline: bool = False
    notes: Sequence[str] = ()
    """The evaluation's warnings, which change what its numbers mean."""


Scores = Mapping[int, Score]
"""One label's scores, by seed."""


@dataclass(frozen=True)
class TierResult:
    """A row's result on the primary metric of one tier."""

    rank: int
    gap_closed: float | None
    """The metric, from 0 at `random` to 1 at `planner`, or else at `myopic_oracle`."""
    vs_leader: Estimate | None
    """The paired difference from the leader (the best row but the oracles), which has None."""
    real: bool | None
    """Whether the difference from the baseline, or without one from the leader, is significant."""
    baseline: str | None = None
    """The label that the user chose to compare every row with."""
    vs_baseline: Estimate | None = None
    p_value: float | None = None
    """The two-sided p-value of the difference from the baseline."""
    p_holm: float | None = None
    """That p-value, corrected for the number of rows that are compared with the baseline."""


@dataclass(frozen=True)
class LeaderboardRow:
    """A label's row on a leaderboard."""

    label: str
    algorithm: str
    seeds: int
    metrics: Metrics
    tiers: dict[str, TierResult]
    offline: bool
    """Whether it learned from stored requests, and took no step in the simulator."""
    notes: list[str]
    """The warnings of its evaluations."""


def standings(
    task: str, rows: Mapping[str, Scores], baseline: str | None = None
) -> list[LeaderboardRow]:
    """Rank the labels on each tier that the task has. The task's own tier sets the order."""
    table = []
    for label, scores in rows.items():
        runs = list(scores.values())
        metrics = over_seeds([score.metrics for score in runs])
        notes = list(dict.fromkeys(note for score in runs for note in score.notes))
        first = runs[0]
        table.append(
            LeaderboardRow(label, first.algorithm, len(runs), metrics, {}, first.offline, notes)
        )
    for tier, env_type in TIERS.items():
        if env_type.primary_metric in table[0].metrics:
            _rank_tier(table, rows, tier)
            if baseline is not None and baseline in rows:
                _compare_tier(table, rows, tier, baseline)
    return sorted(table, key=lambda row: row.tiers[TASKS[task].tier].rank)


def row_notes(rows: Sequence[LeaderboardRow]) -> list[str]:
    """Say each of the rows' notes once. One that is not about the whole env names its rows."""
    labels = defaultdict(list)
    for row in rows:
        for note in row.notes:
            labels[note].append(row.label)
    noted = sum(bool(row.notes) for row in rows)
    return [
        note if len(named) == noted > 1 else f"{', '.join(named)}: {note}"
        for note, named in labels.items()
    ]


def with_references(
    rows: Mapping[str, Scores], heuristics: Mapping[str, Score]
) -> dict[str, Scores]:
    """Add a row for each heuristic baseline that the experiment did not list."""
    listed = {score.algorithm for scores in rows.values() for score in scores.values()}
    added = {
        f"{name} (reference)" if name in rows else name: {0: score}
        for name, score in heuristics.items()
        if name not in listed
    }
    return {**rows, **added}


def over_seeds(runs: Sequence[Metrics]) -> Metrics:
    """Average each metric. One that has no interval over users, such as coverage, gets none."""
    if len(runs) == 1:
        return runs[0]
    return {name: _over_seeds([run[name] for run in runs]) for name in runs[0]}


def difference(ours: Scores, theirs: Scores, metric: str) -> tuple[Estimate, float | None]:
    """Return our mean minus theirs, and the p-value that agrees with its interval."""
    mean, samples = _paired(_episodes(ours), _episodes(theirs), metric)
    return interval_around(mean, samples), p_value(mean, samples)


def differences(ours: Scores, theirs: Scores) -> Metrics:
    """Return the `difference` in every metric that has a value for each episode."""
    first, second = _episodes(ours), _episodes(theirs)
    shared = (name for name in first[min(first)] if name in second[min(second)])
    return {name: interval_around(*_paired(first, second, name)) for name in shared}


def gap_closed(task: type[TaskEnv], value: float, floor: float, ceiling: float) -> float | None:
    """Return None if the ceiling is no better than the floor."""
    has_gap = ceiling < floor if task.lower_is_better else ceiling > floor
    return (value - floor) / (ceiling - floor) if has_gap else None


_Episodes = Mapping[int, Mapping[str, NDArray[np.float64]]]
"""Each seed's value of each metric in each episode."""


def _episodes(scores: Scores) -> _Episodes:
    return {seed: per_episode(score.per_user) for seed, score in scores.items()}


def _paired(
    ours: _Episodes, theirs: _Episodes, metric: str
) -> tuple[float, list[NDArray[np.float64]]]:
    """Return the mean difference, and the samples of users and of seeds that give its error.

    Equal seeds are paired, since they were trained on the same users. Unequal seeds are two
    unpaired samples.
    """
    first, second = (
        np.array([side[seed][metric] for seed in sorted(side)]) for side in (ours, theirs)
    )
    by_user = first.mean(0) - second.mean(0)
    is_paired = ours.keys() == theirs.keys()
    by_seed = [(first - second).mean(1)] if is_paired else [first.mean(1), second.mean(1)]
    return float(by_user.mean()), [by_user, *by_seed]


def _over_seeds(estimates: Sequence[Estimate]) -> Estimate:
    means = [estimate["mean"] for estimate in estimates]
    mean = float(np.mean(means))
    of_users = float(np.mean([half_width(estimate) for estimate in estimates]))
    if not of_users:
        return point_estimate(mean)
    half = math.hypot(of_users, margin_of_error([means]))
    return Estimate(mean=mean, low=mean - half, high=mean + half)


def _rank_tier(table: list[LeaderboardRow], rows: Mapping[str, Scores], tier: str) -> None:
    env_type = TIERS[tier]
    metric, sign = env_type.primary_metric, 1 if env_type.lower_is_better else -1
    ranked = sorted(table, key=lambda row: sign * row.metrics[metric]["mean"])
    leader = min(ranked, key=lambda row: row.algorithm in ORACLES)
    means = {row.algorithm: row.metrics[metric]["mean"] for row in table}
    ends = [means[name] for name in gap_ends(means) or ()]
    for rank, row in enumerate(ranked, 1):
        closed = gap_closed(env_type, row.metrics[metric]["mean"], *ends) if ends else None
        ours, theirs = rows[row.label], rows[leader.label]
        behind = None if row is leader else difference(ours, theirs, metric)[0]
        significant = None if behind is None else is_significant(behind)
        row.tiers[tier] = TierResult(rank, closed, behind, significant)


def _compare_tier(
    table: list[LeaderboardRow], rows: Mapping[str, Scores], tier: str, baseline: str
) -> None:
    metric = TIERS[tier].primary_metric
    others = (label for label in rows if label != baseline)
    tests = {label: difference(rows[label], rows[baseline], metric) for label in others}
    corrected = dict(zip(tests, holm([p for _, p in tests.values()]), strict=True))
    for row in table:
        result = replace(row.tiers[tier], baseline=baseline, real=None)
        if row.label != baseline:
            (estimate, p), p_holm = tests[row.label], corrected[row.label]
            real = p_holm is not None and p_holm < LEVEL
            result = replace(result, real=real, vs_baseline=estimate, p_value=p, p_holm=p_holm)
        row.tiers[tier] = result
