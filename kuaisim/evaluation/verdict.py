"""The verdict of a comparison: whether B is better than A, and why."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from scipy.special import ndtr

from kuaisim.core.statistics import (
    LEVEL,
    Estimate,
    at_level,
    half_width,
    is_significant,
    standard_error,
)
from kuaisim.evaluation.gate import Guard
from kuaisim.evaluation.held_out import HeldOut
from kuaisim.evaluation.simulation import changes_sign
from kuaisim.evaluation.top_k import TopK

Verdict = Literal["better", "worse", "tie", "cannot_judge"]
Decision = tuple[Verdict, list[str]]
"""A verdict and its reasons, with the deciding ones first."""
_WINNERS = ("better", "worse")
_ENOUGH_LISTED = 0.9
"""A ranker that lists less of the held-out rows is scored on the length of its lists."""
_ALONE = 0.2
"""Real rows are one more chance of a false winner. To decide alone, they get this share of the
level."""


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
    without: Mapping[str, Estimate] = field(default_factory=dict)
    """The judged lift without each assumption that neither the log nor the user gave."""
    noise: float = 0
    """The half-width of the lift's interval over users alone."""
    filler: Mapping[str, float] = field(default_factory=dict)
    """The share of `A`'s and of `B`'s slots that were filled with popular items."""
    guards: Sequence[Guard] = ()


def decide(evidence: Evidence, rule: Rule) -> Decision:
    if evidence.faults:
        return "cannot_judge", [*evidence.faults]
    verdict, reasons = _on_the_lift(evidence, rule)
    top_k = evidence.held_out.top_k
    if top_k and is_significant(top_k.ndcg.lift) and verdict != "cannot_judge":
        reasons += _beside_ndcg(verdict, top_k, evidence)
    return _with_guards(verdict, reasons, evidence.guards)


class _RealCheck(NamedTuple):
    where: str
    base: float
    lift: Estimate

    def verdict(self, evidence: Evidence, rule: Rule, share: float = 1) -> Verdict:
        """Its reward has another scale than the metric, so a margin is the same share of A's."""
        margin = rule.margin * abs(self.base / evidence.base) if evidence.base else rule.margin
        return Rule(share * rule.level, 1, margin).verdict(self.lift)

    def sentence(self, verdict: Verdict) -> str:
        finding = f"B is {verdict}" if verdict in _WINNERS else "it is not decided"
        return f"{self.where}, {finding}: the lift in reward per item is {_text(self.lift)}."


def _on_the_lift(evidence: Evidence, rule: Rule) -> Decision:
    """The simulator decides, unless real rows outweigh or contradict it, or a doubt remains."""
    verdict = rule.verdict(evidence.lift)
    checks, unusable = _real_checks(evidence)
    findings = [check.verdict(evidence, rule) for check in checks]
    real = [check.sentence(found) for check, found in zip(checks, findings, strict=True)]
    simulated = _simulated_sentence(verdict, evidence, rule)
    winners = {found for found in findings if found in _WINNERS}
    if len(winners) > 1:
        return "cannot_judge", ["The checks on real rows disagree.", *real, simulated]
    if winners:
        (winner,) = winners
        is_strong = winner in [check.verdict(evidence, rule, _ALONE) for check in checks]
        if is_strong or winner == verdict:
            real.sort(key=lambda sentence: f"B is {winner}" not in sentence)
            return winner, [*real, simulated]
        if verdict != "tie":
            return "cannot_judge", ["The real rows contradict the simulator.", *real, simulated]
    doubts = [*_leak_doubts(verdict, evidence, rule), *_assumption_doubts(verdict, evidence)]
    doubts += _filler_doubts(verdict, evidence)
    later = evidence.held_out.logged
    if later and later.metric == "later_reward":
        check = _RealCheck(
            f"In the test rows of {later.users:,} users", later.a["mean"], later.lift
        )
        found = check.verdict(evidence, rule)
        if {found, verdict} == {*_WINNERS}:
            doubts.append("The test rows contradict the simulator.")
        unusable = [check.sentence(found), _ONLY_POSITIVES]
    return "cannot_judge" if doubts else verdict, [*doubts, simulated, *real, *unusable]


_ONLY_POSITIVES = (
    "A log of positives shows what users chose anyway. It cannot show that recommending an item "
    "makes them choose it, so the size of the lift is no forecast."
)


def _simulated_sentence(verdict: Verdict, evidence: Evidence, rule: Rule) -> str:
    lift = at_level(evidence.lift, rule.level)
    finding = f"is {verdict}"
    if verdict == "tie":
        is_small_gain = is_significant(lift)
        finding = f"may gain under {rule.margin:.4g}" if is_small_gain else "cannot be told from A"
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
    if trusting is not None and rule.verdict(trusting) != verdict:
        names = " and ".join(evidence.suspects)
        yield (
            f"The scores of {names} predict the test rows better than the simulator does. If they "
            f"were not trained on those rows, the lift is {_text(trusting)}: say so with "
            "--test-rows-unseen. Otherwise train again on `training_rows()`."
        )


def _filler_doubts(verdict: Verdict, evidence: Evidence) -> Iterator[str]:
    """Other items in those slots could move the metric by about their share of it."""
    lift = evidence.lift["mean"]
    larger = max(abs(evidence.base), abs(evidence.base + lift))
    for name, share in evidence.filler.items():
        if verdict in _WINNERS and abs(lift) < share * larger:
            yield (
                f"Popular items filled {share:.1%} of {name}'s slots, which could account for the "
                "lift. It must list more items, and list them for every user."
            )


def _assumption_doubts(verdict: Verdict, evidence: Evidence) -> Iterator[str]:
    lift = evidence.lift
    by_effect = sorted(
        evidence.without.items(), key=lambda pair: -abs(pair[1]["mean"] - lift["mean"])
    )
    for assumption, without in by_effect:
        hides_a_lift = verdict == "tie" and abs(without["mean"] - lift["mean"]) > evidence.noise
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


def _with_guards(verdict: Verdict, reasons: list[str], guards: Sequence[Guard]) -> Decision:
    def sentences(status: str, finding: str) -> list[str]:
        return [
            f"The guardrail on {guard.metric} {finding}: its lift is {_text(guard.lift)}, and its "
            f"limit is {guard.limit:+.4g}."
            for guard in guards
            if guard.status == status
        ]

    failed, uncertain = sentences("failed", "is broken"), sentences("uncertain", "may be broken")
    if failed:
        return "worse", [*failed, *reasons, *uncertain]
    if uncertain and verdict == "better":
        return "cannot_judge", [*uncertain, *reasons]
    return verdict, [*reasons, *uncertain]


def _text(estimate: Estimate) -> str:
    """A rare behaviour's lift needs more than four decimals."""
    width = half_width(estimate)
    decimals = max(4, 1 - math.floor(math.log10(width))) if width else 4
    return f"{estimate['mean']:+.{decimals}f} ± {width:.{decimals}f}"
