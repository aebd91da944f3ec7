"""An EnvRunner that steps a whole cohort as tensors and returns columns, not episodes."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import ray
import torch
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.checkpoints import Checkpointable
from ray.rllib.utils.metrics import (
    EPISODE_RETURN_MEAN,
    NUM_ENV_STEPS_SAMPLED,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
    NUM_EPISODES,
)

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.common.batch import Columns
from kuaisim.algorithms.rllib.module import AlgorithmSpec
from kuaisim.algorithms.training.collector import Collector
from kuaisim.algorithms.training.trainer import sampling_seed
from kuaisim.envs.adapters.rllib import CohortEnv


def to_rllib(columns: Columns) -> MultiAgentBatch:
    """The columns become NumPy arrays, which Ray moves without pickling."""
    rows = SampleBatch({name: column.numpy() for name, column in columns.items()})
    return MultiAgentBatch({DEFAULT_MODULE_ID: rows}, env_steps=len(rows))


def from_rllib(batch: MultiAgentBatch) -> Columns:
    """The columns are copied, since arrays in Ray's object store are read-only."""
    rows = batch.policy_batches[DEFAULT_MODULE_ID]
    return {name: torch.tensor(column) for name, column in rows.items()}


class ColumnarRunner(EnvRunner, Checkpointable):
    """Each user-step counts as one of RLlib's env steps."""

    def __init__(
        self, *, config: Any, env_creator: Callable[[EnvContext], CohortEnv], **kwargs: Any
    ) -> None:
        super().__init__(config=config, **kwargs)
        self._env_creator = env_creator
        self._spec: AlgorithmSpec = config.algorithm_spec
        self._spec.live.install()
        self._multi_agent_env = env_creator(EnvContext(config.env_config, self.worker_index or 0))
        spec = self.config.get_multi_rl_module_spec(spaces=self.get_spaces(), inference_only=True)
        self.module: Any = spec.build()

    @property
    def algorithm(self) -> Algorithm:
        algorithm: Algorithm = self.module[DEFAULT_MODULE_ID].algorithm
        return algorithm

    @cached_property
    def collector(self) -> Collector:
        # The local runner has the first remote one's seed: only one of the two ever samples.
        seed = sampling_seed(self._spec.seed, (self.worker_index or 1) - 1)
        return Collector(self._multi_agent_env.batched(seed), self.algorithm, seed)

    def sample(self, **kwargs: Any) -> list[MultiAgentBatch]:
        collector, steps = self.collector, self._spec.settings.steps_per_sync
        before = collector.finished_episodes
        batch = to_rllib(collector.collect(steps))
        user_steps = steps * collector.env.users
        self.metrics.log_value(NUM_ENV_STEPS_SAMPLED, user_steps, reduce="sum")
        self.metrics.log_value(NUM_ENV_STEPS_SAMPLED_LIFETIME, user_steps, reduce="lifetime_sum")
        self.metrics.log_value(
            NUM_EPISODES, int(collector.finished_episodes - before), reduce="sum"
        )
        if len(returns := collector.episode_returns):
            self.metrics.log_value(EPISODE_RETURN_MEAN, returns.mean().item(), reduce="mean")
        return [batch]

    def get_spaces(self) -> dict[str, Any]:
        env, agent = self._multi_agent_env, self._multi_agent_env.possible_agents[0]
        spaces = env.get_observation_space(agent), env.get_action_space(agent)
        return {INPUT_ENV_SPACES: spaces, DEFAULT_MODULE_ID: spaces}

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
        return (), {"config": self.config, "env_creator": self._env_creator}
