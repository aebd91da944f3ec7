"""Where a simulator is poor, in words."""

from collections.abc import Iterator, Mapping
from math import sqrt
from typing import Any

from kuaisim.envs.dynamics.users import repeat_rule_notes
from kuaisim.studies.fidelity.evidence import Evidence, mean_length

_ENOUGH_POSITIVES = 100
_RATE_ERROR, _SHARE_ERROR, _DRIFT, _LOSS_ERROR = 0.1, 0.1, 0.1, 0.02
_LEAST_CORRELATION, _LEAST_TASTE = 0.8, 0.01
_RETURN_DISTANCE, _LENGTH_RATIO = 0.05, 1.5


def weaknesses(evidence: Evidence) -> list[str]:
    report, found = evidence.report, []
    if evidence.simulator.preset == "paper":
        found.append(
            "This is the paper preset. It restores the original KuaiSim's defects on purpose, so "
            "that figures can be related to published ones. It does not describe real users."
        )
    found += repeat_rule_notes(evidence.simulator.n_items) * (report["preset"] != "paper")
    found += _of_responses(report, evidence.primary, "the test rows")
    if report["unbiased"]:
        found += _of_responses(report["unbiased"], evidence.primary, "the unbiased rows")
    else:
        found.append(
            "There is no random-exposure log. Nothing here checks the response to items that the "
            "platform would not have shown, which is what a new policy shows."
        )
    return [*found, *_of_drift(report["drift"], evidence.primary), *_of_habits(evidence)]


def _of_responses(judged: Mapping[str, Any], primary: str, rows: str) -> Iterator[str]:
    """A gap in a rate or a share counts only where it is also over twice its sampling error."""
    positives = judged["positives"]
    if rare := [name for name in positives if positives[name] < _ENOUGH_POSITIVES]:
        yield (
            f"There are under {_ENOUGH_POSITIVES} positives of {', '.join(rare)} in {rows}: too "
            "few to judge by."
        )
    for name, count in positives.items():
        of = {key: values[name] for key, values in judged.items() if _has(values, name)}
        if of["auc"] is None:
            continue
        if of["auc"] < of["two_means_auc"]:
            yield (
                f"On {rows}, {name} is ranked worse than by the two-means baseline: AUC "
                f"{of['auc']:.3f} against {of['two_means_auc']:.3f}."
            )
        elif of["log_loss"] > (1 + _LOSS_ERROR) * of["two_means_log_loss"]:
            yield (
                f"On {rows}, {name} has a higher log loss than the two-means baseline: "
                f"{of['log_loss']:.4f} against {of['two_means_log_loss']:.4f}."
            )
        rate, noise = of["logged_rate"], 2 / sqrt(count)
        if abs(of["simulated_rate"] / rate - 1) > max(_RATE_ERROR, noise):
            yield (
                f"On {rows}, the simulated rate of {name} is {of['simulated_rate']:.4f}, and the "
                f"logged one {rate:.4f}."
            )
        elif of["calibration_error"] / rate > max(
            _RATE_ERROR, noise * sqrt(len(of["calibration"]))
        ):
            yield (
                f"On {rows}, {name} has the right rate but is not calibrated: its probabilities "
                f"are off by {of['calibration_error']:.4f} on average, at a rate of {rate:.4f}."
            )
        logged, drawn = of["logged_given"], of["simulated_given"]
        other = max(logged, key=lambda other: abs(logged[other] - (drawn[other] or 0)))
        if abs(logged[other] - (drawn[other] or 0)) > max(_SHARE_ERROR, noise / 2):
            yield (
                f"On {rows}, {name} comes with {other} {logged[other]:.0%} of the time, and in the "
                f"simulator {drawn[other] or 0:.0%}."
            )
    ours, theirs = judged["user_auc"][primary], judged["item_mean_user_auc"][primary]
    if ours is not None and ours < theirs + _LEAST_TASTE:
        yield (
            f"On {rows}, it knows little personal taste. It ranks one user's items for {primary} "
            f"with an AUC of {ours:.3f}, and the items' means alone give {theirs:.3f}."
        )


def _has(values: object, name: str) -> bool:
    return isinstance(values, Mapping) and name in values


def _of_drift(drift: Mapping[str, Any], primary: str) -> Iterator[str]:
    for name, (before, *_, after) in drift["rates"].items():
        if abs(after - before) > _DRIFT * before:
            yield f"In a long rollout, the rate of {name} drifts from {before:.4f} to {after:.4f}."
    if drift["correlation"] is not None and drift["correlation"] < _LEAST_CORRELATION:
        yield (
            f"Over a long rollout, users lose their identity: their propensity for {primary} has "
            f"a correlation of {drift['correlation']:.2f} with what it was."
        )


def _of_habits(evidence: Evidence) -> Iterator[str]:
    if evidence.logged_lengths is None:
        yield "The log has no timestamps, so neither sessions nor returns can be checked."
        return
    logged, simulated = map(mean_length, (evidence.logged_lengths, evidence.simulated_lengths))
    if not 1 / _LENGTH_RATIO < simulated / logged < _LENGTH_RATIO:
        yield (
            f"A simulated session has {simulated:.1f} items on average, and a logged one "
            f"{logged:.1f}. Leaving is a rule, not a fit: do not read depth as a forecast."
        )
    returns = evidence.report["returns"]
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
