"""An EnvRunner that steps a whole cohort as tensors and returns columns, not episodes."""

from functools import cached_property
from typing import Any

import numpy as np
import ray
import torch
from gymnasium.spaces import Box
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.checkpoints import Checkpointable
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED, NUM_ENV_STEPS_SAMPLED_LIFETIME

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.common.batch import Columns
from kuaisim.algorithms.rllib.learner import AlgorithmSpec
from kuaisim.algorithms.training.collector import Collector
from kuaisim.algorithms.training.offline import OfflineReader
from kuaisim.algorithms.training.trainer import collector_for, experience_source, sampling_seed
from kuaisim.simulator.observation import WIDTH


def to_rllib(columns: Columns) -> MultiAgentBatch:
    """Turn the columns into NumPy arrays, which Ray moves without pickling."""
    rows = SampleBatch({name: column.numpy() for name, column in columns.items()})
    return MultiAgentBatch({DEFAULT_MODULE_ID: rows}, env_steps=len(rows))


def from_rllib(batch: MultiAgentBatch) -> Columns:
    """Copy the columns into tensors, since arrays in Ray's object store are read-only."""
    rows = batch.policy_batches[DEFAULT_MODULE_ID]
    return {name: torch.tensor(column) for name, column in rows.items()}


class ColumnarRunner(EnvRunner, Checkpointable):
    """Samples with a copy of the algorithm. Each user-step counts as one of RLlib's env steps."""

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        self._spec: AlgorithmSpec = config.algorithm_spec
        spec = self.config.get_multi_rl_module_spec(spaces=self.get_spaces(), inference_only=True)
        self.module: Any = spec.build()

    @property
    def algorithm(self) -> Algorithm:
        algorithm: Algorithm = self.module[DEFAULT_MODULE_ID].algorithm
        return algorithm

    @property
    def number(self) -> int:
        """This runner's number, from 0.

        The local runner has the same as the first remote one, since only one of the two ever
        samples. They then give the same numbers, and either continues the other's checkpoint.
        """
        return (self.worker_index or 1) - 1

    @cached_property
    def collector(self) -> Collector | OfflineReader:
        """It is built on first use, so that a runner that never samples has no env."""
        spec = self._spec
        seed = sampling_seed(spec.seed, self.number)
        source = experience_source(self.algorithm, spec.simulator, spec.task, spec.env, seed)
        return collector_for(source, self.algorithm, seed)

    def sample(self, **kwargs: Any) -> list[MultiAgentBatch]:
        steps = self._spec.settings.steps_per_sync
        batch = to_rllib(self.collector.collect(steps))
        user_steps = steps * self.collector.users
        self.metrics.log_value(NUM_ENV_STEPS_SAMPLED, user_steps, reduce="sum")
        self.metrics.log_value(NUM_ENV_STEPS_SAMPLED_LIFETIME, user_steps, reduce="lifetime_sum")
        return [batch]

    def get_spaces(self) -> dict[str, Any]:
        """Return one user's spaces, which RLlib requires. An algorithm reads its `Problem`."""
        observations = Box(-np.inf, np.inf, (WIDTH,))
        actions = Box(-np.inf, np.inf, (self._spec.problem.action_width,))
        return dict.fromkeys((INPUT_ENV_SPACES, DEFAULT_MODULE_ID), (observations, actions))

    def assert_healthy(self) -> None:
        assert self.module is not None

    def get_metrics(self) -> Any:
        return self.metrics.reduce()

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> Any:
        """Return only the weights, because RLlib copies this state to other runners."""
        if self._check_component(COMPONENT_RL_MODULE, components, not_components):
            return {COMPONENT_RL_MODULE: self.module.get_state()}
        return {}

    def set_state(self, state: Any) -> None:
        if COMPONENT_RL_MODULE in state:
            weights = state[COMPONENT_RL_MODULE]
            weights = ray.get(weights) if isinstance(weights, ray.ObjectRef) else weights
            self.module.set_state(weights)

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), {"config": self.config}
