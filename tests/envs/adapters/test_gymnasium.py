import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector as wrappers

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
        seen, _, terminated, truncated, info = env.step(env.action_space.sample())
        assert info["session_end"] is True or info["session_end"] is False
        assert seen in env.observation_space
        if terminated:
            break
    assert terminated
    assert not truncated


@pytest.mark.parametrize("task", TASKS.values())
def test_the_adapters_match_the_batched_env(simulator, task):
    arguments = {"simulator": simulator, "observation": "ids", "rho": 0.5}
    vector = gymnasium.make_vec(task.env_id, 5, autoreset_mode="SameStep", **arguments)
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


def test_recorded_returns_and_lengths_are_those_of_whole_episodes(simulator):
    env = gymnasium.make_vec("KuaiSim/Listwise-v0", 8, simulator=simulator)
    env = wrappers.RecordEpisodeStatistics(env)
    env.reset(seed=0)
    env.action_space.seed(0)
    total = sum(env.step(env.action_space.sample())[1].sum() for _ in range(30))
    assert set(env.length_queue) == {5}
    assert sum(env.return_queue) == pytest.approx(total)


@pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("Listwise", {"requests": 1}),
        ("Session", {"initial_temper": 3, "scenario": "boredom"}),
        ("Retention", {"sessions": 2, "requests": 2}),
    ],
)
def test_the_vector_env_equals_gymnasiums_own_over_single_envs(simulator, task, settings, mode):
    given = {"id": f"KuaiSim/{task}-v0", "num_envs": 3, "simulator": simulator, **settings}
    given["observation"] = "ids"
    ours = gymnasium.make_vec(**given, autoreset_mode=mode)
    theirs = gymnasium.make_vec(
        **given, vectorization_mode="sync", vector_kwargs={"autoreset_mode": mode}
    )

    def reset(seed=None, **options):
        seen = [env.reset(seed=seed, options=dict(options))[0] for env in (ours, theirs)]
        assert np.array_equal(*seen)

    reset([7, 3, 7])
    ours.action_space.seed(0)
    finished = 0
    for number in range(24):
        actions = ours.action_space.sample()
        (*results, info), (*expected, their_info) = ours.step(actions), theirs.step(actions)
        for pair in zip(results, expected, strict=True):
            assert np.array_equal(*pair)
        done = results[2] | results[3]
        finished += done.sum()
        if mode == AutoresetMode.SAME_STEP and done.any():
            assert np.array_equal(info["final_obs"][done], np.stack(their_info["final_obs"][done]))
        elif mode != AutoresetMode.SAME_STEP and "slate" in their_info:
            assert all(np.array_equal(info[key], their_info[key]) for key in ("slate", "_slate"))
        if mode == AutoresetMode.DISABLED and done.any():
            reset(reset_mask=done)
        if number in (8, 15):
            reset([None, 5, 6] if number == 8 else None, reset_mask=np.array([True, True, False]))
    assert finished >= 3


def test_a_partial_reset_leaves_the_other_envs_and_their_statistics_alone(simulator):
    envs = [gymnasium.make_vec("KuaiSim/Listwise-v0", 2, simulator=simulator) for _ in range(2)]
    plain, reset = map(wrappers.RecordEpisodeStatistics, envs)
    plain.reset(seed=1), reset.reset(seed=1)
    for number in range(5):
        if number == 2:
            reset.reset(options={"reset_mask": np.array([True, False])})
        actions = plain.action_space.sample()
        (seen, *_, info), (same, *_, same_info) = plain.step(actions), reset.step(actions)
        assert np.array_equal(seen[1], same[1])
    assert same_info["episode"]["l"].tolist() == [0, 5]
    assert same_info["episode"]["r"][1] == info["episode"]["r"][1]


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.NormalizeObservation,
        wrappers.NormalizeReward,
        wrappers.FlattenObservation,
        wrappers.ClipAction,
        wrappers.DictInfoToList,
        lambda env: wrappers.RescaleObservation(env, 0.0, 1.0),
        lambda env: wrappers.DtypeObservation(env, np.float64),
        lambda env: wrappers.RescaleAction(env, 0.0, 1.0),
        lambda env: wrappers.ClipReward(env, 0, 1),
    ],
)
def test_gymnasiums_vector_wrappers_run_across_episodes(simulator, wrap):
    env = wrap(gymnasium.make_vec("KuaiSim/Listwise-v0", 3, simulator=simulator, requests=2))
    env.reset(seed=[1, 2, 3])
    steps = [env.step(env.action_space.sample()) for _ in range(5)]
    assert [step[2].all() for step in steps] == [False, True, False, False, True]
    assert np.isfinite([step[0] for step in steps]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": [1, 2]}, "2 seeds for 3 envs"),
        ({"seed": [1, 2, -3]}, "seed"),
        ({"options": {"reset_mask": np.array([0, 2])}}, "must be 3 booleans"),
        ({"options": {"reset_mask": np.array([True, False, True])}}, "the first reset"),
    ],
)
def test_a_bad_reset_is_refused(simulator, arguments, message):
    with pytest.raises(kuaisim.InputError, match=message):
        gymnasium.make_vec("KuaiSim/Session-v0", 3, simulator=simulator).reset(**arguments)


def test_without_autoreset_a_finished_env_must_be_reset(simulator):
    given = {"simulator": simulator, "requests": 1, "autoreset_mode": "Disabled"}
    env = gymnasium.make_vec("KuaiSim/Listwise-v0", 2, **given)
    env.reset()
    env.step(env.action_space.sample())
    with pytest.raises(kuaisim.InputError, match="reset_mask"):
        env.step(env.action_space.sample())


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
