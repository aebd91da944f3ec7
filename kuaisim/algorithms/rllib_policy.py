"""RLlib's own algorithms, named as `rllib:APPO`: their settings, and their policy without Ray."""

from itertools import pairwise
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.settings import AlgorithmSettings
from kuaisim.core.errors import InputError, unknown
from kuaisim.core.settings import Settings
from kuaisim.envs.features import Features

RLLIB_ALGORITHMS = ("rllib:PPO", "rllib:APPO", "rllib:IMPALA")
_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "silu": nn.SiLU}


class ModelConfig(Settings):
    """The keys of RLlib's `model_config` whose networks can be exported."""

    fcnet_hiddens: list[int] = Field([128, 64], min_length=1, max_length=100)
    """The widths of the hidden layers."""
    fcnet_activation: str = "tanh"
    """`tanh`, `relu` or `silu`."""
    vf_share_layers: bool = False
    """Whether the value function shares the policy's hidden layers."""
    free_log_std: bool = True
    """Whether the log standard deviation is a parameter that ignores the observation."""

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.fcnet_activation not in _ACTIVATIONS:
            raise unknown("activation", self.fcnet_activation, _ACTIVATIONS)
        if min(self.fcnet_hiddens) < 1:
            raise InputError("each of fcnet_hiddens must be at least 1.")
        return self


class RLlibSettings(AlgorithmSettings):
    users: int = Field(64, ge=1, le=10_000)
    """The agents of each runner's multi-agent env. They all share one policy."""
    batch_size: int = Field(2000, ge=1, le=1_000_000)
    """RLlib's `train_batch_size_per_learner`, in user-steps."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Any attributes of the algorithm's AlgorithmConfig, such as `lr`, and `model_config`."""

    @property
    def network(self) -> ModelConfig:
        return ModelConfig.parse(self.config.get("model_config"), "config.model_config")

    @model_validator(mode="after")
    def _check_all_apply(self) -> Self:
        if self.reward is not None:
            raise InputError("RLlib's algorithms take no `reward`. Set env.reward_weights.")
        if self.steps_per_sync != AlgorithmSettings.model_fields["steps_per_sync"].default:
            raise InputError("RLlib's algorithms take no `steps_per_sync`. Set batch_size.")
        _ = self.network  # Parsing it refuses a `model_config` that cannot be exported.
        return self


class RLlibPolicy(Algorithm):
    """The mean of RLlib's default Gaussian policy, on the flat feature observation.

    RLlib trains a module of its own, and `rllib/own_algorithms.py` copies the weights to this one.
    """

    action_kind = "vector"
    learns_from = "episodes"
    settings_type = RLlibSettings
    task_defaults: ClassVar = {"listwise": {"gamma": 0}, "session": {"gamma": 0}}

    def __init__(self, settings: RLlibSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.features = Features(problem.catalogue, problem.slate_size)
        network = settings.network
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise([self.features.width, *network.fcnet_hiddens]):
            self.layers.append(nn.Linear(inputs, outputs))
            self.layers.append(_ACTIVATIONS[network.fcnet_activation]())
        self.layers.append(nn.Linear(network.fcnet_hiddens[-1], problem.action_width))

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        return Decision(self.layers(self.features(observation)).clamp(-1, 1))

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        raise NotImplementedError("RLlib's own learner has the optimizers")

    def update(self, batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError("RLlib's own learner makes the updates")
