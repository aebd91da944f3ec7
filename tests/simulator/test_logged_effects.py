"""Amounts, leaving, positions, repeats and stale items, fitted to a log whose truth is known."""

import numpy as np
import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.envs.rewards import expected_rewards
from kuaisim.reporting.fidelity.evidence import Evidence
from kuaisim.reporting.fidelity.layout import fidelity_page
from kuaisim.reporting.fidelity.weaknesses import weaknesses
from kuaisim.simulator.observation import USER
from tests.helpers import (
    BASELINES,
    assert_reward_agrees,
    generator,
    random_slates,
    train_without_ray,
    untrained,
)
from tests.simulator import shop as known

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")
REVENUE = {"reward_weights": {"revenue": 1}}


@pytest.fixture(scope="module")
def shop():
    tags = pd.DataFrame({"item_id": range(known.ITEMS), "tag": np.arange(known.ITEMS) % 7})
    return kuaisim.fit(known.shop_log(), item_features=tags, **known.DESCRIPTION)


def shown(shop, policy="random", task="listwise", **settings):
    return kuaisim.evaluate(
        policy, shop, task, users=1000, trajectories=True, **settings
    ).trajectories


def test_an_amount_comes_with_its_behaviour_and_its_item(shop):
    rows = shown(shop)
    assert rows["revenue"].gt(0).equals(rows["purchase"] == 1)
    paid = rows.query("purchase == 1").groupby(rows["item_id"] % 4 == 0)["revenue"].mean()
    assert paid.tolist() == pytest.approx([2, 40], rel=0.15)
    report = shop.fit_report["amounts"]["revenue"]
    assert report["simulated"]["mean"] == pytest.approx(report["logged"]["mean"], rel=0.15)


def test_the_oracles_expected_amounts_are_the_means_of_the_draws(shop):
    env = kuaisim.make("listwise", shop, users=20_000, rho=0, repeats="allowed", **REVENUE)
    users, slates = env.reset()[:, USER].long(), random_slates(env, generator())
    expected = expected_rewards(env, users, env.cohort.state, {}, slates)[0]
    step = env.step(slates)
    assert step.reward.mean().item() == pytest.approx(expected.mean().item(), rel=0.04)
    torch.testing.assert_close(step.reward, step.amounts.mean((1, 2)))


@pytest.mark.parametrize(
    "settings",
    [
        {"repeats": "allowed"},
        {"repeats": "fitted"},
        {"history": "none", "world": 3},
        {"positions": "fitted", "selection_correction": 0},
        {"reward_weights": {"revenue": 1}},
        {"reward_weights": {"revenue": 0.1, "click": -1}, "repeats": "fitted"},
    ],
    ids=str,
)
def test_reward_is_the_envs_mean_under_each_setting(shop, settings):
    assert_reward_agrees(shop, **settings)


@pytest.mark.parametrize("task", ["session", "retention"])
def test_a_reward_of_amounts_changes_neither_leaving_nor_returning(shop, task):
    plain, paid = (
        kuaisim.evaluate("random", shop, task, users=64, reward_weights=weights).per_user
        for weights in (None, {"revenue": 100, "click": 30})
    )
    assert plain.drop(columns="reward").equals(paid.drop(columns="reward"))
    totals = 100 * paid["amount/revenue"] + 30 * paid["behaviour/click"]
    np.testing.assert_allclose(paid["reward"], totals / 6, rtol=1e-4)


def test_the_baselines_rank_by_the_amount(shop):
    for name in ("best_rate", "myopic_oracle"):
        assert (
            shown(shop, name, **REVENUE).query("request == 0")["item_id"] % 4 == 0
        ).mean() > 0.95


