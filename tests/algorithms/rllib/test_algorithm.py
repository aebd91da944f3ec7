"""Training through RLlib, on a running Ray."""

from contextlib import contextmanager

import pytest
import torch
from gymnasium.spaces import Discrete
from ray import cloudpickle

from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.rllib.data_parallel import DataParallelAlgorithm
from kuaisim.algorithms.rllib.learner import REPORTED, AlgorithmSpec
from kuaisim.algorithms.rllib.runners_and_learners import SeparateRunnersAlgorithm
from kuaisim.algorithms.training.trainer import make_trainer
from tests.helpers import ONLINE_BASELINES

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("shared_ray")]


@contextmanager
def training(
    simulator, runners=0, learners=0, seed=0, name="ddpg", task="session", options=None, **given
):
    kind, small = ALGORITHMS[name], {"users": 16, "batch_size": 32}
    if name == "ddpg":
        small["steps_per_sync"] = 8
    if kind.learns_from == "replay":
        small |= {"warmup": 128, "replay_size": 600}
    config = SeparateRunnersAlgorithm.get_default_config().processes(runners, learners, 0)
    workers = given.pop("workers", 0)
    if workers:
        config = DataParallelAlgorithm.get_default_config().data_parallel(workers)
    config.update_from_dict(options or {})
    env = given.pop("env", {})
    settings = kind.settings_for(task, small | given)
    spec = AlgorithmSpec.of(kind, settings, simulator, task, env, seed)
    algorithm = config.problem(spec).build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()


def weights_after(algorithm, iterations):
    for _ in range(iterations):
        algorithm.train()
    weights = algorithm.acting.state_dict()
    if isinstance(algorithm, DataParallelAlgorithm):
        weights = algorithm._on_learners(lambda learner: learner.algorithm.acting_weights())[0]
    return {name: tensor.clone() for name, tensor in weights.items()}


