"""`ease` and `trending` learn from the training rows alone, and can beat `popular`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.core.errors import InputError
from kuaisim.policies import fitted_rankers
from kuaisim.policies.base import Situation
from kuaisim.policies.fitted_rankers import EaseModel, trending_scores
from kuaisim.policies.resolve import resolve
from kuaisim.ranking.topk import top_unseen
from kuaisim.simulator.observation import FEEDBACK, ITEMS, USER
from kuaisim.simulator.simulator import Simulator
from kuaisim.simulator.stored_form import bundle_of
from tests.helpers import candidate_table, generator, random_mask
from tests.simulator.shop import purchases, reads

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")
NAMES = ["ease", "trending"]


@pytest.fixture(scope="module")
def shop():
    return kuaisim.fit(purchases().drop(columns="paid"), rows="positives")


@pytest.fixture
def few_modelled(monkeypatch):
    """Most of the catalogue is then beyond EASE's model, as a large one is."""
    monkeypatch.setattr(fitted_rankers, "MODELLED_ITEMS", 40)
    fitted_rankers._fit_ease.cache_clear()
    yield
    fitted_rankers._fit_ease.cache_clear()


def start(simulator, **settings):
    env = kuaisim.make("session", simulator, **{"users": 32} | settings)
    return Situation.in_env(env, env.reset())


def flipped(simulator, rows):
    """Copy a simulator, with the opposite feedback in these rows."""
    histories = simulator.histories
    histories = replace(histories, feedback=histories.feedback ^ rows[:, None])
    parts = simulator.catalogue, histories, simulator.model, None, simulator.report
    return Simulator(bundle_of("flipped", *parts, log=simulator.log))


def test_ease_has_the_papers_closed_form_on_the_training_rows(simulator):
    rows = simulator.training_rows().query("is_click == 1")
    table = pd.crosstab(rows["user_id"], rows["item_id"]).clip(upper=1)
    table = table.reindex(index=simulator.user_ids, columns=simulator.item_ids, fill_value=0)
    clicks = table.to_numpy(float)
    inverse = np.linalg.inv(clicks.T @ clicks + 500 * np.eye(simulator.n_items))
    expected = clicks @ (np.eye(simulator.n_items) - inverse / np.diag(inverse))
    situation = start(simulator)
    scores = resolve("ease", simulator, "session").scores(situation).numpy()
    is_modelled = clicks.any(0)
    wanted = expected[situation.users.numpy()]
    assert scores[:, is_modelled] == pytest.approx(wanted[:, is_modelled], abs=1e-5)


def test_trending_counts_responses_and_forgets_where_items_go_stale():
    news = kuaisim.fit(reads(), rows="positives")
    newest = news.training_rows()["item_id"].max()
    best = news.item_ids[trending_scores(news).topk(6).indices.numpy()]
    assert best.min() > newest - 36
    result = kuaisim.compare("popular", "trending", news, "listwise", users=256, refits=0)
    assert result.lift["request/avg_l_reward"]["low"] > 0
    assert result.held_out.logged.lift["low"] > 0


def test_ease_beats_popular_where_users_have_their_own_items(shop):
    result = kuaisim.compare("popular", "ease", shop, "listwise", users=400, refits=2)
    assert (result.verdict, result.held_out.logged.lift["low"] > 0) == ("better", True)


@pytest.mark.parametrize("name", NAMES)
def test_the_test_rows_change_nothing_and_the_validation_rows_do(simulator, name):
    def scores(fitted_to):
        fitted_rankers._fit_ease.cache_clear()
        return resolve(name, fitted_to, "session").scores(start(fitted_to))

    split, expected = simulator.log.split, scores(simulator)
    assert torch.equal(scores(simulator.before_test()), expected)
    assert torch.equal(scores(flipped(simulator, split.test)), expected)
    assert not torch.equal(scores(flipped(simulator, split.valid)), expected)


def test_ease_is_fitted_once(simulator, simulator_folder):
    model = EaseModel.of(simulator)
    assert EaseModel.of(kuaisim.load_simulator(simulator_folder)) is model
    assert EaseModel.of(simulator.before_test()) is model


def test_in_a_cold_start_ease_knows_only_what_the_observation_shows(simulator):
    policy, situation = resolve("ease", simulator, "session"), start(simulator, history="none")
    model = policy.model
    assert (policy.slates(situation) == model.items[:6]).all()
    situation.batch[:, ITEMS.stop - 2 : ITEMS.stop] = model.items[[7, 9]]
    situation.batch[:, FEEDBACK.stop - 1] = 1 << simulator.catalogue.behaviours.primary_index
    scores = policy.scores(situation)
    assert torch.allclose(scores[:, model.items].float(), model.weights[9], atol=1e-8)

    unknown = start(simulator)
    unknown.batch[:] = situation.batch
    unknown.batch[:, USER] = -1
    assert torch.equal(policy.scores(unknown), scores)


