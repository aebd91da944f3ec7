"""The results of the comparison of simulators."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np

from kuaisim.envs.metrics import Metrics
from kuaisim.extras.studies.results import kendall_tau

REWARD = "session/total_reward"
TRUTH = "truth"
TRUTH_RESAMPLED = "truth, other users"
"""The truth on a second sample of users. It shows the disagreement due to sampling noise alone."""
DDPG_PREFIX = "ddpg in "
"""With a model's name after it, this labels the policy that was trained in that model."""
_CLEAR_DIFFERENCE = 0.01


@dataclass(frozen=True)
class ModelResult:
    """One model, fitted to one log. The metrics are for the primary behaviour, on the test rows."""

    model: str
    simulator: str
    """The simulator's folder or URI."""
    validation_auc: float | None
    auc: float | None
    user_auc: float | None
    log_loss: float
    calibration_error: float
    drift_correlation: float | None
    fit_seconds: float
    env_steps_per_s: float
    ddpg: Metrics
    """DDPG's metrics in the simulator that trained it. Intervals are over seeds, if several."""


@dataclass(frozen=True)
class RankAgreement:
    """How well one simulator's total rewards rank the policies."""

    model: str
    tau: float | None
    """Kendall's tau with the true ranking."""
    tau_of_rules: float | None
    """The same over the rule-based policies alone."""
    tau_of_clear_pairs: float | None
    """The same over the pairs of policies whose true rewards differ by more than 1%."""
    winner: str
    regret: float
    """The best policy's true total reward minus the winner's."""
    mean_error: float
    """The mean absolute difference from the true total rewards."""

    @classmethod
    def of(cls, model: str, predicted: Mapping[str, float], true: Mapping[str, float]) -> Self:
        def tau(names: list[str]) -> float | None:
            return kendall_tau([predicted[it] for it in names], [true[it] for it in names])

        agreements = [
            np.sign((predicted[a] - predicted[b]) * (true[a] - true[b]))
            for a, b in combinations(true, 2)
            if abs(true[a] - true[b]) > _CLEAR_DIFFERENCE * max(abs(true[a]), abs(true[b]))
        ]
        winner = max(predicted, key=predicted.__getitem__)
        return cls(
            model=model,
            tau=tau(list(true)),
            tau_of_rules=tau([name for name in true if not name.startswith(DDPG_PREFIX)]),
            tau_of_clear_pairs=float(np.mean(agreements)) if agreements else None,
            winner=winner,
            regret=max(true.values()) - true[winner],
            mean_error=sum(abs(predicted[name] - true[name]) for name in true) / len(true),
        )


@dataclass(frozen=True)
class LogResult:
    """The results for one log."""

    log: str
    rows: int
    models: list[ModelResult]
    rewards: dict[str, dict[str, float]]
    """Each policy's total reward, by the model that gives it, and in the `truth` if it is known."""
    trust: list[RankAgreement]
    """It is empty if the truth is unknown. The last entry is the truth itself, on other users."""
