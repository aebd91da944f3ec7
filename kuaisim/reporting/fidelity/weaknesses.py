"""Checks a simulator against fixed thresholds, and describes each weakness in a sentence.

What the `judgement` already says is left out.
"""

from collections.abc import Iterator, Mapping
from math import sqrt

from kuaisim.envs.notes import repeat_rule_notes
from kuaisim.reporting.fidelity.evidence import Evidence
from kuaisim.simulator.report import (
    AmountReport,
    BehaviourReport,
    ChoiceReport,
    DriftReport,
    ResponseReport,
    ReturnReport,
)
from kuaisim.simulator.returns import extrapolation_notes

MIN_POSITIVES = 100
"""With fewer held-out positives than this, a behaviour's metrics are mostly noise."""

# The largest relative errors that are not reported.
RATE_ERROR = 0.1
_LOSS_ERROR = 0.02
_DRIFT_ERROR = 0.1
_MEAN_AMOUNT_ERROR = 0.1
_QUANTILE_ERROR = 0.2

_SHARE_ERROR = 0.1
"""The largest gap in how often one behaviour comes with another that is not reported."""
_NESTED_SHARE = 0.95
"""A behaviour depends on the primary one if it comes with it more often than this."""
_MAX_TOTAL_VARIATION = 0.05
_MAX_REPEAT_SHARE = 0.1
_MIN_CORRELATION = 0.8
_MIN_USER_AUC_GAIN = 0.01


def weaknesses(evidence: Evidence) -> list[str]:
    report, primary = evidence.report, evidence.primary
    found: list[str] = []
    if report.choices is not None:
        found += _check_choices(report.choices)
    if report.preset != "paper":
        found += repeat_rule_notes(evidence.simulator.n_items)
    found += report.leak_notes()
    found += report.stale_item_notes()
    found += _check_amounts(report.amounts or {})
    if report.responses is not None:
        found += _check_selection(report.responses, primary)
        found += _check_responses(report.responses.test, "the test rows")
        if report.responses.drift is not None:
            found += _check_drift(report.responses.drift, primary)
        found += _check_sessions(evidence)
        if report.returns is not None:
            found += _check_returns(report.returns)
    return found


def _check_choices(choices: ChoiceReport) -> Iterator[str]:
    if choices.repeat_share > _MAX_REPEAT_SHARE:
        yield (
            f"{choices.repeat_share:.0%} of the choices on the test rows are repeats, and by "
            "default an item of the session, or among a user's last 50, gets no feedback."
        )


def _check_amounts(amounts: Mapping[str, AmountReport]) -> Iterator[str]:
    for name, amount in amounts.items():
        for statistic, logged, simulated, error in (
            ("mean", amount.logged.mean, amount.simulated.mean, _MEAN_AMOUNT_ERROR),
            ("median", amount.logged.median, amount.simulated.median, _QUANTILE_ERROR),
            ("90th percentile", amount.logged.p90, amount.simulated.p90, _QUANTILE_ERROR),
        ):
            if abs(simulated - logged) > logged * error:
                yield (
                    f"On the test rows, the simulated {statistic} of {name} is {simulated:.4g}, "
                    f"and the logged one {logged:.4g}."
                )


def _check_selection(responses: ResponseReport, primary: str) -> Iterator[str]:
    unbiased, correction = responses.unbiased, responses.correction
    if unbiased is not None:
        yield from _check_responses(unbiased.behaviours, "the unbiased rows")
        behaviour = unbiased.behaviours[primary]
        auc, baseline = behaviour.simulator.user_auc, behaviour.item_mean.user_auc
        if auc is not None and baseline is not None and auc < baseline + _MIN_USER_AUC_GAIN:
            yield (
                f"On the unbiased rows, it shows little personal taste. It ranks one user's items "
                f"for {primary} with an AUC of {auc:.3f}, and the items' means give {baseline:.3f}."
            )
    if correction is None:
        return
    is_primary_corrected = any(correction.terms[primary].values())
    for name in correction.exempt:
        with_primary = responses.test[name].logged_given[primary]
        if is_primary_corrected and with_primary is not None and with_primary > _NESTED_SHARE:
            yield (
                f"In the log, {name} nearly always comes with {primary}. The correction leaves "
                f"its rate alone, so on a policy's items it also happens without {primary}."
            )
    if unbiased is not None:
        behaviour = unbiased.behaviours[primary]
        assert behaviour.uncorrected is not None
        corrected, plain = behaviour.simulator.log_loss, behaviour.uncorrected.log_loss
        if corrected > (1 + _LOSS_ERROR) * plain:
            yield (
                f"On the unbiased rows, the correction raises the log loss of {primary} from "
                f"{plain:.4f} to {corrected:.4f}. Consider env.selection_correction=0."
            )


