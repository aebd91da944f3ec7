"""Trains one of RLlib's own algorithms, with its own runners, on the registered multi-agent env."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    LEARNER_RESULTS,
    NUM_MODULE_STEPS_SAMPLED_LIFETIME,
)
from ray.tune.registry import get_trainable_cls
from torch import Tensor

from kuaisim.algorithms.rllib.algorithm import node_name
from kuaisim.algorithms.rllib.learner import REPORTED, AlgorithmSpec
from kuaisim.algorithms.rllib_policy import RLlibSettings
from kuaisim.algorithms.training.trainer import WeightAverage
from kuaisim.core.errors import InputError, first_line, unknown
from kuaisim.core.native.library import path_name
from kuaisim.core.seeding import derive_seed
from kuaisim.envs.adapters.rllib import register_rllib
from kuaisim.envs.registry import task_named

_SHARED = "shared"
_EXPORT_NEEDS = (
    "policies",
    "policy_mapping_fn",
    "policies_to_train",
    "count_steps_by",
    "observation_filter",
    "normalize_actions",
    "clip_actions",
    "enable_rl_module_and_learner",
    "enable_env_runner_and_connector_v2",
)
_DECIDED_BY_THE_EXPERIMENT = {
    ("env", "env_config", "observation_space", "action_space"): "Set `task` and `env`.",
    ("num_env_runners", "num_learners", "num_gpus", "num_gpus_per_learner"): "Set `resources`.",
    ("train_batch_size", "train_batch_size_per_learner"): "Set `batch_size` beside `config`.",
    ("gamma",): "Set `gamma` beside `config`.",
    ("model", "rl_module_spec"): "Set `config.model_config`.",
    ("seed",): "Set `seeds`.",
    ("evaluation_interval",): "Set `evaluation`.",
    _EXPORT_NEEDS: "The exported policy depends on it, so remove it.",
}
"""The options of RLlib's that a user may not give, and what to do in their place."""
_DEFAULTS: dict[str, dict[str, Any]] = {
    "PPO": {"lr": 1e-3, "minibatch_size": 256, "num_epochs": 4},
    "APPO": {"lr": 1e-3, "entropy_coeff": 0.0},
    "IMPALA": {"lr": 1e-3, "entropy_coeff": 0.0},
}
_LOSSES = ("total_loss", "policy_loss", "pi_loss", "vf_loss", "entropy")


