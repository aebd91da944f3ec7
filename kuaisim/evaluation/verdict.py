"""The verdict of a comparison: whether B is better than A, and why."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from scipy.special import ndtr

from kuaisim.core.statistics import (
    LEVEL,
    Estimate,
    at_level,
    half_width,
    is_significant,
    normal_interval,
    point_estimate,
    standard_error,
)
from kuaisim.evaluation.gate import Guard
from kuaisim.evaluation.held_out import HeldOut
from kuaisim.evaluation.simulation import changes_sign
from kuaisim.evaluation.top_k import TopK
from kuaisim.simulator.observation import HISTORY

Verdict = Literal["better", "worse", "tie", "cannot_judge"]
_WINNERS = ("better", "worse")
_ENOUGH_LISTED = 0.9
"""A ranker that lists less of the held-out rows is scored on the length of its lists."""
_ALONE = 0.2
"""Real rows are one more chance of a false winner. To decide alone, they get this share of the
level."""


class Decision(NamedTuple):
    verdict: Verdict
    reasons: list[str]
    """The deciding ones come first."""
    lift: Estimate
    """The lift that decided, in the metric's units."""


@dataclass(frozen=True)
class Rule:
    """What it takes to name a winner."""

    level: float = LEVEL
    """The chance that a lift's interval may miss."""
    direction: int = 1
    """1 if more of the primary metric is better, and -1 if less is."""
    margin: float = 0
    """The smallest gain that is worth having, in the metric's units."""

    def verdict(self, lift: Estimate) -> Verdict:
        """Judge a lift that has a 95% interval."""
        interval = at_level(lift, self.level)
        least, most = sorted(self.direction * interval[end] for end in ("low", "high"))
        if least == most:
            return "tie"
        return "better" if least > self.margin else "worse" if most < 0 else "tie"

    def probability_better(self, lift: Estimate) -> float:
        excess, error = self.direction * lift["mean"] - self.margin, standard_error(lift)
        return float(ndtr(excess / error)) if error else float(excess > 0)


@dataclass(frozen=True)
class Evidence:
    """All that a verdict rests on. Every lift is B minus A, with a 95% interval."""

    metric: str
    base: float
    """A's value of the metric."""
    lift: Estimate
    """The judged lift. It leaves out what the `suspects` know."""
    held_out: HeldOut = field(default_factory=HeldOut)
    faults: Sequence[str] = ()
    """Why the question is not well posed, if it is not."""
    suspects: Sequence[str] = ()
    """`A` or `B`, if it knows more of the test rows than the simulator, and may have seen them."""
    trusting_lift: Estimate | None = None
    """The judged lift with what the suspects know."""
    saw_test_rows: Sequence[str] = ()
    """`A` or `B`, if it has seen the test rows through the simulator."""
    shifts: Mapping[str, float] = field(default_factory=dict)
    """How the lift changes without each assumption that neither the log nor the user gave."""
    noise: float = 0
    """The half-width of the lift's interval over users alone."""
    filler: Mapping[str, float] = field(default_factory=dict)
    """The share of `A`'s and of `B`'s slots that were filled with popular items."""
    already_logged: tuple[float, float] = (0, 0)
    """The shares of A's and of B's responses that went to items which users had in the log."""
    simulated: float | None = None
    """The lift in the simulator as it is, without the judge."""
    has_later_effects: bool = False
    """Whether the question is about more than the immediate response, which real rows show."""


def decide(evidence: Evidence, rule: Rule) -> Decision:
    if evidence.faults:
        return Decision("cannot_judge", [*evidence.faults], evidence.lift)
    verdict, reasons, lift = decision = _on_the_lift(evidence, rule)
    doubts = [*_filler_doubts(decision, evidence), *_leak_doubts(verdict, evidence, rule)]
    doubts += _logged_item_doubts(decision, evidence)
    if doubts:
        return Decision("cannot_judge", [*doubts, *reasons], lift)
    top_k = evidence.held_out.top_k
    if top_k and is_significant(top_k.ndcg.lift) and verdict != "cannot_judge":
        reasons += _beside_ndcg(verdict, top_k, evidence)
    return Decision(verdict, reasons, lift)


