from copy import copy
from dataclasses import replace
from html import unescape

import pytest

import kuaisim
from kuaisim.reporting.fidelity.evidence import Evidence, mean_length
from kuaisim.reporting.fidelity.judgement import judge
from kuaisim.reporting.fidelity.layout import fidelity_page, fidelity_text
from kuaisim.reporting.fidelity.record import fit_record
from kuaisim.reporting.fidelity.weaknesses import weaknesses
from kuaisim.reporting.tables import Table
from kuaisim.simulator.report import FitReport, TasteReport


@pytest.fixture(scope="module")
def evidence(recurrent):
    return Evidence.of(recurrent)


def test_logged_sessions_are_counted_and_simulated_ones_are_far_longer(evidence, dataset):
    assert evidence.logged_lengths.to_dict() == dataset.visits()["rows"].value_counts().to_dict()
    simulated, logged = map(mean_length, (evidence.simulated_lengths, evidence.logged_lengths))
    assert simulated > 5 * logged
    assert f"an assumed rule, after {simulated:.1f} items" in judge(evidence).uses[-1].reason


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("auc.is_click", 0.5, "is_click is ranked worse"),
        ("log_loss.is_click", 2, "is_click has a higher log loss"),
        ("simulated_rate.is_click", 0.9, "rate of is_click is 0.9000"),
        ("calibration_error.is_click", 0.2, "is_click has the right rate but is not calibrated"),
        ("simulated_given.long_view.is_click", 0.4, "long_view comes with is_click"),
        ("drift.rates.is_click", [0.4, 0.2], "is_click drifts from 0.4000 to 0.2000"),
        ("drift.correlation", 0.3, "lose their identity"),
        ("returns.total_variation", 0.2, "0.200 in total variation"),
        ("returns.log_likelihood", -9, "no better than one hazard"),
    ],
)
def test_each_weakness_is_named_only_when_it_is_there(evidence, path, value, words):
    *above, key = path.split(".")
    report = place = evidence.report.as_dict()
    for name in above:
        place = place[name]
    place[key] = value
    assert words not in " ".join(weaknesses(evidence))
    assert words in " ".join(weaknesses(replace(evidence, report=FitReport.from_dict(report))))


def test_the_page_and_the_terminal_open_with_the_judgement(evidence):
    judgement, printed = judge(evidence), list(fidelity_text(evidence))
    uses = [f"- {use.job}: {use.answer}. {use.reason}" for use in judgement.uses]
    assert printed[:6] == ["\nWhat it can be used for:", judgement.summary, *uses]
    opening = unescape(fidelity_page(evidence)).split("</h1>")[-1].split()
    assert " ".join(opening).startswith(f"<h2>What it can be used for</h2> <p>{judgement.summary}")


def test_the_page_has_the_randomised_rows_or_says_that_there_are_none(evidence, personalised):
    checked, unchecked = fidelity_page(Evidence.of(personalised)), fidelity_page(evidence)
    assert checked.count("Co-occurrence:") == 2
    for words in ("randomised rows are of users whose", "absolute rates: yes"):
        assert (words in checked, words in unchecked) == (True, False)
    for words in ("There are no randomised rows", "rates are probably too high"):
        assert (words in checked, words in unchecked) == (False, True)


def test_users_who_do_not_change_have_a_taste_in_place_of_drift(evidence):
    taste = TasteReport(3, 0.71, {"tag": 0.42}, {"tab": 0.2}, 0.9, 0.5, trend_std=0)
    responses = replace(evidence.report.responses, epoch=None, drift=None, taste=taste)
    report = replace(evidence.report, responses=responses)
    assert FitReport.from_dict(report.as_dict()) == report
    fixed, changing = (
        fidelity_page(own).split("</h1>")[-1]
        for own in (replace(evidence, report=report), evidence)
    )
    for words in ("Drift over", "kappa", "κ"):
        assert (words in fixed, words in changing) == (False, True)
    for words in ("tag</td><td>0.42", "3 latent factor(s)</td><td>0.71", "knows the whole log"):
        assert (words in fixed, words in changing) == (True, False)
    assert "over time" not in fixed
    simulator = copy(evidence.simulator)
    simulator.report = report
    metrics = fit_record(simulator, {}).curve[0]["values"]
    assert "drift/correlation" not in metrics
    assert metrics["ranking/item_rates"] == report.ranking.ordinary["item_rates"].score


def test_the_randomised_rows_get_the_same_checks(personalised):
    evidence = Evidence.of(personalised)
    report = evidence.report.as_dict()
    report["unbiased"]["auc"]["is_click"], report["unbiased"]["log_loss"]["is_click"] = 0.5, 2
    report["unbiased"]["user_auc"]["is_click"] = 0.5
    found = " ".join(weaknesses(replace(evidence, report=FitReport.from_dict(report))))
    for words in (
        "unbiased rows, is_click is ranked worse",
        "the correction raises the log loss",
        "little personal taste",
    ):
        assert (words in found, words in " ".join(weaknesses(evidence))) == (True, False)


def test_the_sessions_and_returns_of_a_partial_log_are_said_to_be(evidence):
    partial = replace(evidence, report=replace(evidence.report, partial=True))
    assert "are of a partial log" in fidelity_page(partial)
    assert [judge(own).uses[-1].answer for own in (partial, evidence)] == ["no", "with care"]
    assert "partial log" not in fidelity_page(evidence)


def test_a_simulator_that_was_not_fitted_has_no_page(truth):
    with pytest.raises(kuaisim.InputError, match="was not fitted"):
        Evidence.of(truth)


def test_the_page_has_all_that_the_terminal_shows_and_the_terminal_ends_with_the_weaknesses(
    evidence,
):
    page = unescape(fidelity_page(evidence)).replace("</b>", "")
    printed = list(fidelity_text(evidence))
    for part in printed:
        if isinstance(part, Table):
            assert all("</td><td>".join(row) in page for row in part.rows)
        else:
            assert part.removeprefix("- ").strip("\n:") in page
    last = printed[printed.index("\nWhere it is poor:") + 1 :]
    assert last == [f"- {weakness}" for weakness in weaknesses(evidence)]
