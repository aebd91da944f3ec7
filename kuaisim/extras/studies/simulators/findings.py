"""The results of the comparison of simulators, and their tables and page."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import combinations
from typing import Any, Self

import numpy as np

from kuaisim.envs.metrics import Metrics
from kuaisim.extras.studies.results import Findings, kendall_tau
from kuaisim.reporting.page import Bullets, Chart, Charts, Heading, Part, Series
from kuaisim.reporting.tables import Table, interval, number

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
    """The same over the baselines alone."""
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
            return kendall_tau([predicted[name] for name in names], [true[name] for name in names])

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
    """If the truth is known, an entry for each model and a last for the truth on other users."""


_FIT_METRICS = {
    "validation_auc": ("validation AUC", ".4f"),
    "auc": ("AUC", ".4f"),
    "user_auc": ("per-user AUC", ".4f"),
    "log_loss": ("log loss", ".4f"),
    "calibration_error": ("calibration error", ".4f"),
    "drift_correlation": ("drift correlation", ".2f"),
    "fit_seconds": ("fit, CPU-s", ".0f"),
    "env_steps_per_s": ("user-steps a CPU-s", ",.0f"),
}
"""The heading and the format of each field of `ModelResult`."""
_DDPG_METRICS = {
    "session/depth": "depth",
    "session/avg_reward": "avg reward",
    REWARD: "total reward",
}


@dataclass(frozen=True)
class SimulatorFindings(Findings):
    title = "Which simulator can be trusted?"

    by_world: Mapping[str, LogResult]
    user_steps: int

    def page(self) -> Iterator[Part]:
        yield (
            "Each response model is fitted to each log, and DDPG is trained in it for "
            f"{self.user_steps:,} user-steps of the session task. The models named after RL4RS, "
            "RecSim, RecoGym and Virtual-Taobao are kuaisim's adaptations of those simulators' "
            "ideas."
        )
        yield Bullets(
            [
                "AUC, log loss and calibration are of the primary behaviour, on the test rows.",
                "Drift correlation is between users' propensities before and after 100 requests.",
                "A high reward in a simulator does not make it true. Where the truth is known, "
                "the same policies are scored in both, and tau is Kendall's between the two "
                "rankings.",
                "Nearly tied policies lower tau. The truth on other users shows what noise alone "
                "does.",
                "A clear pair is two policies whose true rewards differ by more than 1%.",
                "Regret is the true total reward that is lost by choosing the simulator's winner.",
                "Speed was measured beside other work, so it is rough.",
            ]
        )
        for result in self.by_world.values():
            yield Heading(f"{result.log}: {result.rows:,} rows")
            yield from _tables(result)
            if result.trust:
                yield Charts([_against_truth(result, fit.model) for fit in result.models])
                yield _rewards(result)

    def tables(self) -> list[Table]:
        return [table for result in self.by_world.values() for table in _tables(result)]

    def metrics(self) -> dict[str, float | None]:
        return {
            f"{world} {metric}/{trust.model}": getattr(trust, metric)
            for world, result in self.by_world.items()
            for trust in result.trust
            for metric in ("tau", "regret")
            if trust.model != TRUTH_RESAMPLED
        }

    def document(self) -> dict[str, Any]:
        return {world: asdict(result) for world, result in self.by_world.items()}


def _tables(result: LogResult) -> list[Table]:
    return [_fits(result), _agreements(result) if result.trust else _ddpg(result)]


def _fits(result: LogResult) -> Table:
    headers = ["model", *(heading for heading, _ in _FIT_METRICS.values())]
    rows = [
        [fit.model, *(number(getattr(fit, key), spec) for key, (_, spec) in _FIT_METRICS.items())]
        for fit in result.models
    ]
    return Table(headers, rows, f"{result.log}: the fits")


def _ddpg(result: LogResult) -> Table:
    rows = [
        [fit.model, *(interval(fit.ddpg[name]) for name in _DDPG_METRICS)] for fit in result.models
    ]
    return Table(["model", *_DDPG_METRICS.values()], rows, f"{result.log}: DDPG in each simulator")


def _agreements(result: LogResult) -> Table:
    headers = [
        "model",
        "tau",
        "of the baselines",
        "of clear pairs",
        "its winner",
        "regret",
        "mean error",
    ]
    rows = [
        [
            trust.model,
            number(trust.tau, ".2f"),
            number(trust.tau_of_rules, ".2f"),
            number(trust.tau_of_clear_pairs, ".2f"),
            trust.winner,
            f"{trust.regret:.2f}",
            f"{trust.mean_error:.2f}",
        ]
        for trust in result.trust
    ]
    return Table(headers, rows, f"{result.log}: ranking {len(result.rewards[TRUTH])} policies")


def _rewards(result: LogResult) -> Table:
    true = result.rewards[TRUTH]
    models = [TRUTH, *(trust.model for trust in result.trust)]
    rows = [
        [policy, *(f"{result.rewards[model][policy]:.2f}" for model in models)]
        for policy in sorted(true, key=lambda policy: -true[policy])
    ]
    return Table(["policy", *models], rows, "Total reward, in the truth and in each simulator")


def _against_truth(result: LogResult, model: str) -> Chart:
    true, predicted = result.rewards[TRUTH], result.rewards[model]
    native = DDPG_PREFIX + model
    learned = [name for name in true if name.startswith(DDPG_PREFIX)]
    kinds = {
        "baselines": [name for name in true if name not in learned],
        "DDPG trained elsewhere": [name for name in learned if name != native],
        "DDPG trained here": [native],
    }
    series = [
        Series(kind, [true[name] for name in names], [predicted[name] for name in names], "points")
        for kind, names in kinds.items()
    ]
    ends = [min(true.values()), max(true.values())]
    series.append(Series("perfect", ends, ends, "dashes"))
    return Chart(model, "true total reward", "simulated", series)
