import pandas as pd
import pytest
import safetensors.torch
import torch

import kuaisim
from kuaisim.algorithms.ddpg import DDPG
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.policies.saved import SavedPolicy
from kuaisim.simulator.observation import USER
from tests.helpers import BASELINES, altered, train_without_ray, untrained

ORIGIN = {"task": "session", "env": {"slate_size": 4}, "evaluation": {"users": 40, "seed": 3}}


@pytest.fixture(scope="module")
def renamed(truth):
    """Ids that are not the indices."""
    old = truth.catalogue
    return altered(truth, user_ids=old.user_ids + 5000, item_ids=old.item_ids * 10 + 7)


@pytest.fixture(scope="module")
def ddpg(renamed):
    return untrained(DDPG, renamed, "session", seed=5, env={"slate_size": 4})


@pytest.fixture(scope="module")
def folder(ddpg, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    SavedPolicy.assemble("ddpg", ddpg, ddpg.state_dict(), ORIGIN).save(folder)
    return folder


def history_of(simulator, user):
    rows = simulator.histories.select(simulator.histories.users == user)
    table = pd.DataFrame(rows.feedback.numpy(), columns=simulator.behaviours)
    return table.assign(item_id=simulator.item_ids[rows.items])


def test_a_saved_policy_acts_as_its_algorithm_under_its_own_settings(ddpg, folder, renamed):
    def act(observation):
        return ddpg.act(observation).action

    live = kuaisim.evaluate(act, renamed, "session", users=40, seed=3, action="hyper", slate_size=4)
    assert kuaisim.evaluate(folder, renamed, "session").metrics == live.metrics
    assert kuaisim.evaluate(folder, renamed, "session", users=9).conditions["users"] == 9
    weights = safetensors.torch.load_file(next(folder.glob("weights-*")))
    assert {name.split(".")[0] for name in weights} == {"encoder", "actor"}


def test_it_recommends_what_it_would_show_in_the_simulator(folder, renamed):
    policy = kuaisim.load_policy(folder)
    env = kuaisim.make("session", renamed, users=5, action="hyper", slate_size=4)
    observation = env.reset()
    slates = env.step(policy.act(observation)).slate
    for user, slate in zip(observation[:, USER].tolist(), slates, strict=True):
        user_id, history = renamed.user_ids[user], history_of(renamed, user)
        expected = renamed.item_ids[slate].tolist()
        assert policy.recommend(user_id, history) == expected
        assert policy.recommend(str(user_id), history.astype({"item_id": str})) == expected
        assert policy.recommend(float(user_id), history.astype(float)) == expected


def test_it_serves_strangers_and_skips_unknown_items(folder, renamed):
    policy = kuaisim.load_policy(folder)
    slate = policy.recommend("nobody")
    assert len(set(slate) & set(renamed.item_ids)) == 4
    with pytest.warns(UserWarning, match="no item of the history is known"):
        assert policy.recommend("nobody", pd.DataFrame({"item_id": [-5], "is_click": [1]})) == slate
    assert not set(slate) & set(
        policy.recommend("nobody", pd.DataFrame({"item_id": slate, "is_click": 1}))
    )


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (pd.DataFrame({"item_id": [7]}), "columns item_id and is_click"),
        ([7, 17], "must be a DataFrame"),
        (pd.DataFrame({"item_id": [7, 17], "is_click": [1, 2]}), "row 1: is_click is 2"),
        (pd.DataFrame({"item_id": [7], "is_click": [None]}), "row 0: is_click is None"),
    ],
)
def test_a_bad_history_is_refused(folder, history, message):
    with pytest.raises(kuaisim.InputError, match=message):
        kuaisim.load_policy(folder).recommend(5000, history)


def test_another_logs_simulator_is_refused(folder, truth):
    with pytest.raises(kuaisim.InputError, match="other users or items"):
        kuaisim.evaluate(folder, truth, "session")


@pytest.mark.parametrize("size", [1, 6, 10])
@pytest.mark.parametrize(("name", "task"), BASELINES)
def test_every_baseline_trains_saves_and_recommends(renamed, tmp_path, name, task, size):
    kind = ALGORITHMS[name]
    fresh = untrained(kind, renamed, task, env={"slate_size": size})
    env = kuaisim.make(task, renamed, users=7, slate_size=size, action=fresh.problem.action)
    eager = {"warmup": 0} if kind.learns_from == "replay" else {}
    steps = 32 if kind.learns_from in ("sessions", "episodes") else 10
    trained = train_without_ray(kind, env, 7 * steps, batch_size=9, **eager)
    origin = {"task": task, "env": {"slate_size": size}, "evaluation": {}}
    SavedPolicy.assemble(name, trained, trained.state_dict(), origin).save(tmp_path)

    policy, observation = kuaisim.load_policy(tmp_path), env.reset()
    assert not all(map(torch.equal, trained.parameters(), fresh.parameters()))
    torch.testing.assert_close(policy.act(observation), trained.act(observation).action)
    slate = policy.recommend("nobody")
    assert len(set(slate) & set(renamed.item_ids)) == size
    history = pd.DataFrame({"item_id": slate, "is_click": 1})
    assert not set(slate) & set(policy.recommend(5000, history))


def test_fusion_weights_are_refused_where_there_is_nothing_to_fuse(renamed):
    cem = untrained(ALGORITHMS["cem"], renamed, "retention")
    policy = SavedPolicy.assemble("cem", cem, cem.state_dict(), ORIGIN | {"task": "retention"})
    with pytest.raises(kuaisim.InputError, match="Evaluate it on the retention task"):
        kuaisim.evaluate(policy, renamed, "session")
