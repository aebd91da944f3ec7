"""The learner builds the right problem, and checks what a plug-in's `update` returns."""

import pytest
import torch
from gymnasium import spaces

import kuaisim
from kuaisim.algorithms.ddpg import DDPG
from kuaisim.algorithms.rllib.env_runner import to_rllib
from kuaisim.algorithms.rllib.learner import REPORTED, AlgorithmSpec
from kuaisim.algorithms.rllib.runners_and_learners import SeparateRunnersAlgorithm
from kuaisim.algorithms.training.collector import Collector
from tests.helpers import unreported


def config_for(simulator, kind=DDPG):
    spec = AlgorithmSpec.of(kind, kind.settings_for("session", {}), simulator, "session", {}, 0)
    return SeparateRunnersAlgorithm.get_default_config().problem(spec)


def learner_and_batch(config, simulator):
    learner = config.build_learner(spaces={"default_policy": (spaces.Box(-1, 1),) * 2})
    env = kuaisim.make("session", simulator, users=8, action="hyper")
    return learner, to_rllib(Collector(env, learner.algorithm, 0).collect(4))


def test_the_problem_has_the_simulators_preset_when_the_env_names_none(dataset, truth):
    paper = unreported(dataset, preset="paper", settings={"epochs": 1})
    assert config_for(truth).algorithm_spec.problem.skips_history
    assert not config_for(paper).algorithm_spec.problem.skips_history


def reported_by_a_plugin(simulator, result):
    class Mine(DDPG):
        def update(self, batch):
            return result

    learner, batch = learner_and_batch(config_for(simulator, Mine), simulator)
    return learner.update(batch=batch).get(REPORTED, {})


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "None"),
        (0.5, "a value of type float"),
        ({"loss": None}, "None for 'loss'"),
        ({"phase": "warm"}, "'warm' for 'phase'"),
        ({"loss": torch.zeros(3)}, r"an array of shape \(3,\) for 'loss'"),
    ],
)
def test_an_update_that_returns_no_numbers_is_named(truth, result, message):
    with pytest.raises(kuaisim.InputError, match=rf"Mine\.update returned {message}\. It must"):
        reported_by_a_plugin(truth, result)


def test_any_name_and_any_kind_of_number_pass_through_the_learner(truth):
    reported = reported_by_a_plugin(truth, {"ndcg@10": torch.tensor(0.5), "a/b c": 2})
    assert {name: value.peek() for name, value in reported.items()} == {"ndcg@10": 0.5, "a/b c": 2}
    assert reported_by_a_plugin(truth, {}) == {}
