"""By default a session pays for an item once, and no policy loses a slot to that rule."""

from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kuaisim
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.training import collected
from kuaisim.algorithms.training.collected import Collected
from kuaisim.algorithms.training.collector import Collector
from kuaisim.algorithms.training.offline import OfflineReader, stored_requests
from kuaisim.core.errors import ResultWarning
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.trajectories import Trajectories
from kuaisim.evaluation.off_policy.collected_log import CollectedTarget
from kuaisim.evaluation.off_policy.distributions import Randomness
from kuaisim.extend import (
    HISTORY,
    ITEMS,
    REQUEST,
    STATE,
    USER,
    Algorithm,
    Decision,
    Encoder,
    top_unseen,
)
from kuaisim.policies.resolve import resolve
from kuaisim.policies.saved import SavedPolicy
from kuaisim.ranking.item_lists import within
from kuaisim.ranking.seen import seen_items
from tests.helpers import BASELINES, generator, untrained

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")

LONG = {
    "listwise": {"requests": 14},
    "session": {"initial_temper": 26},
    "retention": {"requests": 14, "sessions": 2},
}
"""A session shows at least 78 items, so the first ones leave the visible history."""
PAIR = ["episode", "session", "item_id"]


def limits(simulator, name):
    return {
        "none": {},
        "candidates": {"candidates": pd.DataFrame({"item_id": simulator.item_ids[20:]})},
        "index": {"retrieval": "indexed"},
    }[name]


def shown_by(policy, simulator, task, **env):
    env = LONG[task] | env
    return kuaisim.evaluate(policy, simulator, task, users=6, trajectories=True, **env)


def assert_long_and_distinct(result):
    shown = result.trajectories
    assert shown.groupby(PAIR[:2]).size().min() > HISTORY + 12
    assert not shown.duplicated(PAIR).any()
    assert not [note for note in result.notes if "popular ones" in note or "in their place" in note]


@settings(max_examples=20)
@given(
    task=st.sampled_from(list(LONG)),
    size=st.sampled_from([4, 6, 7, 30, 50]),
    variety=st.sampled_from([40, 70, 300]),
    leave=st.sampled_from([None, "probabilistic"]),
    has_candidates=st.booleans(),
    seed=st.integers(0, 99),
)
def test_raw_slates_follow_a_plain_account_of_the_rule(
    simulator, task, size, variety, leave, has_candidates, seed
):
    """The slates are drawn from few items, and the catalogue may run out."""
    given = LONG[task] | ({"leave": leave} if task != "listwise" else {})
    allowed = range(100 if has_candidates else simulator.n_items)
    if has_candidates:
        given["candidates"] = pd.DataFrame({"item_id": simulator.item_ids[:100]})
    env = kuaisim.make(task, simulator, users=3, action="slate", slate_size=size, **given)
    by_rate = simulator.catalogue.item_rates[:, 0].argsort(descending=True, stable=True).tolist()
    observation, randomness, sessions = env.reset(seed), generator(seed), [set(), set(), set()]
    for _ in range(30):
        action = torch.randint(min(variety, len(allowed)), (3, size), generator=randomness)
        step = env.step(action)
        for user, session in enumerate(sessions):
            visible, asked = {*observation[user, ITEMS].tolist()}, action[user].tolist()
            hidden, used = (session - visible) & {*asked}, session | visible | {*asked}
            start = sum(map(by_rate.index, hidden)) // max(1, len(hidden))
            queue = by_rate[start:] + by_rate[:start][::-1]
            spare = (item for item in queue if item in allowed and item not in used)
            slate = [
                next(spare, item) if item in hidden and item not in asked[:slot] else item
                for slot, item in enumerate(asked)
            ]
            assert step.slate[user].tolist() == slate
            for item, feedback in zip(slate, step.feedback[user], strict=True):
                assert not (feedback.any() and item in session | visible)
                session.add(item)
            if step.session_end[user] or step.truncated[user]:
                session.clear()
        observation = step.observation


