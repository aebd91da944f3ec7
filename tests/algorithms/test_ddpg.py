"""DDPG on tasks with a known optimum, without Ray."""

from dataclasses import replace

import pytest
import torch

import kuaisim
from kuaisim.algorithms.base import Problem
from kuaisim.algorithms.batch import Batch
from kuaisim.algorithms.collector import Collector
from kuaisim.algorithms.ddpg import DDPG, DDPGSettings
from kuaisim.envs.metrics import lift
from kuaisim.envs.observation import REQUEST
from kuaisim.envs.session import SessionEnv, SessionSettings
from kuaisim.envs.task import Outcome
from kuaisim.simulator.simulator import Simulator
from tests.helpers import train_without_ray


class DelayedReward(SessionEnv):
    """Two requests. In the first, bait pays 0.3 at once, and other items pay 1 in the second."""

    def step(self, action):
        self.slates = self.actions.slates(action, self.cohort.observation)
        return super().step(action)

    def _settle(self, l_reward, feedback):
        second = self.cohort.observation[:, REQUEST] == 1
        bait = is_bait(self.slates).float().mean(1)
        reward = torch.where(second, self._memory.float(), 0.3 * bait)
        self._memory = 1 - bait.double()
        return Outcome(reward, second, second, torch.zeros(self.users, dtype=torch.int64))


def is_bait(items):
    return items % 2 == 0


@pytest.fixture(scope="module")
def planted(truth):
    """Users with no history, and items whose first coordinate says whether they are bait."""
    vectors = 0.1 * truth.catalogue.item_vectors
    vectors[:, 0] = is_bait(torch.arange(truth.n_items)) * 2.0 - 1
    catalogue = replace(truth.catalogue, item_vectors=vectors)
    return Simulator.assemble(
        "planted", catalogue, truth.histories.select(slice(0)), truth.model, {}
    )


@pytest.mark.parametrize(("gamma", "bait_share"), [(0.9, 0), (0, 1)])
@pytest.mark.parametrize("seed", [0, 1])
def test_it_waits_for_a_delayed_reward_unless_it_is_myopic(planted, gamma, bait_share, seed):
    env = DelayedReward(
        planted, SessionSettings(), users=64, seed=seed, action="hyper", autoreset=True
    )
    ddpg = train_without_ray(
        DDPG, env, 25_000, seed, gamma=gamma, batch_size=128, tau=0.05, noise=0.3
    )
    observation = env.reset()
    action = ddpg.act(observation).action
    assert is_bait(env.step(action).slate).float().mean() == pytest.approx(bait_share, abs=0.05)
    value = ddpg.critic(ddpg.encoder(observation), action).mean().item()
    assert value == pytest.approx(0.3 if bait_share else gamma, abs=0.15)


def test_it_learns_personal_tastes_past_best_rate(truth):
    env = kuaisim.make("session", truth, action="hyper")
    ddpg = train_without_ray(DDPG, env, 200_000)
    learned = kuaisim.evaluate(lambda seen: ddpg.act(seen).action, truth, "session", action="hyper")
    best_rate = kuaisim.evaluate("best_rate", truth, "session")
    assert lift(learned.per_user, best_rate.per_user)["session/total_reward"]["low"] > 0


def test_the_actors_loss_moves_only_the_actor(truth):
    def weights_after_an_update(actor_lr):
        ddpg = DDPG.build(DDPGSettings(actor_lr=actor_lr), Problem(truth.catalogue, 6), 0)
        env = kuaisim.make("session", truth, users=16, action="hyper")
        ddpg.for_learning(0).update(Batch.of(Collector(env, ddpg, 0).collect(4)))
        return ddpg.state_dict()

    slow, fast = weights_after_an_update(1e-9), weights_after_an_update(0.1)
    moved = {name.rsplit(".layers")[0] for name in slow if not torch.equal(slow[name], fast[name])}
    assert moved == {"actor", "targets.actor"}