class _RealCheck(NamedTuple):
    where: str
    base: float
    lift: Estimate

    def in_units(self, evidence: Evidence) -> Estimate:
        """Its reward has another scale than the metric, so this is the same share of A's value."""
        scale = abs(evidence.base / self.base) if evidence.base and self.base else 1
        return normal_interval(scale * self.lift["mean"], scale * standard_error(self.lift))

    def verdict(self, evidence: Evidence, rule: Rule, share: float = 1) -> Verdict:
        return Rule(share * rule.level, 1, rule.margin).verdict(self.in_units(evidence))

    def sentence(self, verdict: Verdict) -> str:
        finding = f"B is {verdict}" if verdict in _WINNERS else "it is not decided"
        return f"{self.where}, {finding}: the lift in reward per item is {_text(self.lift)}."


def _on_the_lift(evidence: Evidence, rule: Rule) -> Decision:
    """The simulator decides, unless real rows outweigh or contradict it, or a doubt remains."""
    lift, verdict = evidence.lift, rule.verdict(evidence.lift)
    simulated = _simulated_sentence(verdict, evidence, rule)
    doubts = [*_judge_doubts(verdict, evidence), *_assumption_doubts(verdict, evidence)]
    if evidence.has_later_effects:
        return Decision("cannot_judge" if doubts else verdict, [*doubts, simulated, _LATER], lift)
    checks, unusable = _real_checks(evidence)
    findings = [check.verdict(evidence, rule) for check in checks]
    real = [check.sentence(found) for check, found in zip(checks, findings, strict=True)]
    winners = {found for found in findings if found in _WINNERS}
    if len(winners) > 1:
        reasons = ["The checks on real rows disagree.", *real, simulated]
        return Decision("cannot_judge", reasons, lift)
    if winners:
        (winner,) = winners
        strong = [check for check in checks if check.verdict(evidence, rule, _ALONE) == winner]
        if strong or winner == verdict:
            real.sort(key=lambda sentence: f"B is {winner}" not in sentence)
            deciding = lift if winner == verdict else strong[0].in_units(evidence)
            return Decision(winner, [*real, simulated], deciding)
        if verdict != "tie":
            reasons = ["The real rows contradict the simulator.", *real, simulated]
            return Decision("cannot_judge", reasons, lift)
    later = evidence.held_out.logged
    if later and later.metric == "later_reward":
        check = _RealCheck(
            f"In the test rows of {later.users:,} users", later.a["mean"], later.lift
        )
        found = check.verdict(evidence, rule)
        if {found, verdict} == {*_WINNERS}:
            doubts.append("The test rows contradict the simulator.")
        unusable = [check.sentence(found), _ONLY_POSITIVES]
    reasons = [*doubts, simulated, *real, *unusable]
    return Decision("cannot_judge" if doubts else verdict, reasons, lift)


_LATER = "The real rows show only the immediate response to items, so they cannot confirm this."
_ONLY_POSITIVES = (
    "A log of positives shows what users chose anyway. It cannot show that recommending an item "
    "makes them choose it, so the size of the lift is no forecast."
)


def _simulated_sentence(verdict: Verdict, evidence: Evidence, rule: Rule) -> str:
    lift = at_level(evidence.lift, rule.level)
    finding = f"is {verdict}"
    if verdict == "tie":
        is_small_gain = is_significant(lift)
        finding = "gains, but perhaps too little" if is_small_gain else "cannot be told from A"
    return f"In the simulator, B {finding}: the lift in {evidence.metric} is {_text(lift)}."