@pytest.mark.parametrize("limit", ["none", "candidates", "index"])
@pytest.mark.parametrize(
    ("policy", "task", "env"),
    [
        *((name, "session", {}) for name in ("random", "popular", "best_rate", "logging_policy")),
        ("myopic_oracle", "listwise", {}),
        ("planner", "session", {"scenario": "boredom"}),
        ("uniform", "retention", {}),
        ("random", "retention", {}),
    ],
)
def test_no_baseline_repeats_an_item(simulator, policy, task, env, limit):
    assert_long_and_distinct(shown_by(policy, simulator, task, **env, **limits(simulator, limit)))


@pytest.mark.parametrize("limit", ["none", "candidates"])
def test_every_form_of_one_ranking_goes_on_down_its_list(simulator, limit):
    ids, env = simulator.item_ids[::-1], limits(simulator, limit)
    table = pd.DataFrame({"item_id": ids, "score": range(0, -len(ids), -1)})
    by_user = table.merge(pd.DataFrame({"user_id": simulator.user_ids}), how="cross")

    def function(requests):
        return [ids[: requests.slate_size]] * len(requests.user_ids)

    for policy in (table, by_user, function, kuaisim.export(table, simulator)):
        result = shown_by(policy, simulator, "session", history="none", **env)
        assert_long_and_distinct(result)
        for _, items in result.trajectories.groupby("episode")["item_id"]:
            assert items.tolist() == ids[: len(items)].tolist()


@pytest.mark.parametrize("limit", ["none", "candidates", "index"])
@pytest.mark.parametrize(("name", "task"), [*dict(BASELINES).items(), ("cf", "listwise")])
def test_no_learner_repeats_an_item_in_training_or_when_saved(simulator, name, task, limit):
    given = LONG[task] | limits(simulator, limit)
    algorithm = untrained(ALGORITHMS[name], simulator, task, env=given).for_learning(0)
    env = kuaisim.make(task, simulator, users=2, action=algorithm.problem.action, **given)
    collector = Collector(env, algorithm, 0)
    steps = [collector._step() for _ in range(13)]
    slates = torch.cat([step["slate"] for step in steps], 1)
    assert [len(row.unique()) for row in slates] == [78, 78]
    if algorithm.problem.action == "slate":  # So it learns from the very items that it chose.
        assert torch.equal(torch.cat([step["action"] for step in steps], 1), slates)
    if limit == "none":
        origin = {"task": task, "env": {}}
        saved = SavedPolicy.assemble(name, algorithm, algorithm.state_dict(), origin)
        assert_long_and_distinct(shown_by(saved, simulator, task))


@pytest.mark.parametrize("retrieval", ["exact", "indexed"])
def test_an_update_finds_the_probabilities_with_which_the_items_were_drawn(simulator, retrieval):
    given = LONG["session"] | {"retrieval": retrieval}
    algorithm = untrained(ALGORITHMS["topk_reinforce"], simulator, "session", env=given)
    env = kuaisim.make("session", simulator, users=4, **given)
    batch = Batch.of(Collector(env, algorithm, 0).collect(26))
    assert seen_items(batch.observation).shape[1] > HISTORY + 12
    log_pi = algorithm.log_pi(algorithm.encoder(batch.observation), batch)
    torch.testing.assert_close(log_pi, batch.extras["log_mu"])
    goes_on = ~batch.first[1:]
    assert torch.equal(batch.next_observation[:-1][goes_on], batch.observation[1:][goes_on])


@pytest.mark.parametrize("as_model", [False, True])
def test_an_agent_that_sees_only_its_history_loses_nothing_to_hidden_repeats(simulator, as_model):
    def act(observation):
        assert observation.shape[1] == 104
        copy = torch.as_tensor(observation).clone()  # This carries nothing of the session.
        return top_unseen(simulator.catalogue.item_rates[:, 0], copy, 6)

    policy, options = act, {"action": "slate"}
    if as_model:
        policy = SimpleNamespace(predict=lambda observation, **_: (act(observation), None))
        options["observation"] = "ids"
    given = {"history": "none", "reward_weights": {"is_click": 1}}
    result = shown_by(policy, simulator, "listwise", **given, **options)
    sighted = shown_by("best_rate", simulator, "listwise", **given)
    ours, theirs = (
        each.trajectories.groupby(["episode", "request"])["item_id"].agg(set)
        for each in (result, sighted)
    )
    assert ours.equals(theirs)
    assert any("before the last 50" in note for note in result.notes)


