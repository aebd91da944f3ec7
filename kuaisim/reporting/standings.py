"""Ranks a board's rows on each tier: the metrics of a request, a session or a user's returns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kuaisim.envs.base import TaskEnv
from kuaisim.envs.intervals import Estimate, is_significant
from kuaisim.envs.metrics import Metrics
from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.heuristics import gap_ends
from kuaisim.evaluation.leaderboard import Score, gap_closed, over_seeds
from kuaisim.reporting.significance import LEVEL, difference, holm

TIERS: dict[str, type[TaskEnv]] = {task.tier: task for task in reversed(TASKS.values())}
"""Each tier, the longest first, with the task whose primary metric ranks it."""
ORACLES = ("myopic_oracle", "planner")


@dataclass(frozen=True)
class TierResult:
    """A row's result on the primary metric of one tier."""

    rank: int
    gap_closed: float | None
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
class Standing:
    label: str
    algorithm: str
    seeds: int
    """The intervals are over this many seeds. With 1, as for a heuristic, they are over users."""
    metrics: Metrics
    tiers: dict[str, TierResult]
    offline: bool


def standings(
    task: str, rows: Mapping[str, Mapping[int, Score]], baseline: str | None = None
) -> list[Standing]:
    """Rank each label's scores, which are keyed by seed. The task's own tier sets the order."""
    table = []
    for label, scores in rows.items():
        runs = list(scores.values())
        metrics = over_seeds([score.metrics for score in runs])
        table.append(Standing(label, runs[0].algorithm, len(runs), metrics, {}, runs[0].offline))
    for tier, env_type in TIERS.items():
        if env_type.primary_metric in table[0].metrics:
            _rank_tier(table, rows, tier)
            if baseline is not None and baseline in rows:
                _compare_tier(table, rows, tier, baseline)
    return sorted(table, key=lambda row: row.tiers[TASKS[task].tier].rank)


def _rank_tier(table: list[Standing], rows: Mapping[str, Mapping[int, Score]], tier: str) -> None:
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
    table: list[Standing], rows: Mapping[str, Mapping[int, Score]], tier: str, baseline: str
) -> None:
    metric = TIERS[tier].primary_metric
    tests = {it: difference(rows[it], rows[baseline], metric) for it in rows if it != baseline}
    corrected = dict(zip(tests, holm([p for _, p in tests.values()]), strict=True))
    for row in table:
        result = replace(row.tiers[tier], baseline=baseline, real=None)
        if row.label != baseline:
            (estimate, p), p_holm = tests[row.label], corrected[row.label]
            real = p_holm is not None and p_holm < LEVEL
            result = replace(result, real=real, vs_baseline=estimate, p_value=p, p_holm=p_holm)
        row.tiers[tier] = result