def _real_checks(evidence: Evidence) -> tuple[list[_RealCheck], list[str]]:
    """Return the sound checks on unbiased rows, and why any others are not sound."""
    randomised, estimate = evidence.held_out.randomised, evidence.held_out.off_policy
    checks, unusable = [], []
    if randomised:
        listed = randomised.listed.items()
        short = [
            f"{name.upper()} lists only {share:.0%}"
            for name, share in listed
            if share < _ENOUGH_LISTED
        ]
        if short:
            unusable.append(
                f"The held-out randomised rows cannot decide it, because {' and '.join(short)} of "
                "the places in each user's best slate of them. Give a score for every item."
            )
        else:
            where = f"On the held-out randomised rows of {randomised.users:,} real users"
            checks.append(_RealCheck(where, randomised.a["mean"], randomised.lift))
    if estimate:
        source = f"off-policy estimate from {estimate.rows:,} real rows"
        if estimate.warnings or estimate.lift is None or estimate.a is None:
            unusable.append(f"The {source} cannot decide it. {estimate.warnings[0]}")
            return checks, unusable
        winner = "B" if estimate.lift["mean"] > 0 else "A"
        may_have_seen = winner in (*evidence.suspects, *evidence.saw_test_rows)
        if estimate.source == "propensities" and may_have_seen:
            unusable.append(f"The {source} cannot decide it, since {winner} may have seen them.")
        else:
            checks.append(_RealCheck(f"By the {source}", estimate.a["mean"], estimate.lift))
    elif not randomised and evidence.held_out != HeldOut():
        unusable.append("The log has no unbiased rows, so nothing confirms this on real users.")
    return checks, unusable


def _leak_doubts(verdict: Verdict, evidence: Evidence, rule: Rule) -> Iterator[str]:
    """The simulator has the whole log, so its own lift is right for a ranker that saw it all."""
    trusting = evidence.trusting_lift
    if trusting is None:
        return
    trusted = _on_the_lift(replace(evidence, lift=trusting, suspects=()), rule)
    if trusted.verdict != verdict:
        names = " and ".join(evidence.suspects)
        yield (
            f"The scores of {names} predict the test rows better than the simulator does. If they "
            f"were not trained on those rows, the lift is {_text(trusted.lift)}: say so with "
            "--test-rows-unseen. Otherwise train again on `training_rows()`."
        )


def _filler_doubts(decision: Decision, evidence: Evidence) -> Iterator[str]:
    """Other items in those slots could move the metric by about their share of it."""
    lift = decision.lift["mean"]
    larger = max(abs(evidence.base), abs(evidence.base + lift))
    for name, share in evidence.filler.items():
        if decision.verdict in _WINNERS and abs(lift) < share * larger:
            yield (
                f"Popular items filled {share:.1%} of {name}'s slots, which could account for the "
                "lift. It must list more items, and list them for every user."
            )


def _logged_item_doubts(decision: Decision, evidence: Evidence) -> Iterator[str]:
    lift, (of_a, of_b) = decision.lift["mean"], evidence.already_logged
    without = (1 - of_b) * (evidence.base + lift) - (1 - of_a) * evidence.base
    if decision.verdict in _WINNERS and without * lift < 0:
        yield (
            f"{of_a:.1%} of A's responses and {of_b:.1%} of B's are to items that the user had "
            "in the log, and without those the lift changes sign. The simulator takes an item for "
            f"new after {HISTORY} others, but this log hardly ever shows one twice. Let both "
            "rankers skip each user's logged items, or set env.history=none for new users."
        )


def _judge_doubts(verdict: Verdict, evidence: Evidence) -> Iterator[str]:
    """The judge's prior holds it back, so it may have found only half of what a loser knows."""
    lift, simulated = evidence.lift["mean"], evidence.simulated
    if verdict in _WINNERS and simulated is not None and simulated / lift > 2:
        yield (
            f"The simulator undervalues {'A' if lift > 0 else 'B'}. What the test rows show "
            f"moves the lift from {simulated:+.4f} to {lift:+.4f}, and more rows might reverse it."
        )