@pytest.mark.parametrize("is_restricted", [False, True])
def test_eases_slates_and_order_follow_its_scores(
    simulator, few_modelled, is_restricted, monkeypatch
):
    monkeypatch.setattr(fitted_rankers, "users_at_once", lambda items: 5)
    table = candidate_table(simulator, random_mask(simulator, 0)) if is_restricted else None
    policy = resolve("ease", simulator, "session")
    situation = start(simulator, candidates=table, slate_size=6)
    scores, is_modelled = policy.scores(situation), policy.model.columns >= 0
    assert is_modelled.sum() == 40
    assert (scores[:, is_modelled].amin(1) >= scores[:, ~is_modelled].amax(1)).all()
    env = situation.env
    for _ in range(10):  # This uses up the modelled items.
        slates = policy.slates(situation)
        expected = top_unseen(scores, situation.batch, 6, env.candidates)[situation.asked]
        own = scores[situation.asked]
        assert torch.equal(own.gather(1, slates), own.gather(1, expected))
        observation = env.step(top_unseen(scores, situation.batch, 6, env.candidates)).observation
        situation = Situation.in_env(env, observation)
        scores = policy.scores(situation.only(torch.arange(32)))
    places = torch.randint(32, (500,), generator=generator())
    items = torch.randint(simulator.n_items, (500,), generator=generator(1))
    assert torch.equal(policy.order(situation, places, items), scores[places, items])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("randomness", [{"epsilon": 0.2}, {"temperature": 1.0}])
def test_an_estimate_of_the_collecting_policy_is_its_mean(simulator, name, randomness, tmp_path):
    kuaisim.collect(name, simulator, "listwise", tmp_path, episodes=64, workers=1, **randomness)
    found = kuaisim.estimate(name, tmp_path, **randomness)
    assert found.estimates["snips"]["mean"] == pytest.approx(found.logged["mean"], abs=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_an_estimate_on_a_real_log_warns_of_the_validation_days(simulator, name):
    rows = simulator.training_rows()
    last_day = rows["timestamp"].max().date()
    options = {"simulator": simulator, "uniform": True, "since": last_day}
    found = kuaisim.estimate(name, rows, **options)
    assert any("made from the simulator's training rows" in text for text in found.warnings)
    found = kuaisim.estimate("best_rate", rows, **options)
    assert not any("made from the simulator's training rows" in text for text in found.warnings)
    with pytest.raises(InputError, match="Give --simulator"):
        kuaisim.estimate(name, rows, uniform=True)


def test_without_history_a_real_log_values_ease_as_one_ranking(simulator):
    model, rows = EaseModel.of(simulator), simulator.test_rows()
    table = pd.DataFrame({"item_id": simulator.item_ids, "score": model.popularity})
    ease, ranking = (
        kuaisim.estimate(policy, rows, simulator=simulator, uniform=True, history="none")
        for policy in ("ease", table)
    )
    assert ease.estimates["snips"] == ranking.estimates["snips"]


def test_an_exported_trending_earns_the_same(simulator, tmp_path):
    kuaisim.export("trending", simulator).save(tmp_path)
    saved, built_in = (
        kuaisim.evaluate(policy, simulator, "session", users=64).metrics
        for policy in (tmp_path, "trending")
    )
    assert saved["session/total_reward"] == built_in["session/total_reward"]
    with pytest.raises(InputError, match="cannot be exported"):
        kuaisim.export("ease", simulator)


def test_they_are_on_a_leaderboard_only_if_listed(lab):
    def labels(*overrides):
        return {row["label"] for row in lab.run(*overrides)["leaderboard"]}

    assert not labels() & {*NAMES}
    assert labels("algorithms={ease: {}, trending: {}}") > {*NAMES}


def test_watch_shows_them(cli, simulator_folder, tmp_path):
    code, _, err = cli("watch", "trending", "ease", "--simulator", simulator_folder, "--users", 2)
    assert code == 0, err
    assert "trending" in (tmp_path / "session.html").read_text()


@pytest.mark.parametrize("name", NAMES)
def test_a_simulator_without_its_log_is_refused(truth, name):
    with pytest.raises(InputError, match=f"{name} is fitted to the log's training rows"):
        kuaisim.evaluate(name, truth, "session")


def test_trending_refuses_a_log_without_times():
    untimed = kuaisim.fit(
        purchases(100)[["user_id", "item_id"]], rows="positives", columns={"timestamp": None}
    )
    with pytest.raises(InputError, match="trending needs the times"):
        kuaisim.evaluate("trending", untimed, "listwise")
    assert kuaisim.evaluate("ease", untimed, "listwise", users=8).metrics
