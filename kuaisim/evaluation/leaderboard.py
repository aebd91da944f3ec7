"""The leaderboard of `run`, `sweep` and `report`: labels ranked over their seeds, and compared.

Every seed is evaluated on the same users, so more seeds do not shrink the error that comes from
sampling those users. Each interval here therefore covers both the seeds and the users.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kuaisim.core.native.library import TORCH, joined, mixed_notes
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
from kuaisim.policies.registry import gap_ends

TIERS: dict[str, type[TaskEnv]] = {task.tier: task for task in reversed(TASKS.values())}
"""Each tier, the longest first, with the task whose primary metric ranks it."""
ORACLES = ("myopic_oracle", "planner", "myopic_adaptive", "adaptive")
"""These act with the env's own model, so none of them leads a table."""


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
    kernels: str = TORCH
    """The paths that trained and evaluated it."""

    @cached_property
    def episodes(self) -> dict[str, NDArray[np.float64]]:
        """Each metric's value in each episode. It is computed once, for all the comparisons."""
        return per_episode(self.per_user)


Scores = Mapping[int, Score]
"""One label's scores, by seed."""


@dataclass(frozen=True)
class TierResult:
    """A row's result on the primary metric of one tier."""

    rank: int
    gap_closed: float | None
    """The metric, on a scale from 0 to 1 between the two baselines that `gap_ends` names."""
    vs_leader: Estimate | None
    """The paired difference from the leader (the best row but the oracles). The leader has None."""
    significant: bool | None
    """Whether the difference from the baseline, or without one from the leader, is significant."""
    baseline: str | None = None
    """The label that the user chose to compare every row with."""
    vs_baseline: Estimate | None = None
    p_value: float | None = None
    """The two-sided p-value of the difference from the baseline."""
    p_holm: float | None = None
    """That p-value, corrected for the number of rows that are compared with the baseline."""

    def as_json(self) -> dict[str, Any]:
        """In JSON and CSV, the key of `significant` is `real`."""
        values = asdict(self)
        return {("real" if key == "significant" else key): values[key] for key in values}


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
    kernels: str
    """Which kernels computed its runs, such as `native-avx2`. Several are joined by `+`."""
    own_tier: str
    """The tier of the task's primary metric, which sets the order of the rows."""
    scores: Scores = field(repr=False, compare=False)
    """The evaluations behind the row."""
    lift: dict[str, Metrics] = field(default_factory=dict)
    """The paired difference from each of the task's baselines. Only `run` and `sweep` add it."""
    env_point: dict[str, Any] = field(default_factory=dict)
    """The row's point in the experiment's grid of env settings, if `run` was given a grid."""

    @property
    def gap_closed(self) -> float | None:
        return self.tiers[self.own_tier].gap_closed

    def as_json(self) -> dict[str, Any]:
        """Return the keys that a row has in the JSON of every command."""
        return {
            "label": self.label,
            "algorithm": self.algorithm,
            "seeds": self.seeds,
            "metrics": self.metrics,
            "tiers": {tier: result.as_json() for tier, result in self.tiers.items()},
            "offline": self.offline,
            "notes": self.notes,
            "kernels": self.kernels,
        }


def standings(
    task: str, by_label: Mapping[str, Scores], baseline: str | None = None
) -> list[LeaderboardRow]:
    """Rank the labels on each tier that the task has. The task's own tier sets the order."""
    own_tier = TASKS[task].tier
    rows = []
    for label, scores in by_label.items():
        runs = list(scores.values())
        row = LeaderboardRow(
            label=label,
            algorithm=runs[0].algorithm,
            seeds=len(runs),
            metrics=over_seeds([score.metrics for score in runs]),
            tiers={},
            offline=runs[0].offline,
            notes=list(dict.fromkeys(note for score in runs for note in score.notes)),
            kernels=joined(score.kernels for score in runs),
            own_tier=own_tier,
            scores=scores,
        )
        rows.append(row)
    for tier, env_type in TIERS.items():
        if env_type.primary_metric in rows[0].metrics:
            _add_ranks(rows, by_label, tier)
            if baseline is not None and baseline in by_label:
                _add_baseline_tests(rows, by_label, tier, baseline)
    return sorted(rows, key=lambda row: row.tiers[own_tier].rank)


def row_notes(rows: Sequence[LeaderboardRow]) -> list[str]:
    """List each of the rows' notes once. A note that only some rows have names those rows."""
    labels = defaultdict(list)
    for row in rows:
        for note in row.notes:
            labels[note].append(row.label)
    noted = sum(bool(row.notes) for row in rows)
    return [
        note if len(named) == noted > 1 else f"{', '.join(named)}: {note}"
        for note, named in labels.items()
    ]


