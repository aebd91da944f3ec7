"""Training with separate runners and learners, between which the rows are sent.

It has the parts of a `Trainer`, in different processes. Each runner has a collector, and acts with
a copy of the networks. The Algorithm's process has the buffer and the average of the weights. The
learners make the updates.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from ray.rllib.core import COMPONENT_LEARNER, COMPONENT_RL_MODULE
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    ENV_RUNNER_SAMPLING_TIMER,
    LEARNER_RESULTS,
    LEARNER_UPDATE_TIMER,
    SYNCH_WORKER_WEIGHTS_TIMER,
    TIMERS,
)
from torch import Tensor

from kuaisim.algorithms.rllib.algorithm import BaseAlgorithm, ColumnarConfig, node_name
from kuaisim.algorithms.rllib.env_runner import from_rllib, to_rllib
from kuaisim.algorithms.rllib.learner import REPORTED
from kuaisim.algorithms.training.buffers import buffer_for
from kuaisim.algorithms.training.trainer import WeightAverage


class SeparateRunnersAlgorithm(BaseAlgorithm):
    """Samples and updates in a fixed order, so that a seed repeats exactly.

    With `overlap`, the learners update on one sample while the runners take the next. The runners'
    weights are then always one iteration old.
    """

    @classmethod
    def get_default_config(cls) -> ColumnarConfig:
        return ColumnarConfig(cls)

    @property
    def policy_weights(self) -> dict[str, Tensor]:
        return self._average.weights

    def runner_nodes(self) -> list[str]:
        return self._on_runners(lambda _: node_name())

    def setup(self, config: Any) -> None:
        super().setup(config)
        spec = self.config.algorithm_spec
        self._buffer = buffer_for(self.acting, spec.seed)
        self._average = WeightAverage(spec.settings.weight_averaging)
        self._sync_weights()
        self._average.add(self.acting.state_dict())

    def training_step(self) -> None:
        if self.config.overlap:
            with ThreadPoolExecutor(1) as thread:
                sampling = thread.submit(self._on_runners, _sample)
                has_updated = self._update()
                self._store(sampling.result())
        else:
            with self.metrics.log_time((TIMERS, ENV_RUNNER_SAMPLING_TIMER)):
                self._store(self._on_runners(_sample))
            has_updated = self._update()
        if has_updated:
            with self.metrics.log_time((TIMERS, SYNCH_WORKER_WEIGHTS_TIMER)):
                self._sync_weights()
            self._average.add(self.acting.state_dict())

    def _store(self, results: list[Any]) -> None:
        self.metrics.aggregate([metrics for _, metrics in results], key=ENV_RUNNER_RESULTS)
        for (batch,), _ in results:
            self._buffer.add(from_rllib(batch))

    def _update(self) -> bool:
        """Make the updates that have come due, and return whether any had."""
        learners = len(self.learner_group) or 1
        needs_whole_batch = self.config.algorithm_spec.kind.needs_whole_batch
        train_batch = self._buffer.train_batch(1 if needs_whole_batch else learners)
        if train_batch is None:
            return False
        with self.metrics.log_time((TIMERS, LEARNER_UPDATE_TIMER)):
            shards = train_batch.shards
            if needs_whole_batch:
                shards = [shards[0] for _ in range(learners)]
            batches = [to_rllib(shard) for shard in shards]
            data = {"batches": batches} if self.learner_group.is_remote else {"batch": batches[0]}
            results = self.learner_group.update(**data, updates=train_batch.updates)
            reported = [{REPORTED: result.get(REPORTED, {})} for result in results]
            self.metrics.aggregate(reported, key=LEARNER_RESULTS)
        return True

    def _snapshot(self) -> Any:
        return {
            "buffer": self._buffer.snapshot(),
            "average": self._average.snapshot(),
            "runners": dict(self._on_runners(_runner_snapshot)),
            "learners": self._on_learners(lambda learner: learner.algorithm.generator.get_state()),
        }

    def _restore(self, snapshot: Any) -> None:
        self._buffer.restore(snapshot["buffer"])
        self._average.restore(snapshot["average"])
        self._on_runners(partial(_restore_runner, snapshot["runners"]))
        self._on_learners(partial(_restore_learner, snapshot["learners"]))

    def set_state(self, state: Any) -> None:
        super().set_state(state)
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


def _sample(runner: Any) -> tuple[Any, Any]:
    return runner.sample(), runner.get_metrics()


def _runner_snapshot(runner: Any) -> tuple[int, Any]:
    return runner.number, runner.collector.snapshot()


def _restore_runner(snapshots: dict[int, Any], runner: Any) -> None:
    runner.collector.restore(snapshots[runner.number])


def _restore_learner(generators: list[Any], learner: Any) -> None:
    learner.algorithm.generator.set_state(generators[learner.rank])
