"""The judgement that opens the fidelity report."""

from dataclasses import replace

import pytest

from kuaisim.reporting.fidelity.evidence import Evidence
from kuaisim.reporting.fidelity.judgement import judge, outcomes
from kuaisim.simulator.report import ChoiceReport, OrdinaryReport, RankingReport, TasteReport

NO_TASTE = TasteReport(0, 0, {}, {"tab": 0.3}, user_std=1, item_std=1, trend_std=0)
TASTE = replace(NO_TASTE, features={"tag": 0.5})
FAINT = replace(NO_TASTE, factors=1, factor_std=0.05)


@pytest.fixture(scope="module")
def evidence(personalised):
    return Evidence.of(personalised)


def ranked(score, margin=0.005, **others):
    models = {
        name: OrdinaryReport(other, score - other - margin, score - other + margin)
        for name, other in others.items()
    }
    return RankingReport(1000, score, margin, models)


def judged(evidence, ranking, taste=None, match=0.0, **correction):
    responses = evidence.report.responses
    terms = {name: own | {"match": match} for name, own in responses.correction.terms.items()}
    correction = replace(responses.correction, terms=terms, **correction)
    responses = replace(responses, taste=taste, correction=correction)
    report = replace(evidence.report, ranking=ranking, responses=responses)
    return judge(replace(evidence, report=report))


@pytest.mark.parametrize(
    ("score", "margin", "outcome"),
    [
        (0.62, 0.01, "better"),
        (0.58, 0.01, "worse"),
        (0.595, 0.01, "as well"),
        (0.597, 0.001, "as well"),  # Significant, and too small to matter.
        (0.6, 0.0, "as well"),
        (0.61, 0.05, "unclear"),
    ],
)
def test_as_well_as_needs_a_narrow_interval(evidence, score, margin, outcome):
    report = replace(evidence.report, ranking=ranked(score, margin, item_rates=0.6))
    assert outcomes(report) == {"item_rates": outcome}


@pytest.mark.parametrize(
    ("ranking", "taste", "answers", "words"),
    [
        (ranked(0.7, item_rates=0.6, factorisation=0.7), None, ["yes", "yes"], "who likes what"),
        (ranked(0.7, item_rates=0.6, factorisation=0.7), TASTE, ["yes", "yes"], "who likes what"),
        (ranked(0.62, item_rates=0.6, factorisation=0.6), TASTE, ["yes", "yes"], "who likes what"),
        (ranked(0.62, item_rates=0.6, factorisation=0.6), None, ["yes", "with care"], "to matter"),
        (ranked(0.62, item_rates=0.6, factorisation=0.6), FAINT, ["yes", "with care"], "to matter"),
        (ranked(0.6, item_rates=0.6, factorisation=0.6), NO_TASTE, ["yes", "no"], "cannot credit"),
        (ranked(0.61, item_rates=0.6, factorisation=0.7), TASTE, ["yes", "no"], "only 10%"),
        (ranked(0.68, item_rates=0.6, factorisation=0.7), None, ["yes", "with care"], "only 80%"),
        (ranked(0.55, item_rates=0.6, factorisation=0.6), None, ["no", "no"], "no better than"),
        (ranked(0.6, item_rates=0.6, factorisation=0.6), None, ["yes", "no"], "little or no"),
        (ranked(0.6, item_rates=0.6, factorisation=0.6), TASTE, ["yes", "with care"], "confirm"),
        (ranked(0.5, item_rates=0.5, factorisation=0.5), None, ["unknown", "no"], "little or no"),
        (ranked(0.6, 0.1, item_rates=0.6, factorisation=0.6), None, ["unknown"] * 2, "No check"),
        (RankingReport(users=3), None, ["unknown"] * 2, "No check"),
        (None, None, ["unknown"] * 2, "No check"),
    ],
)
def test_rankers_are_judged_by_the_ordinary_models(evidence, ranking, taste, answers, words):
    uses = judged(evidence, ranking, taste).uses
    assert [use.answer for use in uses[:2]] == answers
    assert words in uses[1].reason