def rllib_config(
    name: str, settings: RLlibSettings, env_runners: int, learners: int, gpus_per_learner: float
) -> Any:
    """Return the AlgorithmConfig without an env, after checking the user's `config`."""
    name = name.removeprefix("rllib:")
    logging.getLogger("ray.rllib.algorithms.algorithm_config").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # Importing RLlib tries envs of its own.
        config: Any = get_trainable_cls(name).get_default_config()
    given = {key: value for key, value in settings.config.items() if key != "model_config"}
    for key, value in given.items():
        _check_option(name, config, key, value)
    config.env_runners(num_env_runners=env_runners, batch_mode="complete_episodes")
    config.learners(num_learners=learners, num_gpus_per_learner=gpus_per_learner)
    config.multi_agent(policies={_SHARED}, policy_mapping_fn=_shared, count_steps_by="agent_steps")
    config.rl_module(model_config=DefaultModelConfig(**settings.network.model_dump()))
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0)
    config.fault_tolerance(restart_failed_env_runners=False)
    ours: dict[str, Any] = {
        "gamma": settings.gamma,
        "train_batch_size_per_learner": settings.batch_size,
    }
    if name != "PPO":  # These two count a batch in steps of the whole cohort.
        steps = max(2, settings.batch_size // settings.users)
        ours |= {"train_batch_size_per_learner": steps, "rollout_fragment_length": steps}
        ours |= {"batch_mode": "truncate_episodes", "count_steps_by": "env_steps"}
    try:
        config.update_from_dict(ours | _DEFAULTS[name] | given)
        config.copy().validate()
    except (ValueError, TypeError) as error:
        raise InputError(f"config: RLlib refuses it: {first_line(error)}") from None
    return config


def _check_option(name: str, defaults: Any, key: str, value: object) -> None:
    """Refuse an option that is not the user's to give, is unknown, or should be a number."""
    for keys, hint in _DECIDED_BY_THE_EXPERIMENT.items():
        if key in keys:
            raise InputError(f"config.{key}: the experiment decides this. {hint}")
    # RLlib keeps some of its public options in attributes that begin with an underscore.
    attributes = vars(defaults)
    if key not in {attribute.lstrip("_") for attribute in attributes}:
        public = [attribute for attribute in attributes if not attribute.startswith("_")]
        raise unknown(f"option of RLlib's {name}", key, public)
    default = getattr(defaults, key, None)
    needs_number = isinstance(default, int | float) and not isinstance(default, bool)
    is_bad_rate = key == "lr" and isinstance(value, int | float) and value <= 0
    if needs_number and (isinstance(value, str) or is_bad_rate):
        raise InputError(f"config.{key}: expected a number such as {default}, not {value!r}.")


class RLlibAlgorithm:
    """Gives RLlib's algorithm the members of `BaseAlgorithm` that a trial uses."""

    stop_at = 0

    def __init__(self, config: Any, spec: AlgorithmSpec) -> None:
        register_rllib()
        seed = derive_seed(spec.seed, "rllib") % 2**31
        cohort = {
            "simulator": spec.simulator,
            "users": spec.settings.users,
            "seed": seed,
            "plugins": spec.plugins,
        }
        config.environment(task_named(spec.task).env_id, env_config={**cohort, **spec.env})
        self.acting = spec.build().for_acting()
        self.user_steps = 0
        self.rllib = config.debugging(seed=seed).build_algo()
        if spec.start is not None:
            self._take_acting_weights()
        self._average = WeightAverage(spec.settings.weight_averaging)
        self._average.add(self.latest_weights())

    @property
    def policy_weights(self) -> dict[str, Tensor]:
        return self._average.weights

    def latest_weights(self) -> dict[str, Tensor]:
        """Return the layers from the observation to the action's mean, under our names."""
        layers = map(torch.tensor, self._policy_layers().values())
        # The last layer may go on to give the standard deviations.
        pairs = zip(self.acting.state_dict().items(), layers, strict=True)
        return {name: layer[: len(ours)] for (name, ours), layer in pairs}

    def _policy_layers(self) -> dict[str, Any]:
        theirs: Mapping[str, Any] = self.rllib.learner_group.get_weights([_SHARED])[_SHARED]
        paths = ("encoder.actor_encoder.", "encoder.encoder.", "pi.")
        return {
            name: values.copy()
            for name, values in theirs.items()
            if name.startswith(paths) and name.endswith((".weight", ".bias"))
        }

    def _take_acting_weights(self) -> None:
        """Copy the other way, from our policy to RLlib's learners and runners."""
        layers = self._policy_layers()
        for layer, ours in zip(layers.values(), self.acting.state_dict().values(), strict=True):
            layer[: len(ours)] = ours.numpy()
        learners = self.rllib.learner_group
        learners.set_weights({_SHARED: learners.get_weights([_SHARED])[_SHARED] | layers})
        learners.foreach_learner(_reset_targets)
        self.rllib.env_runner_group.sync_weights(
            from_worker_or_learner_group=learners, inference_only=True
        )

    def train(self) -> dict[str, Any]:
        result = self.rllib.train()
        sampled = result.get(ENV_RUNNER_RESULTS, {}).get(NUM_MODULE_STEPS_SAMPLED_LIFETIME, {})
        self.user_steps = int(sampled.get(_SHARED, self.user_steps))
        self._average.add(self.latest_weights())
        learned = result.get(LEARNER_RESULTS, {}).get(_SHARED, {})
        losses = {name: learned[name] for name in _LOSSES if name in learned}
        return {LEARNER_RESULTS: {REPORTED: losses}}

    def runner_nodes(self) -> list[str]:
        group = self.rllib.env_runner_group
        is_local = not self.rllib.config.num_env_runners
        return list(group.foreach_env_runner(lambda _: node_name(), local_env_runner=is_local))

    def paths(self) -> list[str]:
        return list(self.rllib.env_runner_group.foreach_env_runner(lambda _: path_name()))

    def get_state(self) -> dict[str, Any]:
        ours = {"average": self._average.snapshot(), "user_steps": self.user_steps}
        return {"rllib": self.rllib.get_state(), **ours}

    def set_state(self, state: dict[str, Any]) -> None:
        self.rllib.set_state(state["rllib"])
        self._average.restore(state["average"])
        self.user_steps = state["user_steps"]

    def stop(self) -> None:
        self.rllib.stop()
        torch.use_deterministic_algorithms(False)  # RLlib's seed turned this on for the process.


def _reset_targets(learner: Any) -> None:
    """APPO measures its steps from a copy of the policy, which must begin at the same weights."""
    module = learner.module[_SHARED].unwrapped()
    if isinstance(module, TargetNetworkAPI):
        for network, target in module.get_target_network_pairs():
            target.load_state_dict(network.state_dict())


def _shared(agent: str, episode: object, **others: object) -> str:
    return _SHARED
