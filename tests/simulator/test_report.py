"""The typed report of a fit, and the dict that users see."""

import json
from dataclasses import replace

import pytest

from kuaisim.reporting.fidelity.evidence import Evidence
from kuaisim.reporting.fidelity.layout import fidelity_page
from kuaisim.simulator.report import FitReport

SMALL_MODELS = {"leaving", "positions", "repeats"}


@pytest.mark.parametrize("name", ["simulator", "personalised"])
def test_the_typed_report_holds_all_of_the_dict(request, name):
    simulator = request.getfixturevalue(name)
    measured = {key: part for key, part in simulator.fit_report.items() if key not in SMALL_MODELS}
    assert json.loads(json.dumps(simulator.report.as_dict())) == measured
    assert simulator.fit_report.keys() >= SMALL_MODELS
    click = simulator.report.responses.test["is_click"]
    assert click.two_means.auc == simulator.fit_report["two_means_auc"]["is_click"]


def test_a_report_from_the_first_release_is_read_and_laid_out(personalised):
    stored = personalised.report.as_dict()
    for key in ("correction", "exposure", "context", "partial", "known_item_share", "ranking"):
        del stored[key]
    del stored["taste"]
    del stored["returns"]["observed_days"]
    stored["unbiased"] = {
        key: part
        for key, part in stored["unbiased"].items()
        if not key.startswith(("uncorrected_", "randomised"))
    }
    report = FitReport.from_dict(stored)
    assert report.responses.test == personalised.report.responses.test
    page = fidelity_page(replace(Evidence.of(personalised), report=report))
    assert "An earlier release fitted this simulator" in page
    assert "No recommender chose the items" in page
    assert "has no selection correction" in page
    assert "leave=fitted" not in page


def test_a_known_truth_has_no_report(truth):
    assert (truth.report, truth.fit_report) == (None, {})