def personal_scores(catalogue):
    return torch.rand(catalogue.n_users, catalogue.n_items, generator=generator(0))


@pytest.mark.parametrize("limit", ["none", "candidates"])
def test_a_personalised_function_is_asked_once_and_shows_its_own_next_choices(simulator, limit):
    scores, calls = personal_scores(simulator.catalogue), []
    if limit == "candidates":
        scores[:, :20] = -1

    def act(observation):
        calls.append(observation.shape[1])
        return top_unseen(scores[observation[:, USER]], observation, 6)

    given = {"history": "none", "action": "slate"} | limits(simulator, limit)
    result = shown_by(act, simulator, "listwise", **given)
    assert calls == [104] * 14
    assert_long_and_distinct(result)
    for (_, user), items in result.trajectories.groupby(["episode", "user_id"])["item_id"]:
        best = scores[simulator.user_ids.tolist().index(user)].topk(len(items)).indices
        assert items.tolist() == simulator.item_ids[best.numpy()].tolist()


class Flat(Encoder):
    def setup(self):
        self.layer = torch.nn.Linear(104, STATE)

    def forward(self, observation):
        return self.layer(observation.float())


class OfFixedWidth(Algorithm):
    action_kind, learns_from = "slate", "steps"

    def make_optimizers(self):
        return {}

    def item_scores(self, observation):
        return personal_scores(self.problem.catalogue)[observation.view(-1, 104)[:, USER]]

    def act(self, observation, exploration=None):
        return Decision(top_unseen(self.item_scores(observation), observation, 6))

    def update(self, batch):
        return {}


def test_an_encoder_gets_104_columns(simulator):
    algorithm = untrained(ALGORITHMS["slateq"], simulator, "session", encoder=Flat).for_learning(0)
    env = kuaisim.make("session", simulator, users=2)
    batch = Batch.of(Collector(env, algorithm, 0).collect(1))
    assert batch.observation.shape[1] > 104
    assert algorithm.update(batch)


def test_a_plugin_gets_104_columns_and_still_shows_its_own_next_choices(simulator):
    algorithm = untrained(OfFixedWidth, simulator, "listwise", env=LONG["listwise"])
    env = kuaisim.make("listwise", simulator, users=2, **LONG["listwise"])
    batch = Batch.of(Collector(env, algorithm, 0).collect(14))
    assert batch.observation.shape[1] == batch.next_observation.shape[1] == 104
    assert torch.equal(batch.action, batch.slate)
    name, origin = f"{__name__}:OfFixedWidth", {"task": "listwise", "env": {}}
    saved = SavedPolicy.assemble(name, algorithm, algorithm.state_dict(), origin)
    assert_long_and_distinct(shown_by(saved, simulator, "listwise"))


def test_every_built_in_learner_of_slates_reads_the_session():
    assert all(kind.reads_session == (kind.action_kind == "slate") for kind in ALGORITHMS.values())