@pytest.mark.learning
@pytest.mark.parametrize("name", ["cf", "a2c"])
def test_a_learner_earns_more_of_the_amount_that_it_trains_on(shop, name):
    task, earned = ALGORITHMS[name].tasks[0], []
    for reward in ({"click": 1}, {"revenue": 1}):
        env = kuaisim.make(task, shop, users=128, repeats="allowed")
        trained = train_without_ray(ALGORITHMS[name], env, 30_000, reward=reward)
        result = kuaisim.evaluate(
            lambda observation, trained=trained: trained.act(observation).action,
            shop,
            task,
            users=500,
        )
        earned.append(result.metrics["amount/revenue_per_item"])
    assert earned[1]["low"] > 1.2 * earned[0]["high"]


@pytest.mark.learning
@pytest.mark.parametrize(("name", "task"), BASELINES)
def test_every_learner_takes_a_reward_of_amounts(shop, name, task):
    kind = ALGORITHMS[name]
    settings = {"warmup": 0} if kind.learns_from == "replay" else {}
    action = untrained(kind, shop, task).problem.action
    env = kuaisim.make(task, shop, users=8, action=action, **REVENUE)
    trained = train_without_ray(kind, env, 8 * 40, batch_size=16, **settings)
    assert all(parameter.isfinite().all() for parameter in trained.parameters())


def test_the_fitted_leave_rule_gives_the_logs_sessions(shop):
    assert shop.fit_report["leaving"]["slope"] == pytest.approx(known.LEAVE_SLOPE, abs=0.4)
    evidence = Evidence.of(shop)
    assert evidence.depth_distance < 0.08
    assert all(
        f"{setting}=fitted" in fidelity_page(evidence)
        for setting in ("leave", "positions", "repeats")
    )


def test_compare_checks_the_held_out_rows_of_a_log_with_contexts(shop):
    result = kuaisim.compare("random", "best_rate", shop, "listwise", users=64, refits=0, **REVENUE)
    assert result.held_out.logged.simulator["mean"] > 0.55
    assert "amount/revenue_per_item" in result.gains


def test_positions_matter_only_with_their_setting(shop):
    def slope(**settings):
        rates = (
            shown(shop, repeats="allowed", rho=0, **settings).groupby("position")["click"].mean()
        )
        return np.polyfit(rates.index, np.log(rates / (1 - rates)), 1)[0]

    assert slope() == pytest.approx(0, abs=0.03)
    assert slope(positions="fitted") == pytest.approx(known.POSITION_STEP, abs=0.06)


def test_a_repeated_item_gets_the_logs_response(shop):
    def odds(repeats):
        rows = shown(
            shop,
            lambda observation: torch.arange(150, 156).expand(len(observation), -1),
            repeats=repeats,
            rho=0,
        )
        rate = rows.query("request > 0")["click"].mean()
        return rate / (1 - rate)

    assert odds("ignored") == 0
    assert np.log(odds("fitted") / odds("allowed")) == pytest.approx(known.REPEAT_SHIFT, abs=0.25)


@pytest.mark.parametrize("key", ["leave", "positions", "repeats"])
def test_an_effect_that_the_log_lacks_is_refused(truth, key):
    with pytest.raises(kuaisim.InputError, match="this simulator"):
        kuaisim.make("session", truth, **{key: "fitted"})


def test_stale_items_are_reported_and_can_be_left_out():
    log = known.shop_log(users=60)
    log["item_id"] = log["item_id"] % 20 + 20 * log["day"]
    news = kuaisim.fit(log, **known.DESCRIPTION)
    assert any("get only 0.0% of the responses" in text for text in weaknesses(Evidence.of(news)))
    assert any("stale" in note for note in kuaisim.make("session", news).notes())
    assert {*shown(news, "random", candidates={"last_days": 2})["item_id"]} == {*range(160, 200)}


def test_a_leak_is_reported_and_stops_a_verdict():
    log = known.shop_log(users=60).assign(next_page=lambda rows: rows["click"])
    with pytest.warns(UserWarning, match="click is predicted with an AUC .* suggests a leak"):
        leaky = kuaisim.fit(log, behaviours="click", context="next_page", settings={"epochs": 1})
    result = kuaisim.compare("random", "best_rate", leaky, "listwise", users=64, refits=0)
    assert (result.verdict, any("leak" in text for text in result.reasons)) == (
        "cannot_judge",
        True,
    )
