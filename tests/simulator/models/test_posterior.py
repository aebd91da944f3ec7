"""The default model finds the taste that a log has, and none that it lacks."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import kuaisim
from kuaisim.core.errors import InputError
from kuaisim.data.dataset import split_rows
from kuaisim.simulator.fit import FitConfig, FitSettings, catalogue_of, fit_responses

USERS, ITEMS, ROWS, DAYS = 600, 120, 40_000, 14
CATEGORIES = np.arange(ITEMS) % 6
FEATURES = pd.DataFrame({"item_id": range(ITEMS), "category": CATEGORIES})


def logged(logits, rng, rows=ROWS):
    """`logits` are (users, items), or a function of the rows' users, items and days."""
    users = rng.integers(USERS if callable(logits) else len(logits), size=rows)
    items, days = rng.integers(ITEMS, size=rows), rng.uniform(0, DAYS, rows)
    of_rows = logits(users, items, days) if callable(logits) else logits[users, items]
    columns = {"user_id": users, "item_id": items, "timestamp": 1_700_006_400 + 86_400 * days}
    return pd.DataFrame(columns | {"click": rng.random(rows) < expit(of_rows)})


def without_taste(rng, users=USERS):
    return rng.normal(-1, 0.5, ITEMS) + rng.normal(0, 0.5, (users, 1))


def dataset_of(log, **description):
    description = {"behaviours": ["click"], "item_features": FEATURES} | description
    return FitSettings(min_interactions=1).dataset(log, description)


def fitted(dataset, **settings):
    """Fit the responses alone, which is far quicker than a whole simulator."""
    split = split_rows(dataset)
    catalogue = catalogue_of(dataset, split, "paper")
    return fit_responses(dataset, split, catalogue, None, FitConfig(settings=settings))


def rates_of(model):
    return model.probabilities(model.start(None), None, 1)[..., 0].numpy()


def value(rates, scores):
    best = np.argsort(-np.broadcast_to(scores, rates.shape), 1)[:, :6]
    return np.take_along_axis(rates, best, 1).mean()


def check_lift_of_own_best(fit, logits):
    """A winner's curse, or too much shrinkage, would show most in the model's own best items."""
    simulated, true = rates_of(fit.model), expit(logits)
    lifts = [value(own, simulated) - value(own, simulated.mean(0)) for own in (simulated, true)]
    assert lifts[1] > 0.04
    assert lifts[0] == pytest.approx(lifts[1], abs=0.02)


def test_favourite_categories_are_found_and_valued():
    rng = np.random.default_rng(0)
    logits = rng.normal(-2, 0.5, ITEMS) + 1.5 * (rng.random((USERS, 6)) < 1 / 6)[:, CATEGORIES]
    fit = fitted(dataset_of(logged(logits, rng)))
    assert fit.taste.features == {"category": pytest.approx(0.6, abs=0.1)}
    check_lift_of_own_best(fit, logits)


def test_a_taste_is_found_from_two_rows_of_each_user_and_category():
    rng = np.random.default_rng(0)
    logits = without_taste(rng, 3500) + rng.normal(0, 0.8, (3500, 6))[:, CATEGORIES]
    fit = fitted(dataset_of(logged(logits, rng)))
    assert fit.taste.features == {"category": pytest.approx(0.8, abs=0.2)}


@pytest.mark.parametrize("seed", range(2))
def test_a_strong_taste_in_a_rare_primary_behaviour_is_found_and_keeps_its_rate(seed):
    rng = np.random.default_rng(seed)
    is_favourite = (rng.random((300, 20)) < 1 / 6)[:, np.arange(ITEMS) % 20]
    log = logged(-3 + 2.5 * is_favourite, rng, rows=30_000)
    log["view"] = rng.random(len(log)) < 0.5
    log["click"] &= log["view"]
    features = FEATURES.assign(category=[f"c{item % 20}" for item in range(ITEMS)])
    described = {"behaviours": ["view", "click"], "primary": "click", "item_features": features}
    dataset = dataset_of(log, **described)
    model = fitted(dataset).model
    rates = model.probabilities(model.start(None), None, 2)[..., dataset.behaviours.primary_index]
    assert rates.mean() == pytest.approx(log["click"].mean(), rel=0.1)
    assert rates[is_favourite].mean() > 2 * rates[~is_favourite].mean()


