from dataclasses import replace

import pytest
import scipy.stats
import torch

from kuaisim.simulator.return_fitting import Sessions, fit_returns
from kuaisim.simulator.return_model import draw_day
from tests.helpers import generator


def test_drawn_days_follow_the_hazards():
    hazards = torch.linspace(0.3, 0.1, 10, dtype=torch.float64)
    reached = torch.cat([torch.ones(1), (1 - hazards).cumprod(0)])
    probabilities = reached * torch.cat([hazards, torch.ones(1)])
    days = draw_day(hazards.expand(20_000, -1), torch.rand(20_000, generator=generator()))
    assert scipy.stats.chisquare(days.bincount()[1:], 20_000 * probabilities).pvalue > 0.001


def test_gaps_are_censored_by_the_logs_end_and_by_the_horizon(dataset):
    rows = dataset.select((dataset.rows.users == 0) & (dataset.rows.positions < 4))
    sessions = Sessions.of(replace(rows, days=torch.tensor([100, 102, 114, 117])))
    assert sessions.at_risk.sum(1).tolist() == [2, 10, 3, 0]
    assert sessions.returned.nonzero().tolist() == [[0, 1], [2, 2]]
    assert sessions.activity.tolist() == [[0, 0, 0], [1, 2, 2], [2, 13, 11], [3, 16, 3]]


def test_it_beats_a_constant_hazard_on_users_that_it_never_saw(simulator):
    report = simulator.fit_report["returns"]
    assert report["log_likelihood"] > report["constant_log_likelihood"] + 0.02
    assert report["total_variation"] < 0.03


def test_it_finds_the_planted_loyalty_and_satisfaction(simulator, synthetic):
    users, model = torch.arange(len(simulator.user_ids)), simulator.returns
    loyalty = synthetic.world().loyalty[simulator.user_ids]
    assert scipy.stats.spearmanr(model(users, model.logged_activity)[:, 0], loyalty)[0] > 0.7
    assert simulator.fit_report["returns"]["fitted_lambda"] > 0.2


def test_a_log_in_which_nobody_returns_has_no_figures(dataset, simulator):
    first = dataset.select(dataset.rows.positions == 0)
    _, report = fit_returns(first, simulator.catalogue, seed=0)
    assert report["total_variation"] is None
    assert report["fitted_lambda"] == pytest.approx(0, abs=0.5)
