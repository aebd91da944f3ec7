"""Turns a fit's checks into a judgement: which jobs the simulator can be used for, and why."""

from dataclasses import dataclass
from math import hypot, sqrt
from typing import Literal

from kuaisim.envs.retention import RetentionSettings
from kuaisim.reporting.fidelity.evidence import Evidence, mean_length
from kuaisim.reporting.fidelity.weaknesses import MIN_POSITIVES, RATE_ERROR
from kuaisim.reporting.tables import in_words
from kuaisim.simulator.report import FitReport, RankingReport

Answer = Literal["yes", "with care", "no", "unknown"]
Outcome = Literal["better", "as well", "worse", "unclear"]

MODEL_NAMES = {
    "item_rates": "item rates",
    "popularity": "recent popularity",
    "factorisation": "a factorisation",
    "feature_crosses": "feature crosses",
}
_OUTCOME_WORDS: dict[Outcome, str] = {
    "better": "better than",
    "as well": "as well as",
    "worse": "worse than",
    "unclear": "too uncertainly to compare with",
}
_AUC_GAPS, _PRECISION_GAPS = (0.005, 0.02), (0.05, 0.2)
"""A gap under the first is too small to matter. To rank as well as a model, the simulator must
surely be within the second. For precision, they are shares of that model's score."""
_SMALL_TASTE = 0.2
"""A standard deviation of tastes under this, in logits, moves the odds by less than a quarter."""
_STALE = "Items go stale fast, so limit the candidates to recent ones."


@dataclass(frozen=True)
class Use:
    job: str
    answer: Answer
    reason: str


@dataclass(frozen=True)
class Judgement:
    summary: str
    uses: list[Use]
    """It is empty if the summary rules out every use."""


def judge(evidence: Evidence) -> Judgement:
    report = evidence.report
    if report.preset == "paper":
        return Judgement(
            "Use it only to relate figures to published ones. The paper preset restores the "
            "original KuaiSim's defects on purpose, so it does not describe real users.",
            [],
        )
    if report.leak_notes():
        return Judgement(
            "Do not use it yet. It predicts the test rows better than real responses allow, so the "
            "log probably leaks its labels. The list of where it is poor says what to check.",
            [],
        )
    uses = [
        Use("Comparing rankers that are the same for everyone", *_common_rankers(report)),
        Use("Comparing or training personalised rankers", *_personalised_rankers(report)),
        Use("Forecasting absolute rates", *_absolute_rates(report, evidence.primary)),
        Use("Studying session length and return visits", *_sessions_and_returns(evidence)),
    ]
    return Judgement(_summary(report), uses)


def outcomes(report: FitReport) -> dict[str, Outcome]:
    """Say how the simulator ranks beside each ordinary model, if they were compared."""
    ranking = report.ranking
    if ranking is None or ranking.score is None:
        return {}
    found: dict[str, Outcome] = {}
    for name, model in ranking.ordinary.items():
        small, large = _gaps(report, model.score)
        lead = ranking.score - model.score
        if model.lead_low > 0 and lead > small:
            found[name] = "better"
        elif model.lead_high < 0 and lead < -small:
            found[name] = "worse"
        else:
            found[name] = "as well" if model.lead_low > -large else "unclear"
    return found


def _gaps(report: FitReport, score: float) -> tuple[float, float]:
    """Return the small and the large gap from a model that has this score."""
    if report.choices is None:
        return _AUC_GAPS
    small, large = _PRECISION_GAPS
    return small * score, large * score


def _summary(report: FitReport) -> str:
    ranking = report.ranking
    if ranking is None:
        return (
            "An earlier release fitted this simulator, and did not compare it with ordinary "
            "models. Fit it again to learn whether it ranks held-out rows as well as they do."
        )
    if ranking.score is None:
        have = "test rows" if report.choices else "test rows both with and without a response"
        return (
            "The test rows are too few to say whether it ranks them as well as ordinary models "
            f"do. The number of users who have {have} is {ranking.users}."
        )
    found = outcomes(report)
    clauses = []
    for outcome, words in _OUTCOME_WORDS.items():
        names = [MODEL_NAMES[name] for name in found if found[name] == outcome]
        if names:
            clauses.append(f"{words} {in_words(names)}")
    return f"It ranks a user's held-out items {', and '.join(clauses)}."


def _common_rankers(report: FitReport) -> tuple[Answer, str]:
    found = outcomes(report)
    if not found:
        return "unknown", "Its ranking has not been compared with that of an ordinary model."
    name, outcome = next(iter(found.items()))
    if outcome == "worse":
        return "no", f"You would judge them better by {MODEL_NAMES[name]} alone."
    if outcome == "unclear":
        return "unknown", "The test rows are too few to show that it knows which items do well."
    if not _beats_chance(report):
        return "unknown", "It does not rank the test rows clearly better than chance."
    if report.stale_item_notes():
        return "with care", _STALE
    if report.responses is None:
        return "with care", "It knows what users choose, but not what recommending an item changes."
    return "yes", "It knows which items do well, among those that the logging policy showed."


def _beats_chance(report: FitReport) -> bool:
    ranking = report.ranking
    if ranking is None or ranking.score is None or ranking.margin is None:
        return False
    return ranking.score - ranking.margin > ranking.chance