def _assumption_doubts(verdict: Verdict, evidence: Evidence) -> Iterator[str]:
    lift = evidence.lift
    for assumption, shift in sorted(evidence.shifts.items(), key=lambda pair: -abs(pair[1])):
        without = normal_interval(lift["mean"] + shift, standard_error(lift))
        hides_a_lift = verdict == "tie" and abs(shift) > evidence.noise
        if changes_sign(lift, without) or hides_a_lift:
            yield (
                f"The answer rests on {assumption}, which the log cannot confirm. Without that, "
                f"the lift is {_text(without)}."
            )


def _beside_ndcg(verdict: Verdict, top_k: TopK, evidence: Evidence) -> list[str]:
    """Say why the verdict is not the one that a significant difference in NDCG would give."""
    ndcg, logged, precision = top_k.ndcg, top_k.logged, top_k.precision
    if verdict == ("better" if ndcg.lift["mean"] > 0 else "worse"):
        return []
    leader, other = ("b", "a") if ndcg.lift["mean"] > 0 else ("a", "b")
    name = leader.upper()
    met = {side: getattr(logged, side)["mean"] for side in "ab"}
    rates = {side: getattr(precision, side)["mean"] / (met[side] or 1) for side in "ab"}
    start = (
        f"NDCG@{top_k.k} on the test rows favours {name}, with {getattr(ndcg, leader)['mean']:.4f} "
        f"against {getattr(ndcg, other)['mean']:.4f}."
    )
    if name in (*evidence.suspects, *evidence.saw_test_rows):
        cause = f"{name} may have seen those rows."
    elif evidence.has_later_effects:
        cause = "It knows nothing of later effects."
    elif not met[other]:
        cause = f"The test rows hold none of {other.upper()}'s items for their users."
    elif all(rate == 1 for side, rate in rates.items() if met[side]):
        cause = "It scores only the first slate, in its order, and on items that are new to a user."
    elif met[leader] > met[other] and is_significant(logged.lift):
        cause = (
            f"It counts only the items that the log happens to hold, and the users met "
            f"{met[leader]:.2%} of {name}'s items there, against {met[other]:.2%}. They responded "
            f"to {rates[leader]:.0%} of {name}'s that they met, and to {rates[other]:.0%} of "
            f"{other.upper()}'s. The verdict is about the response to an item once it is met. If "
            "users chose the log's items themselves, as with ratings, and you want them to choose "
            "yours, fit the log as positives."
        )
    else:
        cause = (
            "It rests on the few logged rows of each first slate, as they were before the test "
            "rows. The verdict is about all the simulated slates, at the log's end."
        )
    return [f"{start} {cause}"]


def with_guards(
    verdict: Verdict, reasons: list[str], guards: Sequence[Guard]
) -> tuple[Verdict, list[str]]:
    failed = [guard.sentence() for guard in guards if guard.status == "failed"]
    uncertain = [guard.sentence() for guard in guards if guard.status == "uncertain"]
    if failed:
        return "worse", [*failed, *reasons, *uncertain]
    if uncertain and verdict == "better":
        return "cannot_judge", [*uncertain, *reasons]
    return verdict, [*reasons, *uncertain]


def without_rounding(lift: Estimate) -> Estimate:
    """Two identical rankers differ by rounding errors, which are no lift to report."""
    return point_estimate(0) if max(-lift["low"], lift["high"]) < 1e-10 else lift


def _text(estimate: Estimate) -> str:
    """A rare behaviour's lift needs more than four decimals."""
    estimate = without_rounding(estimate)
    width = half_width(estimate)
    decimals = max(4, 1 - math.floor(math.log10(width))) if width else 4
    return f"{estimate['mean']:+.{decimals}f} ± {width:.{decimals}f}"
