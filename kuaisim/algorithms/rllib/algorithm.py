"""The RLlib Algorithm that trains every kuaisim algorithm."""

import copy
from functools import partial
from socket import gethostname
from typing import Any

import ray
from ray.rllib.algorithms.algorithm import Algorithm as RLlibAlgorithm
from ray.rllib.core import COMPONENT_LEARNER, COMPONENT_RL_MODULE
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    ENV_RUNNER_SAMPLING_TIMER,
    LEARNER_RESULTS,
    LEARNER_UPDATE_TIMER,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
    SYNCH_WORKER_WEIGHTS_TIMER,
    TIMERS,
)
from torch import Tensor

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.common.buffers import buffer_for
from kuaisim.algorithms.common.weight_averaging import WeightAverage
from kuaisim.algorithms.rllib.batches import from_rllib, to_rllib
from kuaisim.algorithms.rllib.config import ColumnarConfig
from kuaisim.algorithms.rllib.learner import REPORTED

_PROGRESS = "kuaisim_progress"
"""The checkpoint component for what RLlib does not save: the buffer, the users and generators."""


class ColumnarAlgorithm(RLlibAlgorithm):
    """Samples, updates and syncs the weights strictly in turn, so that a seed repeats exactly."""

    config: Any
    metrics: Any
    env_runner_group: Any
    learner_group: Any

    @classmethod
    def get_default_config(cls) -> ColumnarConfig:
        return ColumnarConfig(cls)

    @property
    def acting(self) -> Algorithm:
        """The algorithm as the runners have it, with the latest weights."""
        algorithm: Algorithm = self.env_runner_group.local_env_runner.algorithm
        return algorithm

    @property
    def policy_weights(self) -> dict[str, Tensor]:
        """The averaged weights, which are evaluated and exported."""
        return self._average.weights

    @property
    def user_steps(self) -> int:
        key = (ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME)
        return int(self.metrics.peek(key, default=0))

    def runner_nodes(self) -> list[str]:
        """Return each runner's host name, and the start of its Ray node's id."""
        return self._on_runners(
            lambda _: f"{gethostname()} {ray.get_runtime_context().get_node_id()[:8]}"
        )

    def setup(self, config: Any) -> None:
        super().setup(config)
        spec = self.config.algorithm_spec
        self._buffer = buffer_for(spec.kind, spec.settings, spec.seed)
        self._average = WeightAverage(spec.settings.weight_averaging)
        self._sync_weights()
        self._average.add(self.acting.state_dict())

    def training_step(self) -> None:
        with self.metrics.log_time((TIMERS, ENV_RUNNER_SAMPLING_TIMER)):
            results = self._on_runners(lambda runner: (runner.sample(), runner.get_metrics()))
            self.metrics.aggregate([metrics for _, metrics in results], key=ENV_RUNNER_RESULTS)
            for (batch,), _ in results:
                self._buffer.add(from_rllib(batch))

        learners = len(self.learner_group) or 1
        copies = learners if self.config.algorithm_spec.kind.needs_whole_batch else 1
        train_batch = self._buffer.train_batch(learners // copies)
        if train_batch is None:
            return
        with self.metrics.log_time((TIMERS, LEARNER_UPDATE_TIMER)):
            shards = [to_rllib(shard) for shard in train_batch.shards * copies]
            data = {"batches": shards} if self.learner_group.is_remote else {"batch": shards[0]}
            results = self.learner_group.update(**data, updates=train_batch.updates)
            reported = [{REPORTED: result.get(REPORTED, {})} for result in results]
            self.metrics.aggregate(reported, key=LEARNER_RESULTS)
        with self.metrics.log_time((TIMERS, SYNCH_WORKER_WEIGHTS_TIMER)):
            self._sync_weights()
        self._average.add(self.acting.state_dict())

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> Any:
        state = super().get_state(components, not_components=not_components, **kwargs)
        if self._check_component(_PROGRESS, components, not_components):
            runners = self._on_runners(lambda r: (r.worker_index, r.collector.snapshot()))
            learners = self.learner_group.foreach_learner(
                lambda it: it.algorithm.generator.get_state()
            )
            state[_PROGRESS] = {
                "buffer": self._buffer.snapshot(),
                "average": copy.copy(self._average),  # It never changes its weights in place.
                "runners": dict(runners),
                "learners": [result.get() for result in learners],
            }
        return state

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        if _PROGRESS in state:
            progress = state[_PROGRESS]
            self._buffer.restore(progress["buffer"])
            self._average = copy.copy(progress["average"])
            self._on_runners(partial(_restore_runner, progress["runners"]))
            self.learner_group.foreach_learner(partial(_restore_learner, progress["learners"]))
        self._sync_weights()

    def _on_runners(self, function: Any) -> list[Any]:
        remote = self.config.num_env_runners > 0
        return list(self.env_runner_group.foreach_env_runner(function, local_env_runner=not remote))

    def _sync_weights(self) -> None:
        """Wait for the runners: RLlib's `sync_weights` drops an update if one is in flight."""
        component = f"{COMPONENT_LEARNER}/{COMPONENT_RL_MODULE}"
        state = self.learner_group.get_state(component, inference_only=True)[COMPONENT_LEARNER]
        weights = {COMPONENT_RL_MODULE: state[COMPONENT_RL_MODULE]}
        self.env_runner_group.foreach_env_runner(lambda runner: runner.set_state(weights))


def _restore_runner(snapshots: dict[int, Any], runner: Any) -> None:
    if runner.worker_index in snapshots:
        runner.collector.restore(snapshots[runner.worker_index])


def _restore_learner(generators: list[Any], learner: Any) -> None:
    learner.algorithm.generator.set_state(generators[learner.rank])