def _personalised_rankers(report: FitReport) -> tuple[Answer, str]:
    found = outcomes(report)
    taste = report.responses.taste if report.responses else None
    has_none = taste is not None and not taste.is_personal
    is_clear = bool(found) and "unclear" not in found.values()
    gains_nothing = is_clear and next(iter(found.values())) == "as well"
    shows_none = has_none or (taste is None and gains_nothing)
    assumption = _assumed_taste(report, is_learned_too=not shows_none)

    if "worse" in found.values():
        assert report.ranking is not None
        answer, reason = _missed_taste(report.ranking)
        if has_none:
            answer, reason = "no", f"To its model, the responses show no personal taste. {reason}"
    elif shows_none:
        answer = "with care" if assumption else "no"
        reason = f"This log's responses show {'no' if has_none else 'little or no'} personal taste."
        if not assumption:
            reason += " Real users may still differ, but it cannot credit a ranker for knowing how."
    elif not is_clear:
        answer, reason = "unknown", "No check shows whether it has learned who likes what."
    elif gains_nothing:
        answer = "with care"
        reason = "It finds some personal taste, but too little for the test rows to confirm."
    elif not _has_taste(report):
        answer = "with care"
        reason = (
            f"It beats {MODEL_NAMES[next(iter(found))]}, but knowing the items better can do that. "
            "No check shows that it has learned enough personal taste to matter."
        )
    elif report.choices is not None:
        answer = "with care"
        reason = (
            "It knows who chooses what, but credits a ranker with what they would choose anyway."
        )
    else:
        is_assumed = assumption and report.correction and not report.correction.rows
        answer = "with care" if is_assumed or report.stale_item_notes() else "yes"
        reason = "It has learned as much of who likes what as the ordinary models have."
        if report.stale_item_notes():
            reason += f" {_STALE}"
    return answer, f"{reason} {assumption}".strip()


def _has_taste(report: FitReport) -> bool:
    """Say whether a simulator that no ordinary model beats has personal taste that matters.

    If its model does not measure tastes, the sign is that personalising helps an ordinary model.
    """
    taste = report.responses.taste if report.responses else None
    if taste is not None:
        return hypot(taste.factor_std, *taste.features.values()) >= _SMALL_TASTE
    assert report.ranking is not None
    common, *personalised = (model.score for model in report.ranking.ordinary.values())
    return any(score - common > _gaps(report, common)[0] for score in personalised)


def _missed_taste(ranking: RankingReport) -> tuple[Answer, str]:
    """Judge a simulator that some ordinary model beats, by how much of that model's gain it has."""
    assert ranking.score is not None
    scores = {name: model.score for name, model in ranking.ordinary.items()}
    common, best = next(iter(scores)), max(scores, key=scores.__getitem__)
    if ranking.score <= scores[common]:
        return "no", f"It ranks a user's items no better than {MODEL_NAMES[common]}."
    share = (ranking.score - scores[common]) / (scores[best] - scores[common])
    return "with care" if share >= 0.5 else "no", (
        f"It has only {share:.0%} of the gain of {MODEL_NAMES[best]} over {MODEL_NAMES[common]}, "
        "so it will undervalue a good personalised ranker."
    )


def _assumed_taste(report: FitReport, is_learned_too: bool) -> str:
    correction = report.correction
    if correction is None or not any(terms["match"] for terms in correction.terms.values()):
        return ""
    text = (
        f"Personal taste here is {'partly ' if is_learned_too else ''}the correction's assumption "
        "that users like what the logging policy shows them"
    )
    if correction.source == "randomised_rows":
        return f"{text}, with a weight that was fitted on randomised rows."
    return f"{text}. Set env.selection_correction=0 to see what rests on it."


def _absolute_rates(report: FitReport, primary: str) -> tuple[Answer, str]:
    responses, correction = report.responses, report.correction
    if responses is None:
        return "no", (
            "A log of positives cannot show what users saw and passed over, so the level of the "
            "rates is set by `random_rates` or assumed, and nothing checks it."
        )
    if responses.unbiased is not None:
        behaviour = responses.unbiased.behaviours[primary]
        simulated, real = behaviour.simulated_rate, behaviour.logged_rate
        figures = (
            f"On items that no recommender chose, its rate of {primary} is {simulated:.3g}, and "
            f"the real one {real:.3g}."
        )
        if abs(simulated - real) > real * max(RATE_ERROR, 2 / sqrt(behaviour.positives or 1)):
            return "no" if behaviour.positives else "unknown", figures
        if behaviour.positives < MIN_POSITIVES:
            return "unknown", f"{figures} That rests on only {behaviour.positives} positives."
        return "yes" if responses.unbiased.randomised else "with care", figures
    unchecked = "There are no randomised rows to check the items that a new policy would show"
    if correction is not None and primary in correction.stated_rates:
        return "with care", (
            f"{unchecked}. Random items get the rate of {primary} that was stated, "
            f"{correction.stated_rates[primary]:g}, because the simulator was set to it."
        )
    return "no", (
        f"{unchecked}, and their rates are probably too high. Give a `random_log` or "
        "`random_rates`."
    )


def _sessions_and_returns(evidence: Evidence) -> tuple[Answer, str]:
    report, logged = evidence.report, evidence.logged_lengths
    if report.partial:
        return "no", (
            "Those tasks can still test methods. But the log has only some of the items that its "
            "users saw, so session lengths are unchecked, and returns are too slow."
        )
    if report.returns is None:
        return "no", "The log has no timestamps or no users, so neither can be checked."
    leaving = "Users leave by an assumed rule"
    if evidence.simulator.leave_model is not None:
        leaving += ", unless you set env.leave=fitted"
    elif logged is not None:
        leaving += (
            f", after {mean_length(evidence.simulated_lengths):.1f} items on average, where a "
            f"logged session has {mean_length(logged):.1f}"
        )
    returning = "A good session is assumed to bring a user back"
    if report.responses is not None:  # In a log of positives, all sessions are equally good.
        returning += (
            f", with an effect of λ = {RetentionSettings().lambda_:g}, where the log shows "
            f"{report.returns.fitted_lambda:.2f}"
        )
    return "with care", f"Use it to test methods, and not to forecast. {leaving}. {returning}."
