"""The verdict of a comparison: whether B is better than A, and why."""

from dataclasses import dataclass
from typing import Literal

from kuaisim.envs.intervals import Estimate, is_significant
from kuaisim.evaluation.held_out import HeldOut, RowCheck
from kuaisim.simulator.models.base import FittedModel
from kuaisim.simulator.simulator import Simulator

Verdict = Literal["better", "worse", "tie", "cannot_judge"]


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
    simulated: SimulatedLift, held_out: HeldOut, simulator: Simulator
) -> tuple[Verdict, list[str]]:
    """Return the verdict on B, and its reasons with the deciding ones first."""
    finding = {"tie": "cannot be told from A"}.get(simulated.verdict, f"is {simulated.verdict}")
    in_simulator = (
        f"In the simulator, B {finding}: the lift in {simulated.metric} is {_text(simulated.lift)}."
    )
    randomised = held_out.randomised
    if randomised and is_significant(randomised.lift):
        verdict: Verdict = "better" if randomised.lift["mean"] > 0 else "worse"
        return verdict, [
            f"On the held-out randomised rows of {randomised.users:,} real users, B is {verdict}: "
            f"the lift in reward per item is {_text(randomised.lift)}. Those rows show the "
            "immediate response to items, and no later effect.",
            in_simulator,
        ]
    doubts = [*_unfit_simulator(simulator), *_rests_on_correction(simulated, simulator)]
    doubts += _better_than_simulator(held_out.logged) if held_out.logged else []
    reasons = [*doubts, in_simulator, *_missing_checks(held_out, simulator)]
    return "cannot_judge" if doubts else simulated.verdict, reasons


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
    """A lift that is not significant has no known sign, so it cannot confirm an assumed match."""
    if (uncorrected := simulated.uncorrected) is None:
        return []
    is_assumed = simulator.fit_report["correction"]["source"] != "randomised_rows"
    if changes_sign(simulated.lift, uncorrected):
        change = "the lift changes sign, to"
    elif is_assumed and is_significant(simulated.lift) and not is_significant(uncorrected):
        change = "the lift could have either sign:"
    else:
        return []
    return [
        f"Without the selection correction, {change} {_text(uncorrected)}. The correction favours "
        "a ranker that imitates the platform, and logged rows cannot show whether that was right."
    ]


def _better_than_simulator(check: RowCheck) -> list[str]:
    return [
        f"{name.upper()} ranks the held-out logged rows better than the simulator does: its "
        f"per-user AUC is higher by {_text(lead)}. Either it knows something that the simulator "
        "does not, or it was trained on those rows, and should be trained again without them."
        for name, lead in check.above_simulator.items()
        if is_significant(lead) and lead["mean"] > 0
    ]


def _missing_checks(held_out: HeldOut, simulator: Simulator) -> list[str]:
    if simulator.log is None:
        return []
    if randomised := held_out.randomised:
        reasons = [
            f"The held-out randomised rows of {randomised.users:,} real users do not decide it: "
            f"the lift in reward per item is {_text(randomised.lift)}."
        ]
    else:
        reasons = ["There are no held-out randomised rows, so nothing confirms this on real users."]
    if held_out.logged is None:
        reasons.append("Too few users have held-out logged rows of both kinds to check a ranking.")
    return reasons


def _text(estimate: Estimate) -> str:
    return f"{estimate['mean']:+.4f} ± {estimate['high'] - estimate['mean']:.4f}"