def _check_responses(behaviours: Mapping[str, BehaviourReport], rows: str) -> Iterator[str]:
    rare = [name for name, behaviour in behaviours.items() if behaviour.positives < MIN_POSITIVES]
    if rare:
        yield (
            f"There are under {MIN_POSITIVES} positives of {', '.join(rare)} in {rows}: too "
            "few to judge by."
        )
    for name, behaviour in behaviours.items():
        yield from _check_behaviour(name, behaviour, rows)


def _check_behaviour(name: str, behaviour: BehaviourReport, rows: str) -> Iterator[str]:
    """A gap in a rate or a share counts only where it is also over twice its sampling error."""
    simulator, baseline = behaviour.simulator, behaviour.two_means
    if simulator.auc is None or baseline.auc is None:
        return
    if simulator.auc < baseline.auc:
        yield (
            f"On {rows}, {name} is ranked worse than by the two-means baseline: AUC "
            f"{simulator.auc:.3f} against {baseline.auc:.3f}."
        )
    elif simulator.log_loss > (1 + _LOSS_ERROR) * baseline.log_loss:
        yield (
            f"On {rows}, {name} has a higher log loss than the two-means baseline: "
            f"{simulator.log_loss:.4f} against {baseline.log_loss:.4f}."
        )

    rate = behaviour.logged_rate
    noise = 2 / sqrt(behaviour.positives)
    noise_of_bins = noise * sqrt(len(simulator.calibration))
    if abs(behaviour.simulated_rate / rate - 1) > max(RATE_ERROR, noise):
        yield (
            f"On {rows}, the simulated rate of {name} is {behaviour.simulated_rate:.4f}, and the "
            f"logged one {rate:.4f}."
        )
    elif simulator.calibration_error / rate > max(RATE_ERROR, noise_of_bins):
        yield (
            f"On {rows}, {name} has the right rate but is not calibrated: its probabilities "
            f"are off by {simulator.calibration_error:.4f} on average, at a rate of {rate:.4f}."
        )

    logged = {other: share or 0 for other, share in behaviour.logged_given.items()}
    simulated = {other: share or 0 for other, share in behaviour.simulated_given.items()}
    worst = max(logged, key=lambda other: abs(logged[other] - simulated[other]))
    if abs(logged[worst] - simulated[worst]) > max(_SHARE_ERROR, noise / 2):
        yield (
            f"On {rows}, {name} comes with {worst} {logged[worst]:.0%} of the time, and in the "
            f"simulator {simulated[worst]:.0%}."
        )


def _check_drift(drift: DriftReport, primary: str) -> Iterator[str]:
    for name, rates in drift.rates.items():
        before, after = rates[0], rates[-1]
        if abs(after - before) > _DRIFT_ERROR * before:
            yield f"In a long rollout, the rate of {name} drifts from {before:.4f} to {after:.4f}."
    if drift.correlation is not None and drift.correlation < _MIN_CORRELATION:
        yield (
            f"Over a long rollout, users lose their identity: their propensity for {primary} has "
            f"a correlation of {drift.correlation:.2f} with what it was."
        )


def _check_sessions(evidence: Evidence) -> Iterator[str]:
    distance = evidence.depth_distance
    if not evidence.report.partial and distance is not None and distance > _MAX_TOTAL_VARIATION:
        yield (
            f"Under the fitted leave rule, simulated session lengths are {distance:.3f} in total "
            "variation from the held-out ones."
        )


def _check_returns(returns: ReturnReport) -> Iterator[str]:
    yield from extrapolation_notes(returns)
    if returns.total_variation is None:
        yield "No held-out user came back, so the return model cannot be checked."
        return
    assert returns.log_likelihood is not None
    assert returns.constant_log_likelihood is not None
    if returns.total_variation > _MAX_TOTAL_VARIATION:
        yield (
            f"Simulated return days are {returns.total_variation:.3f} in total variation from "
            "the logged ones."
        )
    if returns.log_likelihood <= returns.constant_log_likelihood:
        yield "The return model is no better than one hazard for everyone on each day."