def kernel_notes(by_label: Mapping[str, Scores]) -> list[str]:
    """Return a note if a leaderboard's scores came from more than one kind of kernels."""
    records = (score.kernels for scores in by_label.values() for score in scores.values())
    return mixed_notes("results", records)


def with_baselines(
    by_label: Mapping[str, Scores], baselines: Mapping[str, Score]
) -> dict[str, Scores]:
    """Add each of the task's baselines that the experiment did not list."""
    listed = {score.algorithm for scores in by_label.values() for score in scores.values()}
    combined = dict(by_label)
    for name, score in baselines.items():
        if name not in listed:
            # The experiment may use the baseline's name as the label of another algorithm.
            label = f"{name} (reference)" if name in by_label else name
            combined[label] = {0: score}
    return combined


def over_seeds(runs: Sequence[Metrics]) -> Metrics:
    """Average each metric. One that has no interval over users, such as coverage, gets none."""
    if len(runs) == 1:
        return runs[0]
    return {name: _over_seeds([run[name] for run in runs]) for name in runs[0]}


def difference(ours: Scores, theirs: Scores, metric: str) -> tuple[Estimate, float | None]:
    """Return our mean minus theirs, and the p-value that agrees with its interval."""
    mean, samples = _paired(ours, theirs, metric)
    return interval_around(mean, samples), p_value(mean, samples)


def differences(ours: Scores, theirs: Scores) -> Metrics:
    """Return the `difference` in every metric that has a value for each episode."""
    their_metrics = theirs[min(theirs)].episodes
    shared = [name for name in ours[min(ours)].episodes if name in their_metrics]
    return {name: interval_around(*_paired(ours, theirs, name)) for name in shared}


def gap_closed(task: type[TaskEnv], value: float, floor: float, ceiling: float) -> float | None:
    """Return None if the ceiling is no better than the floor."""
    has_gap = ceiling < floor if task.lower_is_better else ceiling > floor
    # Adding 0 keeps the floor from printing as -0% where lower is better.
    return (value - floor) / (ceiling - floor) + 0.0 if has_gap else None


def _paired(ours: Scores, theirs: Scores, metric: str) -> tuple[float, list[NDArray[np.float64]]]:
    """Return the mean difference, and the samples of users and of seeds that give its error.

    Equal seeds are paired, since they were trained on the same users. Unequal seeds are two
    unpaired samples.
    """
    first = np.array([ours[seed].episodes[metric] for seed in sorted(ours)])
    second = np.array([theirs[seed].episodes[metric] for seed in sorted(theirs)])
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


def _add_ranks(rows: list[LeaderboardRow], by_label: Mapping[str, Scores], tier: str) -> None:
    """Give each row its result on this tier, compared with the tier's leader."""
    env_type = TIERS[tier]
    metric = env_type.primary_metric
    higher_is_better = not env_type.lower_is_better
    ranked = sorted(rows, key=lambda row: row.metrics[metric]["mean"], reverse=higher_is_better)
    leader = next((row for row in ranked if row.algorithm not in ORACLES), ranked[0])
    means = {row.algorithm: row.metrics[metric]["mean"] for row in rows}
    ends = [means[name] for name in gap_ends(means) or ()]
    for rank, row in enumerate(ranked, 1):
        closed = gap_closed(env_type, row.metrics[metric]["mean"], *ends) if ends else None
        if row is leader:
            row.tiers[tier] = TierResult(rank, closed, vs_leader=None, significant=None)
        else:
            behind, _ = difference(by_label[row.label], by_label[leader.label], metric)
            row.tiers[tier] = TierResult(rank, closed, behind, is_significant(behind))


def _add_baseline_tests(
    rows: list[LeaderboardRow], by_label: Mapping[str, Scores], tier: str, baseline: str
) -> None:
    """Test each row against the baseline's. That test then decides what is significant."""
    metric = TIERS[tier].primary_metric
    others = [label for label in by_label if label != baseline]
    tests = {label: difference(by_label[label], by_label[baseline], metric) for label in others}
    corrected = dict(zip(tests, holm([p for _, p in tests.values()]), strict=True))
    for row in rows:
        if row.label == baseline:
            row.tiers[tier] = replace(row.tiers[tier], baseline=baseline, significant=None)
            continue
        estimate, p = tests[row.label]
        p_holm = corrected[row.label]
        row.tiers[tier] = replace(
            row.tiers[tier],
            baseline=baseline,
            significant=p_holm is not None and p_holm < LEVEL,
            vs_baseline=estimate,
            p_value=p,
            p_holm=p_holm,
        )