def equal(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


def test_it_counts_user_steps_and_reports_losses(simulator):
    with training(simulator) as algorithm:
        results = [algorithm.train() for _ in range(3)]
        assert results[-1]["num_env_steps_sampled_lifetime"] == algorithm.user_steps == 3 * 8 * 16
        assert results[-1]["learners"][REPORTED]["critic_loss"] > 0
        assert not hasattr(algorithm.acting, "critic")


def test_a_checkpoint_holds_only_the_filled_rows_of_the_replay(simulator):
    sizes = []
    for capacity in (600, 60_000):
        with training(simulator, replay_size=capacity) as algorithm:
            weights_after(algorithm, 2)
            sizes.append(len(cloudpickle.dumps(algorithm.get_state())))
    assert sizes[1] == pytest.approx(sizes[0], rel=0.01)


@pytest.mark.every_commit
def test_a_seed_gives_the_same_weights_locally_and_remotely(simulator):
    runs = []
    for arguments in ({}, {"runners": 1, "learners": 1}, {"seed": 1}, {"workers": 1}):
        with training(simulator, **arguments) as algorithm:
            runs.append(weights_after(algorithm, 6))
    assert equal(runs[0], runs[1])
    assert equal(runs[0], runs[3])
    assert not equal(runs[0], runs[2])
    without_ray = make_trainer(ALGORITHMS["ddpg"], algorithm.acting.settings, simulator, "session")
    without_ray.train(6)
    assert equal(runs[0], without_ray.algorithm.state_dict())


@pytest.mark.parametrize(
    "given",
    [
        *({"name": name, "task": task, "workers": 1} for name, task in ONLINE_BASELINES),
        {
            "name": "slot_ppo",
            "env": {"scenario": ["boredom", "clickbait"], "leave": "probabilistic"},
            "workers": 1,
        },
        {"name": "ppo", "task": "retention", "env": {"scenario": "habit"}},
        {"name": "td3"},
        {"name": "a2c", "runners": 1, "options": {"overlap": True}},
        {"name": "td3", "workers": 2},
        {"name": "cql", "workers": 2},
    ],
    ids=str,
)
def test_a_checkpoint_continues_bit_for_bit(simulator, given):
    with training(simulator, **given) as algorithm:
        halfway = weights_after(algorithm, 6)
        saved = cloudpickle.dumps(algorithm.get_state())
        unbroken, averaged = weights_after(algorithm, 4), algorithm.policy_weights
    with training(simulator, **given) as algorithm:
        algorithm.set_state(cloudpickle.loads(saved))
        assert equal(weights_after(algorithm, 0), halfway)
        assert equal(weights_after(algorithm, 4), unbroken)
        assert equal(algorithm.policy_weights, averaged)
        assert not equal(averaged, unbroken)
        steps = algorithm.acting.settings.steps_per_sync * given.get("workers", 1)
        assert algorithm.user_steps == 10 * steps * 16


def test_a_remote_runner_continues_a_local_ones_checkpoint(simulator):
    with training(simulator) as algorithm:
        weights_after(algorithm, 3)
        saved, unbroken = cloudpickle.dumps(algorithm.get_state()), weights_after(algorithm, 3)
    with training(simulator, runners=1) as algorithm:
        algorithm.set_state(cloudpickle.loads(saved))
        assert equal(weights_after(algorithm, 3), unbroken)


def test_overlapping_runners_act_with_weights_that_are_one_iteration_old(simulator):
    with training(simulator, name="a2c") as algorithm:
        start, first, second = (weights_after(algorithm, steps) for steps in (0, 1, 1))
    with training(simulator, name="a2c", runners=1, options={"overlap": True}) as algorithm:
        assert equal(weights_after(algorithm, 1), start)
        assert equal(weights_after(algorithm, 1), first)
        assert not equal(weights_after(algorithm, 1), second)


def test_one_workers_error_is_raised_while_the_other_waits_for_it(simulator):
    def fail_or_wait(worker):
        return 1 / 0 if worker.rank else worker.iterate(5)

    with training(simulator, workers=2) as algorithm, pytest.raises(ZeroDivisionError):
        algorithm._on_learners(fail_or_wait)


def test_two_workers_of_each_learner_have_their_own_users_and_the_same_weights(simulator):
    """One pair of workers trains each learner in turn, since starting a pair takes long."""

    def train_each(worker):
        found, config = {}, worker.config
        for name, task in (pair for pair in ONLINE_BASELINES if pair[0] != "cem"):
            kind = ALGORITHMS[name]
            small = {"users": 8, "batch_size": 32} | (
                {"warmup": 0} if kind.learns_from == "replay" else {}
            )
            settings, here = kind.settings_for(task, small), config.algorithm_spec.simulator
            own = config.copy(copy_frozen=False).problem(
                AlgorithmSpec.of(kind, settings, here, task, {}, 0)
            )
            spaces = {"default_policy": (Discrete(1), Discrete(1))}
            other = type(worker)(
                config=own, module_spec=own.get_multi_rl_module_spec(spaces=spaces)
            )
            other.build()
            reported = other.iterate(12)
            users = other.trainer.collector.env.cohort.observation[:, 0].tolist()
            found[name, task] = other.algorithm.state_dict(), users, reported
        return found

    with training(simulator, workers=2) as algorithm:
        first, second = algorithm._on_learners(train_each)
    for key, (weights, users, reported) in first.items():
        assert reported, key
        assert equal(weights, second[key][0]), key
        assert users != second[key][1], key


# RLUR delays its actor's steps, PPO takes many steps in an update, and SAC has three optimizers.
@pytest.mark.parametrize("name", ["rlur", "ppo", "sac"])
def test_two_learners_stay_identical(simulator, name):
    with training(simulator, learners=2, name=name, task="retention") as algorithm:
        assert not equal(weights_after(algorithm, 0), weights_after(algorithm, 5))
        states = algorithm.learner_group.foreach_learner(
            lambda learner: learner.algorithm.state_dict()
        )
        first, second = (result.get() for result in states)
        assert equal(first, second)


def test_two_cem_learners_choose_the_elites_that_one_does(simulator):
    with training(simulator, name="cem", task="retention") as algorithm:
        start, alone = weights_after(algorithm, 0), weights_after(algorithm, 8)
    assert not equal(start, alone)
    with training(simulator, learners=2, name="cem", task="retention") as algorithm:
        weights_after(algorithm, 8)
        states = algorithm.learner_group.foreach_learner(
            lambda learner: learner.algorithm.state_dict()
        )
        assert [equal(alone, result.get()) for result in states] == [True, True]


def test_runners_have_different_users(simulator):
    with training(simulator, runners=2) as algorithm:
        first, second = algorithm.env_runner_group.foreach_env_runner(
            lambda runner: runner.collector.env.cohort.observation[:, 0].tolist(),
            local_env_runner=False,
        )
        assert first != second
        algorithm.train()
        assert algorithm.user_steps == 2 * 8 * 16


@pytest.mark.parametrize(
    ("workers", "needed"),
    [
        ((0, 0, 0), {"CPU": 1}),
        ((2, 0, 0), {"CPU": 2}),
        ((1, 1, 0), {"CPU": 2}),
        ((0, 0, 0.25), {"CPU": 1, "GPU": 0.25}),
        ((3, 2, 1), {"CPU": 3, "GPU": 2}),
    ],
)
def test_what_a_trial_asks_for(workers, needed):
    config = SeparateRunnersAlgorithm.get_default_config().processes(*workers)
    request = SeparateRunnersAlgorithm.default_resource_request(config.to_dict())
    assert request.required_resources == pytest.approx(needed, abs=0.01)
    assert request.required_resources["CPU"] <= needed["CPU"]
    assert not request.head_bundle_is_empty
