"""The multi-agent env, under RLlib's built-in PPO, runner and networks."""

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.env_context import EnvContext
from ray.rllib.utils.pre_checks.env import check_multiagent_environments

import kuaisim
from kuaisim.envs.adapters.rllib import CohortEnv
from kuaisim.envs.features import Features
from kuaisim.envs.metrics import lift
from kuaisim.envs.registry import TASKS

SHORTER = {"retention": {"requests": 1, "lambda_": 3}}
"""So that a few thousand steps are enough to learn from."""


def test_agents_leave_one_by_one_as_in_the_batched_env(simulator):
    env = CohortEnv("session", {"simulator": simulator, "users": 12, "observation": "ids"})
    batched = kuaisim.make("session", simulator, users=12, seed=5, action="hyper", autoreset=False)
    seen, _ = env.reset(seed=5)
    assert np.array_equal(list(seen.values()), batched.reset())
    actions, sizes = np.random.default_rng(0).uniform(-1, 1, (12, 32)).astype(np.float32), set()
    acting = list(env.agents)
    while acting:
        rows = [int(agent.removeprefix("user_")) for agent in acting]
        seen, rewards, terminated, _, _ = env.step(dict(zip(acting, actions[rows], strict=True)))
        step = batched.step(actions)
        assert list(seen) == env.agents == acting
        assert np.array_equal(list(seen.values()), step.observation[rows])
        assert list(rewards.values()) == step.reward[rows].tolist()
        acting = [agent for agent in acting if not terminated[agent]]
        assert terminated["__all__"] == (not acting)
        sizes.add(len(acting))
    assert len(sizes) > 2


@pytest.mark.parametrize(
    ("task", "settings"),
    [("session", {"initial_temper": 1}), ("retention", {"requests": 1, "sessions": 1})],
)
def test_rllibs_check_passes_when_users_leave_at_once(simulator, task, settings):
    env = CohortEnv(task, {"simulator": simulator, **settings})
    check_multiagent_environments(env)
    env.reset()
    *_, terminated, cut, _ = env.step({a: env.action_spaces[a].sample() for a in env.agents})
    assert terminated["__all__"] or cut["__all__"]


def test_runners_with_one_seed_meet_different_users(simulator):
    def first(worker):
        config = EnvContext({"simulator": simulator, "seed": 0}, worker_index=worker)
        return np.array(list(CohortEnv("session", config).reset()[0].values()))

    assert np.array_equal(first(1), first(1))
    assert not np.array_equal(first(1), first(2))


def test_a_missing_action_is_named(simulator):
    env = CohortEnv("session", {"simulator": simulator, "users": 2})
    env.reset()
    with pytest.raises(kuaisim.InputError, match=r"user_1 needs an action of shape \(32,\)"):
        env.step({"user_0": np.zeros(32)})


def stock_ppo(simulator_folder, task, policies, mapping):
    kuaisim.register_rllib()
    env = {"simulator": str(simulator_folder), **SHORTER.get(task.name, {})}
    return (
        PPOConfig()
        .environment(task.env_id, env_config=env)
        .env_runners(num_env_runners=0, batch_mode="complete_episodes")
        .multi_agent(policies=policies, policy_mapping_fn=mapping, count_steps_by="agent_steps")
        .training(
            train_batch_size_per_learner=2000, minibatch_size=256, num_epochs=4, lr=1e-3, gamma=0.5
        )
        .debugging(seed=0)
        .build_algo()
    )


def lift_over_random(module, simulator, task):
    features = Features(simulator.catalogue, slate_size=6)

    def act(observation):
        outputs = module.forward_inference({"obs": features(observation)})
        return outputs["action_dist_inputs"].chunk(2, 1)[0].clamp(-1, 1)

    given = {"users": 512, **SHORTER.get(task.name, {})}
    learned = kuaisim.evaluate(act, simulator, task.name, action=task.vector_action, **given)
    random = kuaisim.evaluate("random", simulator, task.name, **given)
    return lift(learned.per_user, random.per_user)[task.primary_metric]


@pytest.mark.parametrize(
    ("name", "policies", "margin"),
    [
        ("session", ["shared"], 1),
        ("session", ["a", "b"], 1),
        ("listwise", ["shared"], 0.1),
        ("retention", ["shared"], 0.1),
    ],
)
@pytest.mark.learning
def test_stock_ppo_learns_to_beat_random(
    shared_ray, simulator, simulator_folder, name, policies, margin
):
    def mapping(agent, episode, **kwargs):
        return policies[int(agent.removeprefix("user_")) % len(policies)]

    task = TASKS[name]
    ppo = stock_ppo(simulator_folder, task, set(policies), mapping)
    try:
        for _ in range(8):
            ppo.train()
        for policy in policies:
            gain = lift_over_random(ppo.get_module(policy), simulator, task)
            assert (-gain["high"] if task.lower_is_better else gain["low"]) > margin
    finally:
        ppo.stop()
        torch.use_deterministic_algorithms(False)  # RLlib's seed turned this on for the process.
