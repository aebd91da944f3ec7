from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

from kuaisim.data.load import LoadSettings
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.returns import Sessions, draw_day, fit_returns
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


def test_gaps_are_censored_by_empty_days(dataset):
    rows = dataset.select((dataset.rows.users == 0) & (dataset.rows.positions < 4))
    days = torch.tensor([100, 102, 108, 111])
    sessions = Sessions.of(replace(rows, days=days, empty_days=((104, 106),)))
    assert sessions.at_risk.sum(1).tolist() == [2, 1, 3, 0]
    assert sessions.returned.nonzero().tolist() == [[0, 1], [2, 2]]
    assert sessions.activity.tolist() == [[0, 0, 0], [1, 2, 2], [1, 2, 2], [2, 5, 3]]
    assert sessions.starts.tolist() == [True, False, True, False]


def _near_daily_users(days):
    rng = np.random.default_rng(0)
    users, visits = (rng.random((400, len(days))) < 0.9).nonzero()
    log = pd.DataFrame({"user_id": users, "timestamp": days[visits]})
    items, clicks = rng.integers(20, size=len(log)), rng.integers(2, size=len(log))
    return LoadSettings().dataset(log.assign(item_id=items, click=clicks))


def _churn(dataset):
    model, report = fit_returns(dataset, Catalogue.from_training(dataset), seed=0)
    sessions = Sessions.of(dataset)
    return (1 - model(sessions.users, sessions.activity).sigmoid()).prod(1).mean(), report


def test_near_daily_users_on_kuairecs_calendar_do_not_churn():
    runs = {"2020-07-05": 8, "2020-08-01": 10, "2020-08-27": 10}
    days = np.concatenate([pd.date_range(first, periods=count) for first, count in runs.items()])
    dataset = _near_daily_users(days)
    churn, report = _churn(dataset)
    assert churn < 0.001
    assert report.logged_days[0] == pytest.approx(0.91, abs=0.02)
    assert report.total_variation < 0.02
    assert _churn(replace(dataset, empty_days=()))[0] > 0.05


def test_a_weekly_log_shows_no_return_and_still_fits():
    churn, report = _churn(_near_daily_users(pd.date_range("2020-07-05", periods=8, freq="7D")))
    assert churn.isfinite()
    assert report.total_variation is None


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
    assert report.total_variation is None
    assert report.fitted_lambda == pytest.approx(0, abs=0.5)
