"""The ordinary models, and the simulator's comparison with them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import kuaisim
from kuaisim.data.attributes import Attributes
from kuaisim.data.dataset import Split, split_rows
from kuaisim.data.history import Histories
from kuaisim.data.load import LoadSettings
from kuaisim.simulator.fidelity import ordinary, ranking
from kuaisim.simulator.fidelity.metrics import precisions
from tests.simulator.shop import purchases

USERS, ITEMS = 600, 120


def world(taste, rows=40_000, seed=0):
    """Return a data set, its split and the test rows' true logits."""
    rng = np.random.default_rng(seed)
    kinds, favourites = rng.integers(6, size=ITEMS), rng.integers(6, size=USERS)
    tastes = {
        "none": 0,
        "latent": 0.7 * rng.normal(size=(USERS, 2)) @ rng.normal(size=(2, ITEMS)),
        "kind": 2.0 * (favourites[:, None] == kinds),
    }
    logits = rng.normal(-1, 0.5, ITEMS) + rng.normal(0, 0.5, (USERS, 1)) + tastes[taste]
    users, items = rng.integers(USERS, size=rows), rng.integers(ITEMS, size=rows)
    log = pd.DataFrame({"user_id": users, "item_id": items})
    log["timestamp"] = 1.7e9 + rng.integers(14 * 86_400, size=rows)
    log["click"] = rng.random(rows) < expit(logits[users, items])
    keys = {
        "behaviours": ["click"],
        "item_features": pd.DataFrame({"item_id": range(ITEMS), "kind": kinds}),
        "user_features": pd.DataFrame({"user_id": range(USERS), "segment": favourites}),
    }
    dataset = LoadSettings(min_interactions=1, split="last_share").dataset(log, keys)
    split = split_rows(dataset)
    tested = dataset.rows.select(split.test)
    users, items = dataset.user_ids[tested.users.numpy()], dataset.item_ids[tested.items.numpy()]
    return dataset, split, torch.tensor(logits[users.astype(int), items.astype(int)])


@pytest.fixture(scope="module")
def shop():
    return world("kind")


def everyone(dataset):
    return torch.ones(dataset.rows.n_users, dtype=torch.bool)


@pytest.mark.parametrize(
    ("taste", "name", "share"), [("latent", "factorisation", 0.6), ("kind", "feature_crosses", 0.9)]
)
def test_an_ordinary_model_finds_most_of_the_taste_that_suits_it(taste, name, share):
    report = ranking.of_responses(*world(taste))
    rates = report.ordinary["item_rates"]
    assert rates.lead_low > 0.05
    assert report.ordinary[name].score - rates.score > share * (report.score - rates.score)


def test_without_taste_personalising_neither_gains_nor_loses():
    report = ranking.of_responses(*world("none"))
    scores = [model.score for model in report.ordinary.values()]
    assert scores == pytest.approx([report.score] * 3, abs=0.015)


def test_the_ordinary_models_never_see_a_test_response(shop):
    dataset, split, _ = shop
    flipped = replace(dataset.rows, feedback=dataset.rows.feedback ^ split.test[:, None])
    first, second = (
        ordinary.response_scores(own, split, everyone(dataset))
        for own in (dataset, replace(dataset, rows=flipped))
    )
    assert all(first[name].equal(second[name]) for name in first)


def test_the_interval_is_paired(shop):
    dataset, split, _ = shop
    same = ordinary.response_scores(dataset, split, everyone(dataset))["factorisation"]
    report = ranking.of_responses(dataset, split, same)
    model = report.ordinary["factorisation"]
    assert (model.score, model.lead_low, model.lead_high) == (report.score, 0, 0)
    assert report.margin > 0.005


def test_a_large_log_is_sampled_by_user(shop, monkeypatch):
    whole = ranking.of_responses(*shop)
    monkeypatch.setattr(ranking, "_MAX_ROWS", 20_000)
    monkeypatch.setattr(ordinary, "_MAX_ITEMS", 50)
    sampled = ranking.of_responses(*shop)
    assert (whole.sampled_users, sampled.sampled_users) == (None, pytest.approx(300, abs=20))
    crosses = [report.ordinary["feature_crosses"].score for report in (whole, sampled)]
    assert crosses[1] == pytest.approx(crosses[0], abs=0.03)


