"""Ranks a board's rows on each tier: the metrics of a request, a session or a user's returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from kuaisim.envs.base import TaskEnv
from kuaisim.envs.intervals import Estimate, is_significant, welch_interval
from kuaisim.envs.metrics import Metrics, lift
from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.heuristics import gap_ends
from kuaisim.evaluation.leaderboard import Score, gap_closed, over_seeds

TIERS: dict[str, type[TaskEnv]] = {task.tier: task for task in reversed(TASKS.values())}
"""Each tier, the longest first, with the task whose primary metric ranks it."""
_ORACLES = ("myopic_oracle", "planner")


@dataclass(frozen=True)
class TierResult:
    """A row's result on the primary metric of one tier."""

    rank: int
    gap_closed: float | None
    vs_leader: Estimate | None
    """The paired difference from the leader (the best row but the oracles), which has None."""
    real: bool | None
    """Whether that difference is significant."""


@dataclass(frozen=True)
class Standing:
    label: str
    algorithm: str
    seeds: int
    """The intervals are over this many seeds. With 1, as for a heuristic, they are over users."""
    metrics: Metrics
    tiers: dict[str, TierResult]
    offline: bool


def standings(task: str, rows: Mapping[str, Mapping[int, Score]]) -> list[Standing]:
    """Rank each label's scores, which are keyed by seed. The task's own tier sets the order."""
    table = []
    for label, scores in rows.items():
        runs = list(scores.values())
        metrics = over_seeds([score.metrics for score in runs])
        table.append(Standing(label, runs[0].algorithm, len(runs), metrics, {}, runs[0].offline))
    for tier, env_type in TIERS.items():
        if env_type.primary_metric in table[0].metrics:
            _rank_tier(table, rows, tier)
    return sorted(table, key=lambda row: row.tiers[TASKS[task].tier].rank)


def _rank_tier(table: list[Standing], rows: Mapping[str, Mapping[int, Score]], tier: str) -> None:
    env_type = TIERS[tier]
    metric, sign = env_type.primary_metric, 1 if env_type.lower_is_better else -1
    ranked = sorted(table, key=lambda row: sign * row.metrics[metric]["mean"])
    leader = min(ranked, key=lambda row: row.algorithm in _ORACLES)
    means = {row.algorithm: row.metrics[metric]["mean"] for row in table}
    ends = [means[name] for name in gap_ends(means) or ()]
    for rank, row in enumerate(ranked, 1):
        closed = gap_closed(env_type, row.metrics[metric]["mean"], *ends) if ends else None
        behind = None if row is leader else _difference(rows[row.label], rows[leader.label], metric)
        significant = None if behind is None else is_significant(behind)
        row.tiers[tier] = TierResult(rank, closed, behind, significant)


def _difference(ours: Mapping[int, Score], theirs: Mapping[int, Score], metric: str) -> Estimate:
    """Pair the runs by user and by seed, since equal seeds were trained on the same users.

    A single run is paired with each of the other side's. Unequal seeds are two unpaired samples.
    """
    if ours.keys() == theirs.keys():
        pairs = [(ours[seed], theirs[seed]) for seed in ours]
    elif min(len(ours), len(theirs)) == 1:
        pairs = list(product(ours.values(), theirs.values()))
    else:
        means = ([it.metrics[metric]["mean"] for it in side.values()] for side in (ours, theirs))
        return welch_interval(*means)
    return over_seeds([lift(one.per_user, other.per_user) for one, other in pairs])[metric]