def test_showings_on_one_date_are_not_taken_for_duplicates():
    rng = np.random.default_rng(0)
    pairs = logged(np.zeros((USERS, ITEMS)), rng, rows=4000)
    showings = rng.geometric(0.2, len(pairs))  # An item is shown until it is clicked.
    log = pairs.loc[pairs.index.repeat(showings)].assign(click=False).reset_index(drop=True)
    log.loc[showings.cumsum() - 1, "click"] = True
    assert rates_of(fitted(dataset_of(log)).model).mean() == pytest.approx(0.2, abs=0.02)


def test_a_rise_in_every_rate_reaches_old_and_new_items_alike():
    rng = np.random.default_rng(0)
    log = logged(lambda _, items, days: -2.5 + 1.0 * (days > DAYS - 2), rng)
    is_early = log["timestamp"] < log["timestamp"].max() - 2 * 86_400
    rates = rates_of(fitted(dataset_of(log[~(is_early & (log["item_id"] < 20))])).model)
    assert [rates[:, :20].mean(), rates[:, 20:].mean()] == pytest.approx([0.182] * 2, abs=0.02)


def test_what_items_share_through_a_feature_is_drawn_once_in_a_world():
    rng = np.random.default_rng(0)
    log = logged(-1.5 + 0.4 * CATEGORIES + np.zeros((USERS, 1)), rng, rows=4000)
    model = fitted(dataset_of(log)).model
    worlds = np.stack([rates_of(model.in_world(world)).mean(0) for world in range(60)])
    binomial = log.loc[CATEGORIES[log["item_id"]] == 3, "click"].sem()
    assert worlds[:, CATEGORIES == 3].mean(1).std() == pytest.approx(binomial, rel=0.3)


def test_latent_factors_are_counted_and_valued():
    rng = np.random.default_rng(0)
    logits = without_taste(rng) + 0.7 * rng.normal(size=(USERS, 2)) @ rng.normal(size=(2, ITEMS))
    fit = fitted(dataset_of(logged(logits, rng)))
    assert (fit.taste.factors, fit.taste.features) == (2, {})
    check_lift_of_own_best(fit, logits)


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("seed", range(2))
def test_no_taste_is_invented_even_if_every_row_was_logged_twice(seed, copies):
    rng = np.random.default_rng(seed)
    taste = fitted(dataset_of(pd.concat([logged(without_taste(rng), rng)] * copies))).taste
    assert (taste.factors, taste.features, taste.trend_std) == (0, {}, 0)
    assert (taste.user_std, taste.item_std) == pytest.approx((0.5, 0.5), abs=0.08)


def test_users_who_are_keen_on_every_behaviour_have_no_taste_and_keep_their_rates():
    rng = np.random.default_rng(0)
    keenness = rng.normal(size=4000)
    log = logged(keenness[:, None] + np.zeros(ITEMS), rng)
    levels = {"view": -0.5, "comment": -7}
    for name, level in levels.items():
        log[name] = rng.random(ROWS) < expit(level + 1.5 * keenness[log["user_id"]])
    features = FEATURES.assign(category=np.arange(ITEMS) < 6)
    names = ["click", *levels]
    fit = fitted(dataset_of(log, behaviours=names, item_features=features))
    assert not fit.taste.is_personal
    rates = fit.model.probabilities(fit.model.start(None), None, 3).mean((0, 1))
    assert rates.tolist() == pytest.approx(log[names].mean().tolist(), rel=0.15)


def test_the_rate_of_what_only_a_few_users_do_settles():
    rng = np.random.default_rng(0)
    dataset = dataset_of(logged(rng.normal(-10, 3.2, (4000, 1)) + np.zeros(ITEMS), rng))
    rate = dataset.rows.feedback.float().mean().item()
    for epochs in (6, 7, 8):
        assert rates_of(fitted(dataset, epochs=epochs).model).mean() == pytest.approx(rate, rel=0.2)


