"""Checks a simulator against fixed thresholds, and describes each weakness in a sentence."""

from collections.abc import Iterator, Mapping
from math import sqrt
from typing import Any

from kuaisim.envs.notes import repeat_rule_notes
from kuaisim.reporting.fidelity import findings
from kuaisim.reporting.fidelity.evidence import Evidence, mean_length
from kuaisim.simulator.fidelity.log_checks import leak_notes, stale_item_notes
from kuaisim.simulator.returns import unobserved_days_notes

_MIN_POSITIVES = 100
_RATE_ERROR, _SHARE_ERROR, _DRIFT, _LOSS_ERROR = 0.1, 0.1, 0.1, 0.02
_MIN_CORRELATION, _MIN_USER_AUC_GAIN = 0.8, 0.01
_RETURN_DISTANCE, _LENGTH_RATIO, _NESTED_SHARE = 0.05, 1.5, 0.95
PARTIAL_LOG = (
    "The logged sessions and return gaps are of a partial log. They measure when one of its items "
    "was shown, not when the user came."
)


def weaknesses(evidence: Evidence) -> list[str]:
    report, found = evidence.report, []
    if evidence.simulator.preset == "paper":
        found.append(
            "This is the paper preset. It restores the original KuaiSim's defects on purpose, so "
            "that figures can be related to published ones. It does not describe real users."
        )
    found += repeat_rule_notes(evidence.simulator.n_items) * (report["preset"] != "paper")
    found += [*leak_notes(report), *stale_item_notes(report), *findings.amount_weaknesses(report)]
    if "choices" in report:
        return [*findings.choice_weaknesses(report), *found]
    found += _check_selection(report, evidence.primary)
    found += _check_responses(report, evidence.primary, "the test rows")
    return [*found, *_check_drift(report["drift"], evidence.primary), *_check_sessions(evidence)]


def _check_selection(report: Mapping[str, Any], primary: str) -> Iterator[str]:
    unbiased, correction = report["unbiased"], report.get("correction")
    if not unbiased:
        yield (
            "There is no random-exposure log. Nothing here checks the response to items that the "
            "platform would not have shown, which is what a new policy shows."
        )
    else:
        yield from _check_responses(unbiased, primary, "the unbiased rows")
    if not correction:
        return
    if correction["source"] == "default":
        yield (
            "Absolute rates are probably too high: with no `random_rates` and no usable "
            "`random_log`, random items are taken to do nearly as well as the platform's."
        )
    for name in correction["exempt"]:
        with_primary, terms = report["logged_given"][name][primary], correction["terms"][primary]
        if with_primary is not None and with_primary > _NESTED_SHARE and any(terms.values()):
            yield (
                f"In the log, {name} nearly always comes with {primary}. The correction leaves "
                f"its rate alone, so on a policy's items it also happens without {primary}."
            )
    if unbiased:
        corrected, plain = (unbiased[it][primary] for it in ("log_loss", "uncorrected_log_loss"))
        if corrected > (1 + _LOSS_ERROR) * plain:
            yield (
                f"On the unbiased rows, the correction raises the log loss of {primary} from "
                f"{plain:.4f} to {corrected:.4f}. Consider env.selection_correction=0."
            )


