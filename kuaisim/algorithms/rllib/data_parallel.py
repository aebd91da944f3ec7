"""Data-parallel training, as in DD-PPO (Wijmans et al., 2020).

Each worker is one of RLlib's Learners that also has its own users and its own buffer. Only the
gradients cross the network. A single worker runs inside the Algorithm's process.
"""

import math
import time
from functools import partial
from typing import Any, Self

import torch
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    LEARNER_RESULTS,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
)
from torch import Tensor, distributed

from kuaisim.algorithms.rllib.algorithm import BaseAlgorithm, ColumnarConfig, node_name
from kuaisim.algorithms.rllib.learner import REPORTED, ColumnarLearner
from kuaisim.algorithms.training.trainer import Trainer, experience_source, means, sampling_seed
from kuaisim.core.devices import CPU, moved

_STEP_SECONDS = 1
"""A training step has as many iterations as take about this long, which hides RLlib's own cost."""


class Worker(ColumnarLearner):
    """A learner that samples for itself, through a `Trainer`."""

    def build(self) -> None:
        if self._is_built:
            return
        super().build()
        spec = self.config.algorithm_spec
        source = experience_source(
            self.algorithm,
            spec.simulator,
            spec.task,
            spec.env,
            sampling_seed(spec.seed, self.rank),
            self.device,
            self.config.compile_env,
        )
        workers = max(1, self.config.num_learners)
        self.trainer = Trainer(
            self.algorithm, source, spec.seed, self.rank, self._all_agree, workers
        )

    def iterate(self, iterations: int) -> dict[str, float]:
        """Train, and return the means of what the latest updates reported."""
        return means(self.trainer.train(iterations))

    def _all_agree(self, is_true: bool) -> bool:
        if self.config.num_learners < 2:
            return is_true
        votes = torch.tensor(int(is_true), device=self.device)
        distributed.all_reduce(votes, distributed.ReduceOp.MIN)
        return bool(votes)


class DataParallelConfig(ColumnarConfig):
    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class)
        self.compile_env = False

    def data_parallel(self, workers: int, gpus: float = 0, compile_env: bool = False) -> Self:
        """Use this many workers, each with a CPU and with this share of a GPU."""
        self.compile_env = compile_env
        return self.processes(0, workers if workers > 1 else 0, gpus)

    def get_default_learner_class(self) -> type[Worker]:
        return Worker


class DataParallelAlgorithm(BaseAlgorithm):
    """The workers update in lockstep, so a seed repeats exactly for a given number of them."""

    @classmethod
    def get_default_config(cls) -> DataParallelConfig:
        return DataParallelConfig(cls)

    def setup(self, config: Any) -> None:
        super().setup(config)
        settings = self.config.algorithm_spec.settings
        workers = max(1, self.config.num_learners)
        self._iteration_steps = workers * settings.users * settings.steps_per_sync
        self._iterations = 1
        self._iterations_done = 0

    @property
    def user_steps(self) -> int:
        return int(self._iterations_done * self._iteration_steps)

    @property
    def policy_weights(self) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = self._on_learners(_averaged_weights)[0]
        return weights

    def runner_nodes(self) -> list[str]:
        return self._on_learners(lambda _: node_name())

    def training_step(self) -> None:
        """Take several iterations, but at least one, and none after `stop_at` is reached."""
        remaining = math.ceil((self.stop_at - self.user_steps) / self._iteration_steps)
        iterations = max(1, min(self._iterations, remaining))
        start = time.monotonic()
        results = self._on_learners(partial(Worker.iterate, iterations=iterations))
        self._iterations = int(iterations * _STEP_SECONDS / (time.monotonic() - start))
        self._iterations_done += iterations
        for reported in results:
            self.metrics.log_dict({LEARNER_RESULTS: {REPORTED: reported}}, reduce="mean")
        key = (ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME)
        self.metrics.log_value(key, iterations * self._iteration_steps, reduce="lifetime_sum")

    def _snapshot(self) -> Any:
        return self.trainer_snapshots()

    def _restore(self, snapshot: Any) -> None:
        self.restore_trainers(snapshot)

    def trainer_snapshots(self) -> list[Any]:
        """Return each worker's whole state. Continuing from it needs none of RLlib's own."""
        return self._on_learners(lambda worker: worker.trainer.snapshot())

    def restore_trainers(self, snapshot: list[Any]) -> None:
        self._iterations_done = snapshot[0]["iterations"]
        if not self.learner_group.is_remote:
            self._on_learners(lambda worker: worker.trainer.restore(snapshot[0]))
            return
        for rank, part in enumerate(snapshot):  # Each is sent only its own buffer.
            self._on_learners(partial(_restore_worker, rank, part), only=rank)


def _averaged_weights(worker: Worker) -> dict[str, Tensor]:
    """All the workers have the same weights, so only the first one sends them."""
    return {} if worker.rank else moved(worker.trainer.average.weights, CPU)


def _restore_worker(rank: int, snapshot: dict[str, Any], worker: Worker) -> None:
    assert worker.rank == rank
    worker.trainer.restore(snapshot)
