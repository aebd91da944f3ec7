"""Ranking comparable runs, tier by tier."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from kuaisim.envs.base import TaskEnv
from kuaisim.envs.intervals import Estimate, is_significant, unpaired
from kuaisim.envs.metrics import Metrics, lift
from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.heuristics import HEURISTICS
from kuaisim.evaluation.leaderboard import Score, gap_closed, over_seeds

TIERS: dict[str, type[TaskEnv]] = {task.tier: task for task in reversed(TASKS.values())}
"""The longest first, each with the task whose headline ranks it."""
_ORACLE = "myopic_oracle"


@dataclass(frozen=True)
class Place:
    """On a tier's headline metric."""

    rank: int
    gap_closed: float | None
    vs_leader: Estimate | None
    """The paired difference. None for the leader: the best row that is not the oracle."""
    real: bool | None
    """Whether its interval excludes zero."""


@dataclass(frozen=True)
class Standing:
    label: str
    algorithm: str
    seeds: int
    """How many the intervals are over. With 1, as for a reference, they are over users."""
    metrics: Metrics
    tiers: dict[str, Place]


def standings(task: str, rows: Mapping[str, Mapping[int, Score]]) -> list[Standing]:
    """From each label's scores by seed. The best on the task's own tier comes first."""
    table = []
    for label, scores in rows.items():
        each = list(scores.values())
        metrics = over_seeds([score.metrics for score in each])
        table.append(Standing(label, each[0].algorithm, len(each), metrics, {}))
    for tier, kind in TIERS.items():
        if kind.primary_metric in table[0].metrics:
            _place(table, rows, tier, HEURISTICS[task].gap or ())
    return sorted(table, key=lambda row: row.tiers[TASKS[task].tier].rank)


def _place(
    table: list[Standing], rows: Mapping[str, Mapping[int, Score]], tier: str, gap: Sequence[str]
) -> None:
    kind = TIERS[tier]
    metric, sign = kind.primary_metric, 1 if kind.lower_is_better else -1
    ranked = sorted(table, key=lambda row: sign * row.metrics[metric]["mean"])
    leader = min(ranked, key=lambda row: row.algorithm == _ORACLE)
    means = {row.algorithm: row.metrics[metric]["mean"] for row in table}
    ends = [means[name] for name in gap if name in means]
    for rank, row in enumerate(ranked, 1):
        closed = gap_closed(row.metrics[metric]["mean"], *ends) if len(ends) == 2 else None
        behind = None if row is leader else _difference(rows[row.label], rows[leader.label], metric)
        real = None if behind is None else is_significant(behind)
        row.tiers[tier] = Place(rank, closed, behind, real)


def _difference(ours: Mapping[int, Score], theirs: Mapping[int, Score], metric: str) -> Estimate:
    """Paired user by user, and by seed: equal seeds trained on the same users.

    A lone run meets each of the others. Seeds that do not match are compared as two samples.
    """
    if ours.keys() == theirs.keys():
        pairs = [(ours[seed], theirs[seed]) for seed in ours]
    elif min(len(ours), len(theirs)) == 1:
        pairs = list(product(ours.values(), theirs.values()))
    else:
        first, second = (
            [it.metrics[metric]["mean"] for it in of.values()] for of in (ours, theirs)
        )
        return unpaired(first, second)
    return over_seeds([lift(one.per_user, other.per_user) for one, other in pairs])[metric]
