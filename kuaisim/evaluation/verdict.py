"""The verdict of a comparison: whether B is better than A, and why."""

from dataclasses import dataclass
from typing import Literal

from kuaisim.core.statistics import Estimate, is_significant
from kuaisim.evaluation.held_out import HeldOut, RowCheck
from kuaisim.simulator.models.base import FittedModel
from kuaisim.simulator.simulator import Simulator

Verdict = Literal["better", "worse", "tie", "cannot_judge"]
_ENOUGH_LISTED = 0.9
"""A ranker that lists less of the held-out rows is scored on the length of its lists."""
_FITTED_MATCH_ERROR = 0.125
"""The weight of the match counts as fitted once its standard error is half of the prior's."""
_ONLY_POSITIVES = (
    "A log of positives shows what users chose anyway. It cannot show that recommending an item "
    "makes them choose it, so the size of the lift is no forecast."
)
_METRICS = {"user_auc": "per-user AUC", "later_reward": "reward per new item"}


@dataclass(frozen=True)
class SimulatedLift:
    """The lift of B over A in a task's primary metric."""

    metric: str
    lower_is_better: bool
    lift: Estimate
    uncorrected: Estimate | None
    """The lift without the selection correction, or None if none was applied."""

    @property
    def verdict(self) -> Verdict:
        if not is_significant(self.lift):
            return "tie"
        return "better" if (self.lift["mean"] > 0) != self.lower_is_better else "worse"


def judge(
    simulated: SimulatedLift,
    held_out: HeldOut,
    simulator: Simulator,
    test_rows_unseen: bool = False,
) -> tuple[Verdict, list[str]]:
    """Return the verdict on B, and its reasons with the deciding ones first."""
    finding = {"tie": "cannot be told from A"}.get(simulated.verdict, f"is {simulated.verdict}")
    in_simulator = (
        f"In the simulator, B {finding}: the lift in {simulated.metric} is {_text(simulated.lift)}."
    )
    findings = _real_findings(held_out, test_rows_unseen)
    if findings:
        verdicts = {verdict for verdict, _ in findings}
        reasons = [reason for _, reason in findings]
        if len(verdicts) > 1:
            return "cannot_judge", ["The checks on real rows disagree.", *reasons, in_simulator]
        return verdicts.pop(), [*reasons, in_simulator]
    doubts = [*_unfit_simulator(simulator), *_rests_on_correction(simulated, simulator)]
    if simulated.lift["low"] == simulated.lift["high"] != 0:
        doubts.append("The simulated lift has no interval, since it rests on a single user.")
    doubts += _better_than_simulator(held_out.logged, test_rows_unseen) if held_out.logged else []
    doubts += simulator.report.leak_notes() if simulator.report else []
    later = held_out.logged
    if later and later.metric == "later_reward":
        found = (
            f"In the real test rows of {later.users:,} users, the lift in reward per new item is "
            f"{_text(later.lift)}."
        )
        agrees = (later.lift["mean"] > 0) == (simulated.verdict == "better")
        if is_significant(later.lift) and (simulated.verdict == "tie" or not agrees):
            doubts.append("The simulator does not find the difference that the test rows show.")
        return "cannot_judge" if doubts else simulated.verdict, [
            *doubts,
            in_simulator,
            found,
            _ONLY_POSITIVES,
        ]
    reasons = [*doubts, in_simulator, *_missing_checks(held_out, simulator)]
    return "cannot_judge" if doubts else simulated.verdict, reasons


def _real_findings(held_out: HeldOut, test_rows_unseen: bool) -> list[tuple[Verdict, str]]:
    """Return what each unbiased check on real rows decides, where it is sound and significant."""
    checks = []
    randomised, estimate = held_out.randomised, held_out.off_policy
    if randomised and not _short_lists(randomised):
        rows = f"On the held-out randomised rows of {randomised.users:,} real users"
        checks.append((rows, randomised.lift))
    if estimate and estimate.lift and not _estimate_doubt(held_out, test_rows_unseen):
        checks.append(
            (f"By the off-policy estimate from {estimate.rows:,} real rows", estimate.lift)
        )
    findings: list[tuple[Verdict, str]] = []
    for where, lift in checks:
        if not is_significant(lift):
            continue
        verdict: Verdict = "better" if lift["mean"] > 0 else "worse"
        reason = (
            f"{where}, B is {verdict}: the lift in reward per item is {_text(lift)}. Those rows "
            "show the immediate response to items, and no later effect."
        )
        findings.append((verdict, reason))
    return findings