@pytest.mark.parametrize("version", [1, 2])
def test_stored_sessions_keep_the_rule_of_their_version(simulator, tmp_path, monkeypatch, version):
    given = LONG["listwise"]
    with monkeypatch.context() as earlier:
        if version == 1:  # Policies then skipped only the visible history.
            earlier.setattr(collected, "FORMAT", replace(collected.FORMAT, version=1))
            earlier.setattr(TaskEnv, "with_session", lambda _, observation: observation)
        kuaisim.collect(
            "best_rate", simulator, "listwise", tmp_path, episodes=8, epsilon=0, **given
        )
    requests, env = (
        Collected(tmp_path).part(0, simulator),
        kuaisim.make("listwise", simulator, **given),
    )
    rewards = requests.feedback @ env.reward_weights
    found = kuaisim.estimate("best_rate", tmp_path, estimators=["ips"]).estimates["ips"]
    assert found["mean"] == pytest.approx(rewards.mean().item())

    data = stored_requests(str(tmp_path), simulator, type(env), env.settings)
    assert len(data.notes) == (version == 1)
    learner = untrained(ALGORITHMS["bc"], simulator, "listwise", env=given, data=str(tmp_path))
    batch = Batch.of(OfflineReader(data, learner, 0).collect(1))
    assert not within(batch.slate, seen_items(batch.observation)).any()
    plugin = untrained(OfFixedWidth, simulator, "listwise", env=given)
    batch = Batch.of(OfflineReader(data, plugin, 0).collect(1))
    assert batch.observation.shape[1] == batch.next_observation.shape[1] == 104


def test_a_masked_item_never_replaces_a_repeat(simulator):
    scores = [1.0] * 60 + [-float("inf")] * (simulator.n_items - 60)
    table = pd.DataFrame({"item_id": simulator.item_ids, "score": scores})
    shown = shown_by(table, simulator, "listwise", history="none").trajectories
    assert {*shown["item_id"]} == {*simulator.item_ids[:60]}
    assert not shown[shown.duplicated(PAIR)][list(simulator.behaviours)].any(axis=None)


@pytest.mark.parametrize(("task", "env"), [("retention", {}), ("session", {"repeats": "allowed"})])
def test_an_item_pays_again_in_a_later_session_or_where_repeats_are_allowed(simulator, task, env):
    scores = simulator.catalogue.item_counts
    env = kuaisim.make(task, simulator, users=16, action="slate", autoreset=False, **env)
    played = Trajectories.play(env, lambda seen: top_unseen(scores, env.with_session(seen), 6))
    assert played.to_frame().query("is_click == 1").duplicated(["episode", "item_id"]).any()


def test_a_restored_env_remembers_only_what_it_had_shown(simulator):
    env = kuaisim.make("listwise", simulator, users=2, action="hyper", requests=20)
    env.reset()
    action = torch.ones(2, 32)
    for _ in range(10):
        env.step(action)
    snapshot = env.snapshot()
    first = [env.step(action).slate for _ in range(9)]
    env.restore(snapshot)
    assert torch.equal(torch.cat(first), torch.cat([env.step(action).slate for _ in range(9)]))


@pytest.mark.parametrize("temper", [1, 7.5, 20])
@pytest.mark.parametrize("weight", [0.5, 1, 1.5])
def test_the_best_possible_session_is_as_long_as_the_env_allows_for(simulator, temper, weight):
    given = {"initial_temper": temper, "reward_weights": {"is_click": weight}, "slate_size": 50}
    env = kuaisim.make("session", simulator, users=1, **given)
    state, requests, leaves = env.leave_rule.start(torch.zeros(1)), 0, False
    while not leaves:
        state, leaves = env.leave_rule.step(state, torch.tensor([float(weight)]), None, None)
        requests += 1
    assert env.cohort.earlier.shape[1] == max(0, requests - 2) * 50


@pytest.mark.parametrize("history", ["logged", "none"])
@pytest.mark.parametrize("randomness", [{"epsilon": 0.3}, {"temperature": 0.5}])
def test_collected_sessions_keep_exact_propensities(simulator, tmp_path, randomness, history):
    env = LONG["session"] | {"history": history}
    kuaisim.collect("best_rate", simulator, "session", tmp_path, episodes=8, **randomness, **env)
    requests = Collected(tmp_path).part(0, simulator)
    assert requests.observation[:, REQUEST].max() > 11
    policy = resolve("best_rate", simulator, "session")
    target = CollectedTarget(policy, simulator, "session", env, Randomness(**randomness))
    assert target.weigh(requests).ratios == pytest.approx(1)


def test_a_catalogue_that_a_session_can_use_up_is_noted(simulator):
    with pytest.warns(ResultWarning, match="a session can show 600"):
        kuaisim.make("listwise", simulator, requests=100)
