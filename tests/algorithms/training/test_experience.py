"""The collector and the memories, for each kind of experience."""

import copy
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kuaisim
from kuaisim.algorithms.base import Algorithm, Decision
from kuaisim.algorithms.common.batch import Batch, concatenate
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.settings import AlgorithmSettings, ReplaySettings
from kuaisim.algorithms.training.buffers import ReplayBuffer, RolloutBuffer, RowPacking
from kuaisim.algorithms.training.collector import Collector
from kuaisim.simulator.observation import REQUEST
from tests.helpers import untrained

UNPACKED = SimpleNamespace(pack=dict, unpack=dict)


def collector_for(simulator, unit, task="session", **settings):
    class Counting(Algorithm):
        """Counts each user's requests in its exploration state."""

        action_kind, learns_from = "slate", unit

        def act(self, observation, exploration=None):
            count = exploration.state.setdefault("count", torch.zeros(len(observation)))
            count.add_(1).masked_fill_(exploration.starting, 0)
            slates = torch.randint(200, (len(observation), 6), generator=exploration.generator)
            return Decision(slates, {"count": count})

        make_optimizers = update = None

    algorithm = untrained(Counting, simulator, task, gamma=0.7, **settings)
    return Collector(kuaisim.make(task, simulator, users=5, action="slate"), algorithm, seed=0)


@pytest.mark.parametrize("unit", ["replay", "steps", "sessions", "episodes"])
def test_rows_follow_each_user_with_their_extras(simulator, unit):
    collector = collector_for(simulator, unit)
    batch = Batch.of(concatenate([collector.collect(7) for _ in range(8)]))
    follows = ~batch.first[1:]
    assert follows.float().mean() > 0.7
    assert torch.equal(batch.observation[1:][follows], batch.next_observation[:-1][follows])
    assert torch.equal(batch.extras["count"].int(), batch.observation[:, REQUEST])
    assert torch.equal(batch.discount, 0.7 * ~batch.terminated)
    starts_again = batch.observation[1:, REQUEST] == 0
    assert batch.terminated.any()
    assert not (starts_again & follows).any()
    if unit in ("sessions", "episodes"):
        assert torch.equal(batch.first, batch.observation[:, REQUEST] == 0)
        assert torch.equal(batch.terminated, batch.first.roll(-1))
    else:
        assert len(batch) == 5 * 7 * 8


@pytest.mark.parametrize(("unit", "longest"), [("sessions", 5), ("episodes", 30)])
def test_sessions_and_episodes_differ_in_the_retention_task(simulator, unit, longest):
    batch = Batch.of(collector_for(simulator, unit, "retention").collect(33))
    assert batch.sums_ahead(torch.ones(len(batch)), 1).max() == longest
    assert batch.discount[~batch.session_end].unique().tolist() == [1]
    assert batch.discount[batch.session_end].unique().tolist() == pytest.approx([0, 0.7])


def test_an_algorithms_reward_weights_change_its_rewards_and_not_the_users(simulator):
    plain, reweighted = (
        Batch.of(collector_for(simulator, "steps", reward=weights).collect(30))
        for weights in (None, {"long_view": 2})
    )
    assert torch.equal(reweighted.next_observation, plain.next_observation)
    assert torch.equal(reweighted.terminated, plain.terminated)
    torch.testing.assert_close(reweighted.reward, 2 * reweighted.feedback[..., 1].mean(1))


def test_a_restored_collector_continues_the_same(simulator):
    collector, other = (collector_for(simulator, "sessions") for _ in range(2))
    collector.collect(17)
    snapshot, expected = collector.snapshot(), collector.collect(20)
    other.restore(snapshot)
    torch.testing.assert_close(other.collect(20), expected, atol=0, rtol=0)


@pytest.mark.parametrize("added", [0, 12, 30, 47])
def test_a_restored_replay_continues_the_same(added):
    def rows(start, stop):
        numbers = torch.arange(start, stop)
        return {"reward": numbers, "first": numbers < 0}

    settings = ReplaySettings(users=4, batch_size=20, replay_size=30, warmup=0)
    buffer, other = ReplayBuffer(settings, UNPACKED, 0), ReplayBuffer(settings, UNPACKED, 1)
    if added:
        buffer.add(rows(0, added))
        buffer.train_batch(1)
    snapshot = copy.deepcopy(buffer.snapshot())
    buffer.add(rows(100, 109))
    other.restore(snapshot)
    other.add(rows(100, 109))
    torch.testing.assert_close(other.train_batch(1).shards, buffer.train_batch(1).shards)


def test_rollout_rows_are_served_once_and_sessions_stay_whole(simulator):
    collector, buffer = (
        collector_for(simulator, "sessions"),
        RolloutBuffer(AlgorithmSettings(batch_size=30)),
    )
    buffer.add(collector.collect(3))
    assert buffer.train_batch(3) is None
    buffer.add(columns := collector.collect(30))
    shards = buffer.train_batch(3).shards
    assert all(shard["first"][0] and shard["terminated"][-1] for shard in shards)
    assert torch.equal(concatenate(shards)["observation"], columns["observation"])
    assert buffer.train_batch(3) is None


@given(st.lists(st.integers(1, 50), min_size=1), st.sampled_from([0.25, 1, 2]), st.integers(1, 3))
def test_replay_serves_the_latest_rows_at_its_ratio(sizes, ratio, learners):
    settings = ReplaySettings(
        users=4, batch_size=6, replay_size=30, warmup=8, updates_per_step=ratio
    )
    buffer, added, updates = (
        ReplayBuffer(settings, UNPACKED, 0),
        0,
        0,
    )
    for size in sizes:
        numbers = torch.arange(added, added := added + size)
        buffer.add({"reward": numbers, "twice": 2 * numbers, "first": numbers < 0})
        if train_batch := buffer.train_batch(learners):
            updates += train_batch.updates
            assert [len(s["reward"]) for s in train_batch.shards] == [
                6 * train_batch.updates // learners
            ] * learners
            rows = concatenate(train_batch.shards)
            assert max(0, added - 30) <= rows["reward"].min() <= rows["reward"].max() < added
            assert torch.equal(rows["twice"], 2 * rows["reward"])
    assert updates == max(0, int((added - 8) / 4 * ratio))


@pytest.mark.parametrize(("name", "task"), [("ddpg", "session"), ("td3", "retention")])
def test_packed_rows_lose_nothing_and_take_under_half_the_room(simulator, name, task):
    algorithm = untrained(ALGORITHMS[name], simulator, task)
    env = kuaisim.make(task, simulator, users=8, action=algorithm.problem.action)
    columns, packing = Collector(env, algorithm, 0).collect(40), RowPacking(simulator.catalogue)
    packed = packing.pack(columns)
    torch.testing.assert_close(packing.unpack(packed), columns, rtol=0, atol=0)
    assert sum(it.nbytes for it in packed.values()) < sum(it.nbytes for it in columns.values()) / 2