def _estimate_doubt(held_out: HeldOut, test_rows_unseen: bool = False) -> str | None:
    """Say why the off-policy estimate must not decide the verdict, if it must not."""
    estimate = held_out.off_policy
    assert estimate is not None
    if estimate.warnings or estimate.lift is None:
        return estimate.warnings[0]
    may_leak = estimate.source == "propensities" and not test_rows_unseen
    if may_leak and held_out.logged and is_significant(estimate.lift):
        winner = "b" if estimate.lift["mean"] > 0 else "a"
        lead = held_out.logged.above_simulator[winner]
        if is_significant(lead) and lead["mean"] > 0:
            return (
                f"Its lift of {_text(estimate.lift)} holds only if {winner.upper()} was not "
                "trained on those rows. If neither policy was, add --test-rows-unseen."
            )
    return None


def changes_sign(first: Estimate, second: Estimate) -> bool:
    return first["mean"] * second["mean"] < 0 and (is_significant(first) or is_significant(second))


def _unfit_simulator(simulator: Simulator) -> list[str]:
    if simulator.preset == "paper":
        return ["The paper preset does not describe real users. Fit a simulator without it."]
    if simulator.log is None and isinstance(simulator.model, FittedModel):
        return [
            "This simulator is from release 0.1.0. It has no selection correction, and keeps no "
            "held-out rows to check it on. Fit it again."
        ]
    return []


def _rests_on_correction(simulated: SimulatedLift, simulator: Simulator) -> list[str]:
    """Doubt a lift that depends on the selection correction for its sign or its significance."""
    uncorrected = simulated.uncorrected
    if uncorrected is None:
        return []
    assert simulator.report is not None
    assert simulator.report.correction is not None
    errors = simulator.report.correction.standard_errors
    primary = simulator.catalogue.behaviours.primary
    is_assumed = errors is None or errors[primary]["match"] > _FITTED_MATCH_ERROR
    if changes_sign(simulated.lift, uncorrected):
        change = "the lift changes sign, to"
    elif is_assumed and is_significant(simulated.lift) and not is_significant(uncorrected):
        change = "the lift could have either sign:"
    else:
        return []
    return [
        f"Without the selection correction, {change} {_text(uncorrected)}. The correction favours "
        "a ranker that imitates the logging policy, and logged rows cannot show whether that was "
        "right."
    ]


def _better_than_simulator(check: RowCheck, test_rows_unseen: bool) -> list[str]:
    cause = (
        "It was not trained on those rows, so it knows something that the simulator does not."
        if test_rows_unseen
        else "Either it knows something that the simulator does not, or it was trained on those "
        "rows, and should be trained again without them."
    )
    return [
        f"{name.upper()} ranks the held-out logged rows better than the simulator does: its "
        f"{_METRICS[check.metric]} is higher by {_text(lead)}. {cause}"
        for name, lead in check.above_simulator.items()
        if is_significant(lead) and lead["mean"] > 0
    ]


def _missing_checks(held_out: HeldOut, simulator: Simulator) -> list[str]:
    if simulator.log is None:
        return []
    randomised, estimate = held_out.randomised, held_out.off_policy
    short = _short_lists(randomised) if randomised else ""
    if short:
        reasons = [
            f"The held-out randomised rows cannot decide it, because {short} of the places in "
            "each user's best slate of them. Give a score for every item."
        ]
    elif randomised:
        reasons = [
            f"The held-out randomised rows of {randomised.users:,} real users do not decide it: "
            f"the lift in reward per item is {_text(randomised.lift)}."
        ]
    elif estimate is None:
        reasons = ["There are no held-out randomised rows, so nothing confirms this on real users."]
    else:
        reasons = []
    if estimate:
        start = f"The off-policy estimate from {estimate.rows:,} real rows"
        doubt = _estimate_doubt(held_out)
        if doubt or estimate.lift is None:
            reasons.append(f"{start} cannot decide it. {doubt}")
        else:
            lift = _text(estimate.lift)
            reasons.append(f"{start} does not decide it: the lift in reward per item is {lift}.")
    if held_out.logged is None:
        reasons.append("Too few users have held-out logged rows of both kinds to check a ranking.")
    elif _short_lists(held_out.logged):
        short = _short_lists(held_out.logged)
        reasons.append(
            f"The check on held-out logged rows is weak, because {short} of them. It may miss a "
            "ranker that knows more than the simulator. Give a score for every item."
        )
    return reasons


def _short_lists(check: RowCheck) -> str:
    short = {name: share for name, share in check.listed.items() if share < _ENOUGH_LISTED}
    return " and ".join(f"{name.upper()} lists only {share:.0%}" for name, share in short.items())


def _text(estimate: Estimate) -> str:
    return f"{estimate['mean']:+.4f} ± {estimate['high'] - estimate['mean']:.4f}"
