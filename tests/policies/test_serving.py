"""`Policy.recommend` with its options, and exported heuristic baselines."""

import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.extend import Algorithm, Decision
from kuaisim.policies.saved import SavedPolicy
from tests.helpers import BASELINES, untrained


def policy_of(kind, name, simulator, task):
    fresh = untrained(kind, simulator, task)
    origin = {"task": task, "env": {}, "evaluation": {}}
    return SavedPolicy.assemble(name, fresh, fresh.state_dict(), origin)


@pytest.mark.parametrize(("name", "task"), BASELINES)
def test_every_baseline_serves_long_restricted_lists_to_many_users(truth, name, task):
    policy, items = policy_of(ALGORITHMS[name], name, truth, task), truth.item_ids.tolist()
    users = [*truth.user_ids[:2].tolist(), "new", "newer"]
    slate = policy.recommend(users[0])
    if name != "cem":  # Its first weights are zero, so all items tie.
        assert policy.recommend(users[0], k=20)[:6] == slate
        assert policy.recommend(users[0], k=2) == slate[:2]

    history = pd.DataFrame({"user_id": users[1], "item_id": items[:120], "is_click": 1})
    excluded = {users[0]: items[100:140], "newer": items[:100]}
    lists = policy.recommend(users, history, k=20, candidates=items[:150], exclude=excluded)
    allowed = [items[:100] + items[140:150], items[120:150], items[:150], items[100:150]]
    for found, among in zip(lists, allowed, strict=True):
        assert len({*found} & {*among}) == len(found) == 20


def test_a_batch_gives_what_single_calls_do(truth):
    policy, users = (
        policy_of(ALGORITHMS["ddpg"], "ddpg", truth, "session"),
        truth.user_ids[[3, 1, 3]],
    )
    history = pd.DataFrame(
        {"user_id": truth.user_ids[[1, 3, 1, 7]], "item_id": truth.item_ids[:4], "is_click": 1}
    )
    alone = [policy.recommend(it, history[history["user_id"] == it], k=9) for it in users]
    assert policy.recommend(users, history, k=9) == alone
    assert policy.recommend(users[0], history, k=9) == alone[0]
    assert policy.recommend(users, history.set_index("user_id"), k=9) == alone
    assert policy.recommend([]) == []


def test_the_history_comes_last_and_excluded_items_never(truth):
    policy = kuaisim.export("popular", truth)
    a, b, c, d = policy.recommend("u", k=4)
    history = pd.DataFrame({"item_id": [a], "is_click": 0})
    assert policy.recommend(
        "u", history, candidates=[d, c, b, a, "gone"], exclude=[float(c), "x"]
    ) == [b, d, a]
    assert policy.recommend("u", candidates=[]) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 0}, "k: "),
        ({"exclude": "17"}, "exclude must be a list"),
        ({"candidates": [[1], [2]]}, "candidates must be a list"),
        ({"history": pd.DataFrame({"item_id": [1], "is_click": 1})}, "is_click and user_id"),
    ],
)
def test_bad_arguments_are_refused(truth, arguments, message):
    with pytest.raises(kuaisim.InputError, match=message):
        kuaisim.export("popular", truth).recommend(["u", "v"], **arguments)


class Stubborn(Algorithm):
    action_kind, learns_from = "slate", "steps"

    def make_optimizers(self):
        return {}

    def act(self, observation, exploration=None):
        return Decision(torch.arange(6).expand(len(observation), -1))

    def update(self, batch):
        return {}


def test_a_plugin_that_ignores_candidates_gets_a_warning(truth):
    policy = policy_of(Stubborn, f"{__name__}:Stubborn", truth, "session")
    with pytest.warns(UserWarning, match="goes on with popular ones"):
        found = policy.recommend("u", k=8, exclude=truth.item_ids[:1])
    assert (found[:5], len({*found})) == (truth.item_ids[1:6].tolist(), 8)


def test_the_history_comes_last_for_a_plugin_too(truth):
    policy = policy_of(Stubborn, f"{__name__}:Stubborn", truth, "session")
    history = pd.DataFrame({"item_id": truth.item_ids[:3], "is_click": 1})
    with pytest.warns(UserWarning, match="goes on with popular ones"):
        found = policy.recommend("u", history)
    assert found[:3] == truth.item_ids[3:6].tolist()
    assert not {*found} & {*history["item_id"]}


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("popular", "session"),
        ("best_rate", "listwise"),
        ("best_fixed", "session"),
        ("click_only", "retention"),
    ],
)
def test_an_exported_baseline_acts_as_it_did(cli, simulator, simulator_folder, name, task):
    assert (
        cli("export", name, "--simulator", simulator_folder, "--task", task, "--out", "p")[0] == 0
    )
    saved, named = (kuaisim.evaluate(it, simulator, task, users=16) for it in ("p", name))
    assert saved.per_user.equals(named.per_user)


def test_an_oracle_cannot_be_exported(truth):
    with pytest.raises(kuaisim.InputError, match="myopic_oracle cannot be exported"):
        kuaisim.export("myopic_oracle", truth)
