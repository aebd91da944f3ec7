"""What the comparison of simulators finds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from kuaisim.envs.metrics import Metrics
from kuaisim.studies.agreement import kendall_tau

REWARD = "session/total_reward"
TRUTH = "truth"
AGAIN = "truth, other users"
"""How well the truth agrees with itself: what sampling noise leaves for any simulator."""
LEARNER = "ddpg in "
"""Before a model's name: the policy that was trained in it."""


@dataclass(frozen=True)
class Fitted:
    """One model on one log. The measures are of the primary behaviour, on the test rows."""

    model: str
    simulator: str
    """Its folder or URI."""
    validation_auc: float | None
    auc: float | None
    user_auc: float | None
    log_loss: float
    calibration_error: float
    drift_correlation: float | None
    fit_seconds: float
    env_steps_per_s: float
    ddpg: Metrics
    """Trained and evaluated in this simulator. With several seeds, the intervals are over them."""


@dataclass(frozen=True)
class Trust:
    """How well one simulator's total rewards rank the policies."""

    model: str
    tau: float | None
    """Kendall's, with the truth."""
    tau_of_rules: float | None
    """Without the trained policies."""
    winner: str
    regret: float
    """In the truth: the best policy's total reward less the winner's."""
    mean_error: float
    """The mean absolute difference from the true total rewards."""

    @classmethod
    def of(cls, model: str, said: Mapping[str, float], true: Mapping[str, float]) -> Self:
        def tau(policies: list[str]) -> float | None:
            return kendall_tau([said[it] for it in policies], [true[it] for it in policies])

        winner = max(said, key=said.__getitem__)
        return cls(
            model=model,
            tau=tau(list(true)),
            tau_of_rules=tau([name for name in true if not name.startswith(LEARNER)]),
            winner=winner,
            regret=max(true.values()) - true[winner],
            mean_error=sum(abs(said[name] - true[name]) for name in true) / len(true),
        )


@dataclass(frozen=True)
class Findings:
    """On one log."""

    log: str
    rows: int
    models: list[Fitted]
    rewards: dict[str, dict[str, float]]
    """Each policy's total reward, by the model that gives it, and in the `truth` if it is known."""
    trust: list[Trust]
    """Empty where it is not. The last is the truth's own, on other users."""