def test_the_summary_names_every_model(evidence):
    ranking = ranked(0.65, item_rates=0.6, factorisation=0.6, feature_crosses=0.7)
    assert judged(evidence, ranking).summary.endswith(
        "better than item rates and a factorisation, and worse than feature crosses."
    )


@pytest.mark.parametrize(
    "ranking",
    [
        ranked(0.62, item_rates=0.6, factorisation=0.6),
        ranked(0.62, item_rates=0.6, factorisation=0.7),
        RankingReport(users=0),
    ],
)
@pytest.mark.parametrize("match", [0, 0.25])
def test_a_model_without_taste_says_so_and_names_the_assumption(evidence, ranking, match):
    use = judged(evidence, ranking, NO_TASTE, match, source="default", rows=0).uses[1]
    assert use.answer in ("no", "with care")
    assert "responses show no personal taste" in use.reason
    assert ("taste here is the correction's assumption" in use.reason) == bool(match)


def test_an_assumed_match_needs_care_and_a_fitted_one_does_not(evidence):
    ranking = ranked(0.7, item_rates=0.6, factorisation=0.7)
    fitted = judged(evidence, ranking, TASTE, 0.25)
    assumed = judged(evidence, ranking, TASTE, 0.25, source="default", rows=0)
    assert (fitted.uses[1].answer, assumed.uses[1].answer) == ("yes", "with care")


@pytest.mark.parametrize(
    ("changes", "answer"),
    [({}, "yes"), ({"simulated_rate": 0.9}, "no"), ({"positives": 20}, "unknown")],
)
def test_absolute_rates_are_judged_on_the_randomised_rows(evidence, changes, answer):
    responses = evidence.report.responses
    click = replace(responses.unbiased.behaviours["is_click"], **changes)
    unbiased = replace(responses.unbiased, behaviours={"is_click": click})
    report = replace(evidence.report, responses=replace(responses, unbiased=unbiased))
    assert judge(replace(evidence, report=report)).uses[2].answer == answer


@pytest.mark.parametrize(("stated", "answer"), [({}, "no"), ({"is_click": 0.1}, "with care")])
def test_a_stated_rate_is_no_check(evidence, stated, answer):
    responses = replace(evidence.report.responses, unbiased=None)
    unchecked = replace(evidence, report=replace(evidence.report, responses=responses))
    assert judged(unchecked, None, stated_rates=stated).uses[2].answer == answer


def test_a_log_of_positives_is_never_enough_and_its_gaps_are_relative(evidence):
    choices = ChoiceReport(0.01, False, 1000, 30, 0.012, 0.01, 0)
    ranking = replace(ranked(0.012, 0.001, popularity=0.01, factorisation=0.012), chance=0.005)
    report = replace(evidence.report, responses=None, choices=choices, ranking=ranking)
    assert outcomes(report) == {"popularity": "better", "factorisation": "as well"}
    answers = [use.answer for use in judge(replace(evidence, report=report)).uses]
    assert answers == ["with care", "with care", "no", "with care"]
    report = replace(report, ranking=replace(ranking, chance=0.0115))
    assert judge(replace(evidence, report=report)).uses[0].answer == "unknown"


def test_stale_items_are_named_where_they_call_for_care(evidence):
    stale = replace(evidence, report=replace(evidence.report, known_item_share=0.1))
    for use in judged(stale, ranked(0.7, item_rates=0.6, factorisation=0.7), TASTE).uses[:2]:
        assert (use.answer, "stale" in use.reason) == ("with care", True)


def test_a_leak_or_the_paper_preset_rules_out_every_use(evidence):
    stored = evidence.report.as_dict()
    stored["auc"]["is_click"] = 0.999
    reports = {
        "leaks": evidence.report.from_dict(stored),
        "paper preset": replace(evidence.report, preset="paper"),
    }
    for words, report in reports.items():
        judgement = judge(replace(evidence, report=report))
        assert (words in judgement.summary, judgement.uses) == (True, [])