def _check_responses(metrics: Mapping[str, Any], primary: str, rows: str) -> Iterator[str]:
    """A gap in a rate or a share counts only where it is also over twice its sampling error."""
    by_behaviour = {key: it for key, it in metrics.items() if isinstance(it, Mapping)}
    positives = metrics["positives"]
    if rare := [name for name in positives if positives[name] < _MIN_POSITIVES]:
        yield (
            f"There are under {_MIN_POSITIVES} positives of {', '.join(rare)} in {rows}: too "
            "few to judge by."
        )
    for name, count in positives.items():
        row = {key: it[name] for key, it in by_behaviour.items() if name in it}
        if row["auc"] is None:
            continue
        if row["auc"] < row["two_means_auc"]:
            yield (
                f"On {rows}, {name} is ranked worse than by the two-means baseline: AUC "
                f"{row['auc']:.3f} against {row['two_means_auc']:.3f}."
            )
        elif row["log_loss"] > (1 + _LOSS_ERROR) * row["two_means_log_loss"]:
            yield (
                f"On {rows}, {name} has a higher log loss than the two-means baseline: "
                f"{row['log_loss']:.4f} against {row['two_means_log_loss']:.4f}."
            )
        rate, error, bins = row["logged_rate"], 2 / sqrt(count), len(row["calibration"])
        if abs(row["simulated_rate"] / rate - 1) > max(_RATE_ERROR, error):
            yield (
                f"On {rows}, the simulated rate of {name} is {row['simulated_rate']:.4f}, and the "
                f"logged one {rate:.4f}."
            )
        elif row["calibration_error"] / rate > max(_RATE_ERROR, error * sqrt(bins)):
            yield (
                f"On {rows}, {name} has the right rate but is not calibrated: its probabilities "
                f"are off by {row['calibration_error']:.4f} on average, at a rate of {rate:.4f}."
            )
        logged, sampled = row["logged_given"], row["simulated_given"]
        other = max(logged, key=lambda other: abs(logged[other] - (sampled[other] or 0)))
        if abs(logged[other] - (sampled[other] or 0)) > max(_SHARE_ERROR, error / 2):
            yield (
                f"On {rows}, {name} comes with {other} {logged[other]:.0%} of the time, and in the "
                f"simulator {sampled[other] or 0:.0%}."
            )
    auc, baseline = metrics["user_auc"][primary], metrics["item_mean_user_auc"][primary]
    if auc is not None and auc < baseline + _MIN_USER_AUC_GAIN:
        yield (
            f"On {rows}, it shows little personal taste. It ranks one user's items for {primary} "
            f"with an AUC of {auc:.3f}, and the items' means alone give {baseline:.3f}."
        )


def _check_drift(drift: Mapping[str, Any], primary: str) -> Iterator[str]:
    for name, (before, *_, after) in drift["rates"].items():
        if abs(after - before) > _DRIFT * before:
            yield f"In a long rollout, the rate of {name} drifts from {before:.4f} to {after:.4f}."
    if drift["correlation"] is not None and drift["correlation"] < _MIN_CORRELATION:
        yield (
            f"Over a long rollout, users lose their identity: their propensity for {primary} has "
            f"a correlation of {drift['correlation']:.2f} with what it was."
        )


def _check_sessions(evidence: Evidence) -> Iterator[str]:
    if evidence.logged_lengths is None:
        yield "The log has no timestamps or no users, so sessions and returns cannot be checked."
        return
    logged, simulated = map(mean_length, (evidence.logged_lengths, evidence.simulated_lengths))
    if evidence.report.get("partial"):
        yield f"{PARTIAL_LOG} So session lengths are unchecked, and returns are too slow."
    elif (distance := evidence.depth_distance) is not None:
        if distance > _RETURN_DISTANCE:
            yield (
                f"Under the fitted leave rule, simulated session lengths are {distance:.3f} in "
                "total variation from the held-out ones."
            )
    elif not 1 / _LENGTH_RATIO < simulated / logged < _LENGTH_RATIO:
        yield (
            f"A simulated session has {simulated:.1f} items on average, and a logged one "
            f"{logged:.1f}. Leaving is a rule, not a fit: do not read depth as a forecast."
        )
    returns = evidence.report["returns"]
    yield from unobserved_days_notes(returns)
    if returns["total_variation"] is None:
        yield "No held-out user came back, so the return model cannot be checked."
        return
    if returns["total_variation"] > _RETURN_DISTANCE:
        yield (
            f"Simulated return days are {returns['total_variation']:.3f} in total variation from "
            "the logged ones."
        )
    if returns["log_likelihood"] <= returns["constant_log_likelihood"]:
        yield "The return model is no better than one hazard for everyone on each day."
    if not 0.5 < returns["fitted_lambda"] < 2:
        yield (
            "The retention task assumes that a good session brings a user back, with λ = 1. The "
            f"log puts λ at {returns['fitted_lambda']:.3f}."
        )
