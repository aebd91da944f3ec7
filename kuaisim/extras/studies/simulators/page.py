"""The comparison of simulators, as tables and a page."""

from collections.abc import Iterator, Mapping
from typing import Any

from kuaisim.extras.studies.simulators.results import DDPG_PREFIX, REWARD, TRUTH, LogResult
from kuaisim.reporting.page import Bullets, Chart, Charts, Heading, Part, Series
from kuaisim.reporting.tables import Table, interval, number

TITLE = "Which simulator can be trusted?"
_METRICS = {
    "validation_auc": ("validation AUC", ".4f"),
    "auc": ("AUC", ".4f"),
    "user_auc": ("per-user AUC", ".4f"),
    "log_loss": ("log loss", ".4f"),
    "calibration_error": ("calibration error", ".4f"),
    "drift_correlation": ("drift correlation", ".2f"),
    "fit_seconds": ("fit, CPU-s", ".0f"),
    "env_steps_per_s": ("user-steps a CPU-s", ",.0f"),
}
_DDPG = {"session/depth": "depth", "session/avg_reward": "avg reward", REWARD: "total reward"}


def parts(settings: Mapping[str, Any], found: Mapping[str, LogResult]) -> Iterator[Part]:
    yield (
        "Each response model is fitted to each log, and DDPG is trained in it for "
        f"{settings['user_steps']:,} user-steps of the session task. The models named after RL4RS, "
        "RecSim, RecoGym and Virtual-Taobao are kuaisim's adaptations of those simulators' ideas."
    )
    yield Bullets(
        [
            "AUC, log loss and calibration are of the primary behaviour, on the test rows.",
            "Drift correlation is between users' propensities before and after 100 requests.",
            "A high reward in a simulator does not make it true. Where the truth is known, "
            "the same policies are scored in both, and tau is Kendall's between the two rankings.",
            "Nearly tied policies lower tau. The truth on other users shows what noise alone does.",
            "A clear pair is two policies whose true rewards differ by more than 1%.",
            "Regret is the true total reward that is lost by choosing the simulator's winner.",
            "Speed was measured beside other work, so it is rough.",
        ]
    )
    for result in found.values():
        yield Heading(f"{result.log}: {result.rows:,} rows")
        yield from _tables(result)
        if result.trust:
            yield Charts([_against_truth(result, it.model) for it in result.models])
            yield _rewards(result)


def tables(found: Mapping[str, LogResult]) -> list[Table]:
    return [table for result in found.values() for table in _tables(result)]


def summary_metrics(found: Mapping[str, LogResult]) -> dict[str, float | None]:
    return {
        f"{world} {metric}/{trust.model}": getattr(trust, metric)
        for world, result in found.items()
        for trust in result.trust[:-1]
        for metric in ("tau", "regret")
    }


def _tables(result: LogResult) -> Iterator[Table]:
    rows = [
        [it.model, *(number(getattr(it, key), spec) for key, (_, spec) in _METRICS.items())]
        for it in result.models
    ]
    yield Table(["model", *(it[0] for it in _METRICS.values())], rows, f"{result.log}: the fits")
    if not result.trust:
        rows = [[it.model, *(interval(it.ddpg[name]) for name in _DDPG)] for it in result.models]
        yield Table(["model", *_DDPG.values()], rows, f"{result.log}: DDPG in each simulator")
        return
    rows = []
    for it in result.trust:
        taus = (number(tau, ".2f") for tau in (it.tau, it.tau_of_rules, it.tau_of_clear_pairs))
        rows.append([it.model, *taus, it.winner, f"{it.regret:.2f}", f"{it.mean_error:.2f}"])
    headers = [
        "model",
        "tau",
        "of the rules",
        "of clear pairs",
        "its winner",
        "regret",
        "mean error",
    ]
    count = len(result.rewards[TRUTH])
    yield Table(headers, rows, f"{result.log}: ranking {count} policies")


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
    native, learned = DDPG_PREFIX + model, [it for it in true if it.startswith(DDPG_PREFIX)]
    kinds = {
        "rule-based": [it for it in true if it not in learned],
        "DDPG trained elsewhere": [it for it in learned if it != native],
        "DDPG trained here": [native],
    }
    series = [
        Series(kind, [true[it] for it in names], [predicted[it] for it in names], "points")
        for kind, names in kinds.items()
    ]
    ends = [min(true.values()), max(true.values())]
    series.append(Series("perfect", ends, ends, "dashes"))
    return Chart(model, "true total reward", "simulated", series)
