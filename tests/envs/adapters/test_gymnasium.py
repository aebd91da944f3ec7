import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import kuaisim
from kuaisim.envs.registry import TASKS

IDS = [(task.env_id, action) for task in TASKS.values() for action in task.action_kinds]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("env_id", "action"), IDS)
@pytest.mark.parametrize("observation", ["features", "ids"])
def test_check_env(simulator_folder, env_id, action, observation):
    env = gymnasium.make(env_id, simulator=simulator_folder, action=action, observation=observation)
    check_env(env.unwrapped)
    env.reset(seed=0)
    for _ in range(100):
        seen, _, terminated, truncated, _ = env.step(env.action_space.sample())
        assert seen in env.observation_space
        if terminated:
            break
    assert terminated
    assert not truncated


@pytest.mark.parametrize("task", TASKS.values())
def test_the_adapters_match_the_batched_env(simulator, task):
    arguments = {"simulator": simulator, "observation": "ids", "rho": 0.5}
    vector = gymnasium.make_vec(task.env_id, 5, **arguments)
    single = gymnasium.make(task.env_id, **arguments)
    batched = kuaisim.make(
        task.name, simulator, users=5, seed=4, action=task.vector_action, rho=0.5
    )
    first = batched.reset().numpy()
    assert np.array_equal(vector.reset(seed=4)[0], first)
    assert np.array_equal(single.reset(seed=4)[0], first[0])
    vector.action_space.seed(0)
    single_done, finished = False, 0
    for _ in range(30):
        actions = vector.action_space.sample()
        step, (seen, reward, terminated, _, info) = batched.step(actions), vector.step(actions)
        assert seen in vector.observation_space
        assert np.array_equal(seen, step.observation)
        assert np.array_equal(reward, step.reward)
        assert np.array_equal(terminated, step.terminated)
        if terminated.any():
            assert np.array_equal(info["final_obs"], step.final_observation)
            assert np.array_equal(info["_final_obs"], terminated)
            finished += terminated.sum()
        if not single_done:
            seen, reward, single_done, _, _ = single.step(actions[0])
            assert np.array_equal(seen, step.final_observation[0])
            assert (reward, single_done) == (step.reward[0], step.terminated[0])
    assert single_done
    assert finished >= 5


def test_gymnasiums_vector_statistics_are_whole_sessions(simulator):
    env = gymnasium.make_vec("KuaiSim/Session-v0", 8, simulator=simulator)
    env = gymnasium.wrappers.vector.RecordEpisodeStatistics(env)
    env.reset(seed=0)
    for _ in range(19):
        env.step(env.action_space.sample())
    assert len(env.length_queue) == 8
    assert min(env.length_queue) >= 10


def test_unseeded_envs_differ(simulator):
    envs = [gymnasium.make_vec("KuaiSim/Session-v0", 8, simulator=simulator) for _ in range(2)]
    assert not np.array_equal(envs[0].reset()[0], envs[1].reset()[0])


def test_a_missing_simulator_is_named():
    with pytest.raises(kuaisim.InputError, match="no simulator was given"):
        gymnasium.make("KuaiSim/Session-v0")


def test_the_id_alone_finds_the_package_and_needs_no_ray(simulator_folder):
    script = f"""
import sys, gymnasium
gymnasium.make("kuaisim:KuaiSim/Session-v0", simulator={str(simulator_folder)!r}).reset()
import kuaisim
kuaisim.evaluate("random", {str(simulator_folder)!r}, "session", users=8)
print({{"ray", "mlflow"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