def test_too_few_test_rows_get_no_scores():
    report = ranking.of_responses(*world("none", rows=2000))
    assert (report.users < 30, report.score, report.ordinary) == (True, None, {})


def test_without_validation_rows_the_models_are_item_rates(shop):
    dataset, split, truth = shop
    unvalidated = Split(~split.test, torch.zeros_like(split.valid), split.test)
    models = list(ranking.of_responses(dataset, unvalidated, truth).ordinary.values())
    assert models == [models[0]] * 3


@given(
    items=st.sampled_from([1, 2, 40]),
    users=st.sampled_from([1, 3, 50]),
    rate=st.sampled_from([0, 0.5, 1]),
    sampled=st.sampled_from([0.1, 1]),
    seed=st.integers(0, 99),
)
def test_any_small_log_gets_finite_scores_and_whole_lists(shop, items, users, rate, sampled, seed):
    rng = torch.Generator().manual_seed(seed)

    def draw(high, *shape):
        return torch.randint(high, shape or (60,), generator=rng)

    feedback = torch.rand(60, 1, generator=rng) < rate
    rows = Histories(users, draw(users).sort().values, draw(items), feedback, draw(3, 60, 1))
    features = Attributes(draw(3, items, 2), ("kind=a", "kind=b"))
    dataset = replace(
        shop[0], rows=rows, days=draw(9), item_ids=pd.RangeIndex(items), item_attributes=features
    )
    parts = (rows.positions + 2 * (rows.ages == 0) * (rows.users > 0)).clamp_max(2)
    parts[0] = 0
    split = Split(parts == 0, parts == 1, parts == 2)
    sample = torch.rand(users, generator=rng) < sampled
    sample[rows.users[split.test][0]] = True
    for scores in ordinary.response_scores(dataset, split, sample).values():
        assert scores.isfinite().sum() == (split.test & sample[rows.users]).sum()
    listed, top = sample.nonzero()[:, 0], min(items, 30)
    for lists in ordinary.choice_lists(dataset, split, sample, listed, top).values():
        assert lists.shape == (len(listed), top)
        assert not precisions(lists, listed, rows.select(~split.test)).any()


def test_a_fit_reports_the_per_user_auc_of_its_other_checks(simulator):
    click = simulator.report.responses.test["is_click"]
    assert simulator.report.ranking.score == pytest.approx(click.simulator.user_auc)


def test_choices_are_compared_on_new_items():
    report = kuaisim.fit(purchases(), rows="positives").report
    popularity, factorisation = report.ranking.ordinary.values()
    assert report.ranking.score == pytest.approx(report.choices.precision)
    assert popularity.lead_low > 0
    assert factorisation.score > 2 * popularity.score


def test_the_lists_of_choices_skip_a_users_items_and_ignore_the_test_rows():
    dataset = LoadSettings().dataset(purchases(), {"rows": "positives"})
    split, users = split_rows(dataset), torch.arange(dataset.rows.n_users)
    others = replace(dataset.rows, items=dataset.rows.items.masked_fill(split.test, 0))
    first, second = (
        ordinary.choice_lists(own, split, everyone(dataset), users, 30)
        for own in (dataset, replace(dataset, rows=others))
    )
    for name, lists in first.items():
        assert lists.equal(second[name])
        assert not precisions(lists, users, dataset.rows.select(~split.test)).any()


def test_random_choices_are_ranked_as_well_as_chance_would():
    random, rows = np.random.default_rng(0), 12_000
    log = pd.DataFrame(
        {
            "user_id": random.integers(400, size=rows),
            "item_id": random.integers(100, size=rows),
            "timestamp": pd.to_datetime(1.7e9 + random.integers(14 * 86400, size=rows), unit="s"),
        }
    )
    report = kuaisim.fit(log, rows="positives").report.ranking
    assert report.chance == pytest.approx(report.score, abs=2 * report.margin)
    assert report.chance > 5 * report.margin