def test_what_is_trending_at_the_end_beats_what_was_two_days_before():
    rng = np.random.default_rng(0)
    peaks = np.linspace(0, DAYS, ITEMS)
    log = logged(lambda _, items, days: -2.5 + 2.5 * np.exp(-((days - peaks[items]) ** 2)), rng)
    fit = fitted(dataset_of(log))

    def rate(model, day):
        return rates_of(model)[:, abs(peaks - day) < 0.5].mean()

    assert rate(fit.model, DAYS) > 2 * rate(fit.model, DAYS - 2)
    assert rate(fit.checked_model, DAYS - 2) > 2 * rate(fit.checked_model, DAYS)


@pytest.mark.parametrize("stray_days", [0, 30, -365])
def test_new_items_beat_old_ones_that_are_no_longer_shown(stray_days):
    rng = np.random.default_rng(0)
    births, ages = np.linspace(0, DAYS - 0.2, ITEMS), rng.exponential(0.7, ROWS)
    log = logged(np.zeros((USERS, ITEMS)), rng)
    days = births[log["item_id"]] + ages
    log = log.assign(
        timestamp=1_700_006_400 + 86_400 * days, click=rng.random(ROWS) < 0.4**ages / 2
    )
    log = log[days < DAYS].reset_index(drop=True)
    log.loc[0, "timestamp"] += 86_400 * stray_days
    rates = rates_of(fitted(dataset_of(log)).model).mean(0)
    assert rates[-3:].mean() > 3 * rates[births < DAYS - 3].max()


def test_a_users_own_effect_of_a_context_applies_only_there():
    rng = np.random.default_rng(0)
    log, effects = logged(without_taste(rng), rng), rng.normal(0, 1.5, USERS)
    log["page"] = np.where(rng.random(ROWS) < 0.7, "home", "search")
    log["click"] = rng.random(ROWS) < expit(effects[log["user_id"]] * (log["page"] == "search"))
    dataset = dataset_of(log, context=["page"])
    model = fitted(dataset).model
    searching = model.in_context(dataset.contexts.codes_of({"page": "search"}))
    assert np.corrcoef(rates_of(searching).mean(1), effects)[0, 1] > 0.8
    assert rates_of(model).mean(1).std() < 0.02


def test_only_the_saved_model_knows_the_test_rows():
    rng = np.random.default_rng(0)
    dataset = dataset_of(logged(without_taste(rng), rng, rows=8000))
    feedback = dataset.rows.feedback | split_rows(dataset).test[:, None]
    plain, keen = map(
        fitted, (dataset, replace(dataset, rows=replace(dataset.rows, feedback=feedback)))
    )
    same = {"atol": 1e-5, "rtol": 0}
    torch.testing.assert_close(*(fit.checked_model.state_dict() for fit in (plain, keen)), **same)
    torch.testing.assert_close(*(fit.test_for_ranking.marginals() for fit in (plain, keen)), **same)
    assert rates_of(keen.model).mean() > rates_of(plain.model).mean() + 0.1


def test_a_tiny_log_leaves_its_items_uncertain():
    rng = np.random.default_rng(0)
    model = fitted(dataset_of(logged(np.zeros((5, ITEMS)), rng, rows=60))).model
    assert model.posterior.item_stds.min() > 0.15


def odd_logs():
    rng = np.random.default_rng(0)
    log = logged(without_taste(rng), rng, rows=3000)
    return {
        "one row a user": log.assign(user_id=range(len(log))),
        "one user": log.assign(user_id=0),
        "two items": log.assign(item_id=log["item_id"] % 2),
    }


@pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")
@pytest.mark.parametrize("name", odd_logs())
def test_an_odd_log_without_features_gets_its_own_rate(name):
    log = odd_logs()[name]
    simulator = kuaisim.fit(log, behaviours=["click"], min_interactions=1)
    settings = {"slate_size": 1, "repeats": "allowed", "world": 1}
    found = kuaisim.evaluate("random", simulator, "listwise", **settings).metrics
    assert found["behaviour/click_rate"]["mean"] == pytest.approx(log["click"].mean(), abs=0.05)


def test_the_paper_preset_keeps_a_model_that_has_its_objective():
    assert FitConfig.parse({"preset": "paper"}).model == "recurrent"
    with pytest.raises(InputError, match="has no posterior"):
        FitConfig.parse({"preset": "paper", "model": "posterior"})
