"""The fast path, on a real Ray."""

from contextlib import contextmanager

import pytest
import torch
from ray import cloudpickle

from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.rllib.algorithm import ColumnarAlgorithm
from kuaisim.algorithms.rllib.learner import REPORTED
from tests.helpers import BASELINES

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("ray_running")]


@contextmanager
def training(simulator, runners=0, learners=0, seed=0, name="ddpg", task="session"):
    kind, small = ALGORITHMS[name], {"users": 16, "batch_size": 32}
    if kind.learns_from == "replay":
        small |= {"warmup": 128, "replay_size": 600}
    config = ColumnarAlgorithm.get_default_config().workers(runners, learners, 0)
    settings = kind.settings_for(task, small)
    algorithm = config.problem(kind, settings, simulator, task, {}, seed).build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()


def weights_after(algorithm, iterations):
    for _ in range(iterations):
        algorithm.train()
    return {name: tensor.clone() for name, tensor in algorithm.acting.state_dict().items()}


def equal(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


def test_it_counts_user_steps_and_reports_losses(simulator):
    with training(simulator) as algorithm:
        results = [algorithm.train() for _ in range(3)]
        assert results[-1]["num_env_steps_sampled_lifetime"] == algorithm.user_steps == 3 * 8 * 16
        assert results[-1]["learners"][REPORTED]["critic_loss"] > 0
        assert not hasattr(algorithm.acting, "critic")


def test_a_seed_gives_the_same_weights_locally_and_remotely(simulator):
    runs = []
    for arguments in ({}, {"runners": 1, "learners": 1}, {"seed": 1}):
        with training(simulator, **arguments) as algorithm:
            runs.append(weights_after(algorithm, 6))
    assert equal(runs[0], runs[1])
    assert not equal(runs[0], runs[2])


@pytest.mark.parametrize(("name", "task"), BASELINES)
def test_a_checkpoint_continues_bit_for_bit(simulator, name, task):
    with training(simulator, name=name, task=task) as algorithm:
        halfway = weights_after(algorithm, 6)
        saved = cloudpickle.dumps(algorithm.get_state())
        unbroken, averaged = weights_after(algorithm, 4), algorithm.policy_weights
    with training(simulator, name=name, task=task) as algorithm:
        algorithm.set_state(cloudpickle.loads(saved))
        assert equal(weights_after(algorithm, 0), halfway)
        assert equal(weights_after(algorithm, 4), unbroken)
        assert equal(algorithm.policy_weights, averaged)
        assert not equal(averaged, unbroken)
        assert algorithm.user_steps == 10 * algorithm.acting.settings.steps_per_sync * 16


# One for each way of stepping: replay, whole episodes, and each of RLlib's own learners.
@pytest.mark.parametrize(
    "name",
    ["rlur", "ppo", *(pytest.param(name, marks=pytest.mark.slow) for name in ("cem", "sac"))],
)
def test_two_learners_stay_identical(simulator, name):
    with training(simulator, learners=2, name=name, task="retention") as algorithm:
        assert not equal(weights_after(algorithm, 0), weights_after(algorithm, 5))
        states = algorithm.learner_group.foreach_learner(lambda it: it.algorithm.state_dict())
        first, second = (result.get() for result in states)
        assert equal(first, second)


def test_runners_have_their_own_users(simulator):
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
    config = ColumnarAlgorithm.get_default_config().workers(*workers)
    request = ColumnarAlgorithm.default_resource_request(config.to_dict())
    assert request.required_resources == pytest.approx(needed, abs=0.01)
    assert request.required_resources["CPU"] <= needed["CPU"]
    assert not request.head_bundle_is_empty
