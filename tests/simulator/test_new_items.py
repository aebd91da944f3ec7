"""Items' vectors inform a fit, and items without rows get the prior that their features give."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import kuaisim
from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.reporting.fidelity.evidence import Evidence
from kuaisim.reporting.fidelity.layout import fidelity_text

USERS, OLD, NEW, ROWS = 300, 120, 60, 30_000
RNG = np.random.default_rng(0)
TOPICS = RNG.normal(size=(OLD + NEW, 2))
"""The first says how good an item is, and the second who likes it."""
GENRES = RNG.integers(4, size=OLD + NEW)
FAVOURITES, LEANINGS = RNG.integers(4, size=USERS), RNG.normal(size=USERS)
QUALITY = 0.6 * TOPICS[:, 0] + RNG.normal(0, 0.4, OLD + NEW)
LIKES_GENRE = FAVOURITES[:, None] == GENRES
TRUTH = expit(QUALITY - 1 + 0.8 * np.outer(LEANINGS, TOPICS[:, 1]) + 1.2 * LIKES_GENRE)
VECTORS = TOPICS @ RNG.normal(size=(2, 24)) + RNG.normal(0, 0.5, (OLD + NEW, 24))
ITEMS = pd.DataFrame(
    {
        "item_id": range(OLD + NEW),
        "title": [f"Film number {item}" for item in range(OLD + NEW)],
        "genre": np.array([*"abcd"])[GENRES],
        "price": RNG.lognormal(size=OLD + NEW),
        "vector": [*VECTORS],
    }
)


def log_of(users, items, days, rates):
    rng = np.random.default_rng(1)
    times = pd.Timestamp("2024-03-01") + pd.to_timedelta((days * 86_400).astype(int), "s")
    clicks = rng.random(len(users)) < rates
    paid = clicks * (1 + 2 * (GENRES[items] == 0)) * rng.lognormal(0, 0.2, len(users))
    return pd.DataFrame(
        {"user_id": users, "item_id": items, "timestamp": times, "click": clicks, "paid": paid}
    )


@cache
def fitted(new_items=False):
    rng = np.random.default_rng(2)
    users, items = np.divmod(rng.permutation(USERS * OLD)[:ROWS], OLD)
    log = log_of(users, items, 14 * rng.random(ROWS), TRUTH[users, items])
    tables = {"item_features": ITEMS, "item_vectors": ITEMS, "new_items": new_items}
    return kuaisim.fit(log, behaviours="click", amounts="paid", **tables)


@cache
def extended():
    return fitted().with_items(ITEMS)


def rates(simulator, world=None):
    users = torch.arange(simulator.catalogue.n_users)
    responses = simulator.responses(1, None, world)
    return responses.probabilities(simulator.start_states, users, None, 1)[..., 0].numpy()


def test_new_vectors_on_another_scale_are_refused_and_one_stray_vector_is_held_in():
    new = ITEMS[OLD:]
    with pytest.raises(InputError, match="normalise both in the same way"):
        fitted().with_items(new.assign(vector=[*10 * VECTORS[OLD:]]))
    scales = np.where(np.arange(NEW) < 10, 100, 1)[:, None]
    means = rates(fitted().with_items(new.assign(vector=[*scales * VECTORS[OLD:]]))).mean(0)
    assert means[OLD:].max() < means[:OLD].max() + 0.1


def test_semantic_ids_follow_the_vectors_and_new_items_change_none():
    before, after = (kuaisim.semantic_ids(own).table for own in (fitted(), extended()))
    pd.testing.assert_frame_equal(after[:OLD], before)
    assert not after.duplicated(["a", "b", "c"]).any()
    within = pd.DataFrame(TOPICS).groupby(after["a"]).transform("mean")
    assert (TOPICS - within).var().sum() < 0.3 * TOPICS.var(0).sum()


def test_a_comparison_says_how_much_rests_on_new_items():
    newest = ITEMS[["item_id"]].assign(score=ITEMS["item_id"])
    result = kuaisim.compare("best_rate", newest, extended(), users=64, requests=1, refits=0)
    assert any(text.startswith("100.0% of B's items are new") for text in result.reasons)
    assert not any("0% of B's." in text for text in result.reasons)


def correlation(first, second):
    return np.corrcoef(np.ravel(first), np.ravel(second))[0, 1]


def test_items_without_rows_are_left_out_unless_they_are_asked_for():
    assert fitted().n_items == OLD
    asked = fitted(new_items=True)
    assert asked.item_ids.tolist() == [*range(OLD + NEW)]
    assert np.array_equal(rates(asked), rates(extended()))
    assert f"The simulator gets {NEW} new item(s), without rows." in asked.report.notes


def test_new_items_change_nothing_about_the_others():
    before, after = fitted(), extended()
    assert rates(after)[:, :OLD] == pytest.approx(rates(before), abs=1e-6)
    assert after.catalogue.item_vectors[:OLD].equal(before.catalogue.item_vectors)
    assert after.similarity[:OLD].equal(before.similarity)
    assert after.training_rows().equals(before.training_rows())


def test_new_items_get_the_quality_and_the_audience_that_their_features_imply():
    found, truth = rates(extended())[:, OLD:], TRUTH[:, OLD:]
    assert found.mean() == pytest.approx(truth.mean(), abs=0.03)
    assert correlation(found.mean(0), truth.mean(0)) > 0.7
    personal = found - found.mean(0)
    assert correlation(personal, np.outer(LEANINGS, TOPICS[OLD:, 1])) > 0.6
    assert personal[LIKES_GENRE[:, OLD:]].mean() > personal[~LIKES_GENRE[:, OLD:]].mean() + 0.1
    paid = extended().amount_model.items[OLD:, 0].amax(1).numpy()
    assert paid[GENRES[OLD:] == 0].mean() / paid[GENRES[OLD:] > 0].mean() == pytest.approx(3, 0.1)


def test_the_worlds_differ_by_as_much_as_a_new_item_is_unknown():
    worlds = np.stack([rates(extended(), world).mean(0) for world in range(40)])
    spreads = worlds.std(0)
    assert spreads[OLD:].mean() > 2 * spreads[:OLD].mean()
    errors = (TRUTH.mean(0) - worlds.mean(0)) / spreads
    assert 0.7 < errors[OLD:].std() < 1.3


def test_similar_vectors_make_similar_items():
    simulator = extended()
    distances = np.linalg.norm(VECTORS[OLD:, None] - VECTORS[:OLD], axis=2)
    assert correlation(simulator.similarity[OLD:] @ simulator.similarity[:OLD].T, distances) < -0.4
    public = simulator.catalogue.item_vectors
    assert correlation(torch.cdist(public[OLD:], public[:OLD]), distances) > 0.3


def test_a_copy_of_an_item_is_read_as_that_item_was(tmp_path):
    fitted().save(tmp_path / "simulator")
    copies = ITEMS[:OLD].assign(sku=range(1000, 1000 + OLD)).drop(columns="item_id")
    copies.to_csv(tmp_path / "new.csv")
    simulator = kuaisim.load_simulator(tmp_path / "simulator")
    simulator = simulator.with_items(tmp_path / "new.csv", id="sku")
    assert torch.equal(*simulator.catalogue.item_attributes.codes.chunk(2))
    assert torch.allclose(*simulator.similarity.chunk(2), atol=1e-4)
    assert simulator.catalogue.item_labels(torch.tensor([OLD + 7])) == ["Film number 7"]


def test_items_may_be_added_in_several_steps():
    stepwise = fitted().with_items(ITEMS[: OLD + 10]).with_items(ITEMS)
    assert rates(stepwise) == pytest.approx(rates(extended()), abs=1e-3)


def test_the_report_checks_items_that_were_held_out_whole():
    check = fitted().report.new_items
    assert 0.6 < check.score - check.margin < check.score < check.known_score
    assert "\nNew items:" in [*fidelity_text(Evidence.of(fitted()))]


def test_a_ranker_function_sees_the_titles_and_can_show_new_items():
    def newest(requests):
        assert requests.item_titles[-1] == f"Film number {requests.item_ids[-1]}"
        return [requests.item_ids[::-1][: requests.slate_size] for _ in requests.user_ids]

    result = kuaisim.compare("popular", newest, extended(), "listwise", users=64)
    assert result.verdict is not None
    recent = {"last_days": 1}
    assert kuaisim.evaluate(newest, extended(), "session", users=16, candidates=recent).metrics


def test_a_new_item_is_as_fresh_as_others_were_on_their_first_day():
    rng = np.random.default_rng(3)
    items, ages = rng.integers(OLD, size=ROWS), rng.exponential(2, ROWS)
    days = np.linspace(0, 13, OLD)[items] + ages
    log = log_of(rng.integers(USERS, size=ROWS), items, days, np.where(ages < 1, 0.5, 0.1))
    simulator = kuaisim.fit(log[days < 14], behaviours="click")
    found = rates(simulator.with_items(pd.DataFrame({"item_id": [OLD]}))).mean(0)
    assert found[:50].mean() < 0.15
    assert found[-1] == pytest.approx(0.5, abs=0.07)
    assert simulator.report.new_items is None


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (ITEMS.drop(columns="genre"), "no column genre"),
        (ITEMS.drop(columns="vector"), "no column vector"),
        (ITEMS.assign(vector=[*VECTORS[:, :9]]), "have 9 numbers, .* had 24"),
        (ITEMS[:1].assign(item_id="sku-1"), "whole numbers, and a new item's is 'sku-1'"),
        (ITEMS[:2].assign(item_id=999), "two different rows"),
        ([1, 2], "expected a path or a DataFrame"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(table, cause):
    with pytest.raises(InputError, match=cause):
        fitted().with_items(table)


def test_what_cannot_be_used_is_pointed_out():
    with pytest.warns(ResultWarning, match="1 new item.* genre .* 'e'. It counts as missing"):
        simulator = fitted().with_items(ITEMS[-1:].assign(genre="e", price=None))
    assert np.isfinite(rates(simulator)).all()
    with pytest.warns(ResultWarning, match="none is added"):
        assert fitted().with_items(ITEMS[:OLD]) is fitted()


def test_a_model_without_a_posterior_refuses_new_items():
    log = fitted().training_rows()[:3000]
    keys = {"behaviours": "click", "model": "recurrent", "settings": {"epochs": 1}}
    with pytest.raises(InputError, match="need the default response model"):
        kuaisim.fit(log, item_vectors=ITEMS, new_items=True, **keys)
    with pytest.raises(InputError, match="need the default response model"):
        kuaisim.fit(log, item_vectors=ITEMS, **keys).with_items(ITEMS)
