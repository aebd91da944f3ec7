"""The comparison of simulators, as tables and a page."""

from collections.abc import Iterator, Mapping
from typing import Any

from kuaisim.reporting.charts import Chart, Charts, Series
from kuaisim.reporting.page import Bullets, Heading, Part
from kuaisim.reporting.tables import Table, interval, number
from kuaisim.studies.simulators.results import LEARNER, REWARD, TRUTH, Findings

TITLE = "Which simulator can be trusted?"
_MEASURES = {
    "validation_auc": ("validation AUC", ".4f"),
    "auc": ("AUC", ".4f"),
    "user_auc": ("per-user AUC", ".4f"),
    "log_loss": ("log loss", ".4f"),
    "calibration_error": ("calibration error", ".4f"),
    "drift_correlation": ("identity kept", ".2f"),
    "fit_seconds": ("fit, CPU-s", ".0f"),
    "env_steps_per_s": ("user-steps a CPU-s", ",.0f"),
}
_DDPG = {"session/depth": "depth", "session/avg_reward": "avg reward", REWARD: "total reward"}


def parts(design: Mapping[str, Any], found: Mapping[str, Findings]) -> Iterator[Part]:
    yield (
        "Each response model is fitted to each log, and DDPG is trained in it for "
        f"{design['user_steps']:,} user-steps of the session task. The models named after RL4RS, "
        "RecSim, RecoGym and Virtual-Taobao are kuaisim's adaptations of those simulators' ideas."
    )
    yield Bullets(
        [
            "AUC, log loss and calibration are of the primary behaviour, on the test rows.",
            "Identity kept is the correlation of propensities before and after 100 requests.",
            "A high reward in a simulator does not make it true. Where the truth is known, "
            "the same policies are scored in both, and tau is Kendall's between the two rankings.",
            "Nearly tied policies lower tau. The truth on other users shows what noise alone does.",
            "Regret is the true total reward that is lost by choosing the simulator's winner.",
            "Speed was measured beside other work, so it is rough.",
        ]
    )
    for findings in found.values():
        yield Heading(f"{findings.log}: {findings.rows:,} rows")
        yield from _tables(findings)
        if findings.trust:
            yield Charts([_against_truth(findings, it.model) for it in findings.models])
            yield _rewards(findings)


def tables(found: Mapping[str, Findings]) -> list[Table]:
    return [table for findings in found.values() for table in _tables(findings)]


def figures(found: Mapping[str, Findings]) -> dict[str, float | None]:
    return {
        f"{world} {measure}/{trust.model}": getattr(trust, measure)
        for world, findings in found.items()
        for trust in findings.trust[:-1]
        for measure in ("tau", "regret")
    }


def _tables(findings: Findings) -> Iterator[Table]:
    rows = [
        [it.model, *(number(getattr(it, key), form) for key, (_, form) in _MEASURES.items())]
        for it in findings.models
    ]
    yield Table(["model", *(it[0] for it in _MEASURES.values())], rows, f"{findings.log}: the fits")
    if not findings.trust:
        rows = [[it.model, *(interval(it.ddpg[name]) for name in _DDPG)] for it in findings.models]
        yield Table(["model", *_DDPG.values()], rows, f"{findings.log}: DDPG in each simulator")
        return
    rows = [
        [
            it.model,
            *(number(tau, ".2f") for tau in (it.tau, it.tau_of_rules)),
            it.winner,
            *(f"{value:.2f}" for value in (it.regret, it.mean_error)),
        ]
        for it in findings.trust
    ]
    headers = ["model", "tau", "tau of the rules", "its winner", "regret", "mean error"]
    count = len(findings.rewards[TRUTH])
    yield Table(headers, rows, f"{findings.log}: ranking {count} policies")


def _rewards(findings: Findings) -> Table:
    true = findings.rewards[TRUTH]
    judges = [TRUTH, *(trust.model for trust in findings.trust)]
    rows = [
        [policy, *(f"{findings.rewards[judge][policy]:.2f}" for judge in judges)]
        for policy in sorted(true, key=lambda policy: -true[policy])
    ]
    return Table(["policy", *judges], rows, "Total reward, in the truth and in each simulator")


def _against_truth(findings: Findings, model: str) -> Chart:
    true, said, own = findings.rewards[TRUTH], findings.rewards[model], LEARNER + model
    kinds = {
        "a rule": [name for name in true if not name.startswith(LEARNER)],
        "DDPG trained elsewhere": [it for it in true if it.startswith(LEARNER) and it != own],
        "DDPG trained here": [own],
    }
    series = [
        Series(kind, [true[it] for it in names], [said[it] for it in names], "points")
        for kind, names in kinds.items()
    ]
    ends = [min(true.values()), max(true.values())]
    series.append(Series("perfect", ends, ends, "dashes"))
    return Chart(model, "true total reward", "simulated", series)
