"""RLlib's options are honoured or refused, and so is what a plug-in's `update` returns."""

import pytest
import torch
from gymnasium import spaces
from ray.rllib.callbacks.callbacks import RLlibCallback
from torch.nn.utils import parameters_to_vector

import kuaisim
from kuaisim.algorithms.common.networks import parameters_of
from kuaisim.algorithms.ddpg import DDPG
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.rllib.env_runner import to_rllib
from kuaisim.algorithms.rllib.learner import REPORTED
from kuaisim.algorithms.rllib.runners_and_learners import ColumnarAlgorithm
from kuaisim.algorithms.training.collector import Collector
from tests.helpers import unreported


def config_for(simulator, kind=DDPG, task="session", **earlier):
    settings = kind.settings_for(task, {})
    config = ColumnarAlgorithm.get_default_config().update_from_dict(earlier)
    return config.problem(kind, settings, simulator, task, {}, seed=0)


def learner_and_batch(config, simulator):
    learner = config.build_learner(spaces={"default_policy": (spaces.Box(-1, 1),) * 2})
    env = kuaisim.make("session", simulator, users=8, action="hyper")
    return learner, to_rllib(Collector(env, learner.algorithm, 0).collect(4))


class CountsEpisodes(RLlibCallback):
    def on_episode_end(self, **kwargs):
        pass


@pytest.mark.parametrize(
    ("section", "option", "value", "instead"),
    [
        ("training", "lr", 0.001, "actor_lr"),
        ("training", "gamma", 0.99, "setting `gamma`"),
        ("training", "train_batch_size", 32, "`batch_size`"),
        ("training", "train_batch_size_per_learner", 64, "`batch_size`"),
        ("training", "num_epochs", 1, "`epochs`"),
        ("training", "minibatch_size", 8, "`minibatches`"),
        ("training", "grad_clip", -1, "positive"),
        ("learners", "learner_connector", list, "`update`"),
        ("env_runners", "env_to_module_connector", list, "`act`"),
        ("env_runners", "module_to_env_connector", list, "`act`"),
        ("env_runners", "explore", False, "`noise`"),
        ("env_runners", "num_envs_per_env_runner", 4, "`users`"),
        ("env_runners", "rollout_fragment_length", 200, "`steps_per_sync`"),
        ("env_runners", "batch_mode", "complete_episodes", "`learns_from`"),
        ("environment", "clip_rewards", True, "`reward`"),
        ("debugging", "seed", 1, "problem"),
        ("rl_module", "model_config", {"fcnet_hiddens": [8]}, "`encoder`"),
        ("multi_agent", "policies", {"a", "b"}, "register_rllib"),
        ("callbacks", "on_episode_end", print, "on_train_result"),
        ("evaluation", "evaluation_duration_unit", "timesteps", "`evaluation_duration`"),
        ("evaluation", "evaluation_config", {"explore": True}, "never explores"),
    ],
)
def test_an_ignored_option_is_refused_by_name(truth, section, option, value, instead):
    config = getattr(config_for(truth), section)(**{option: value})
    with pytest.raises(kuaisim.InputError, match=f"`{option}`.*{instead}"):
        config.validate()


def test_an_earlier_gamma_and_an_episode_callback_class_are_refused_together(truth):
    config = config_for(truth, gamma=0.5).callbacks(CountsEpisodes)
    with pytest.raises(kuaisim.InputError, match=r"`gamma`.*\n.*`on_episode_end`"):
        config.validate()


@pytest.mark.parametrize("name", ["ddpg", "ppo", "sac"])
def test_a_default_config_is_valid_after_tunes_round_trip_through_a_dict(truth, name):
    config = config_for(truth, ALGORITHMS[name])
    copied = ColumnarAlgorithm.get_default_config().update_from_dict(config.to_dict())
    copied.validate()
    assert copied.gamma == config.algorithm_spec.settings.gamma


@pytest.mark.parametrize("name", ["ddpg", "ppo", "sac"])
@pytest.mark.parametrize(
    ("by", "size"),
    [
        ("value", lambda gradients: parameters_to_vector(gradients).abs().max()),
        ("norm", lambda gradients: max(it.norm() for it in gradients)),
        ("global_norm", lambda gradients: parameters_to_vector(gradients).norm()),
    ],
)
def test_each_optimizer_steps_on_clipped_gradients(truth, name, by, size):
    config = config_for(truth, ALGORITHMS[name]).training(grad_clip=1e-4, grad_clip_by=by)
    learner, batch = learner_and_batch(config, truth)
    sizes = {}
    for optimizer in learner.algorithm.optimizers.values():
        optimizer.register_step_post_hook(
            lambda it, *_: sizes.update({it: size([p.grad for p in parameters_of(it)]).item()})
        )
    learner.update(batch=batch)
    expected = [1e-4] * len(learner.algorithm.optimizers)
    assert list(sizes.values()) == pytest.approx(expected, rel=0.01)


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
    assert {name: it.peek() for name, it in reported.items()} == {"ndcg@10": 0.5, "a/b c": 2}
    assert reported_by_a_plugin(truth, {}) == {}
