"""RLlib's own algorithms as rows of a leaderboard."""

import pytest
import torch

import kuaisim
from kuaisim.algorithms.rllib.learner import AlgorithmSpec
from kuaisim.algorithms.rllib.own_algorithms import RLlibAlgorithm, rllib_config
from kuaisim.algorithms.rllib_policy import RLLIB_ALGORITHMS, RLlibPolicy
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.checks import check_against
from kuaisim.platform.execution.run import run_experiment
from tests.platform.helpers import REWARD, ProgressReporter


@pytest.mark.learning
@pytest.mark.parametrize("name", RLLIB_ALGORITHMS)
def test_it_learns_and_its_export_repeats_its_score(shared_ray, simulator_folder, tmp_path, name):
    values = {"name": "rllib", "task": "session", "algorithms": {"it": {"algorithm": name}}}
    values |= {"simulator": str(simulator_folder), "storage": str(tmp_path), "user_steps": 12_000}
    values |= {"evaluation": {"users": 256}, "resources": {"checkpoint_seconds": 0}}
    report = run_experiment(Experiment.parse(values), ProgressReporter())
    assert report.failures == []
    (run,) = report.runs
    random = kuaisim.evaluate("random", simulator_folder, "session", users=256).metrics
    assert run.metrics[REWARD]["low"] > random[REWARD]["high"]
    assert kuaisim.evaluate(run.policy, simulator_folder, "session").metrics == run.metrics


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "network"),
    [
        ("rllib:PPO", {"vf_share_layers": True, "free_log_std": False, "fcnet_hiddens": [7]}),
        ("rllib:APPO", {"fcnet_activation": "relu"}),
    ],
)
@pytest.mark.every_commit
def test_the_export_acts_as_rllibs_module_after_a_checkpoint(shared_ray, simulator, name, network):
    given = {"users": 16, "batch_size": 256, "config": {"model_config": network}}
    settings = RLlibPolicy.settings_for("session", given)
    spec = AlgorithmSpec.of(RLlibPolicy, settings, simulator, "session", {}, 0)
    first, second = (RLlibAlgorithm(rllib_config(name, settings, 0, 0, 0), spec) for _ in range(2))
    try:
        untrained = first.latest_weights()
        first.train()
        second.set_state(first.get_state())
        second.acting.load_state_dict(restored := second.latest_weights())
        assert not torch.equal(restored["layers.0.weight"], untrained["layers.0.weight"])
        observation = kuaisim.make("session", simulator, users=8).reset()
        (module,) = second.rllib.learner_group.foreach_learner(lambda it: it.module["shared"])
        outputs = module.get().forward_inference({"obs": second.acting.features(observation)})
        means = outputs["action_dist_inputs"].chunk(2, 1)[0].clamp(-1, 1)
        torch.testing.assert_close(second.acting.act(observation).action, means)
        second.train()
        assert second.user_steps > 1.5 * first.user_steps
    finally:
        first.stop()
        second.stop()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"algorithm": "rllib:DQN"}, "rllib:PPO"),
        ({"config": {"learning_rate": 1}}, "learning_rate"),
        ({"config": {"num_env_runners": 2}}, "Set `resources`"),
        ({"config": {"model_config": {"use_lstm": True}}}, "use_lstm"),
        ({"config": {"lr": "fast"}}, "expected a number"),
        ({"config": {"minibatch_size": 10**6}}, "RLlib refuses"),
        ({"config": {"train_batch_size": 500}}, "Set `batch_size`"),
        ({"reward": {"is_like": 1}}, "env.reward_weights"),
    ],
)
def test_what_it_cannot_take_is_refused_before_training(simulator, entry, message):
    algorithms = {"it": {"algorithm": "rllib:PPO"} | entry}
    values = {"name": "e", "simulator": "s", "task": "session", "algorithms": algorithms}
    with pytest.raises(kuaisim.InputError, match=message):
        check_against(simulator, Experiment.parse(values))
