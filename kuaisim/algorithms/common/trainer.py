"""Samples and learns in one process, on one device, without Ray."""

import math
from collections.abc import Callable
from typing import Any

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.common.buffers import buffer_for
from kuaisim.algorithms.common.collector import Collector
from kuaisim.algorithms.common.updates import Reports, means, run_updates
from kuaisim.algorithms.common.weight_averaging import WeightAverage
from kuaisim.algorithms.offline.reader import OfflineReader
from kuaisim.algorithms.offline.stored_requests import StoredRequests
from kuaisim.core.devices import CPU, moved, on
from kuaisim.core.host_waits import host_waits
from kuaisim.core.seeding import derive_seed
from kuaisim.envs.base import TaskEnv


def sampling_seed(seed: int, worker: int = 0) -> int:
    """Return the seed of a worker's or a runner's users and exploration."""
    return derive_seed(seed, "runner", worker + 1, 0)


def _scale_to(workers: int, algorithm: Algorithm) -> int:
    """Make up for N workers' taking 1/N as many steps. Return into how many to split a batch.

    A replay learner takes about the square root of N as many updates. An on-policy one cannot reuse
    its rows, so its learning rates grow by that factor, as suits Adam (Malladi et al., 2022).
    """
    if algorithm.learns_from == "replay":
        return min(round(math.sqrt(workers)), algorithm.settings.batch_size)
    for optimizer in algorithm.optimizers.values():
        for group in optimizer.param_groups:
            group["lr"] *= math.sqrt(workers)
    return 1


class Trainer:
    """Holds the env, the buffer and the networks together, so that no row is ever sent anywhere."""

    def __init__(
        self,
        algorithm: Algorithm,
        source: TaskEnv | StoredRequests,
        seed: int,
        worker: int = 0,
        all_agree: Callable[[bool], bool] = bool,
        workers: int = 1,
    ) -> None:
        """`algorithm` is ready for learning, and is on the device of its env or its data.

        `all_agree` says whether every worker has given it True, since they must update together.
        """
        self.algorithm, self._device, self._all_agree = algorithm, source.device, all_agree
        self.iterations, self._splits = 0, _scale_to(workers, algorithm)
        self.average = WeightAverage(algorithm.settings.weight_averaging)
        self.average.add(algorithm.acting_weights())
        with on(self._device):
            arguments = algorithm, sampling_seed(seed, worker)
            self.collector = (
                Collector(source, *arguments)
                if isinstance(source, TaskEnv)
                else OfflineReader(source, *arguments)
            )
            self._buffer = buffer_for(
                algorithm, derive_seed(seed, worker) if worker else seed, self._device
            )

    @property
    def user_steps(self) -> int:
        return self.iterations * self.algorithm.settings.steps_per_sync * self.collector.users

    def train(self, iterations: int) -> Reports:
        """Sample and then learn, this many times. Return the latest report under each name."""
        algorithm = self.algorithm
        reports: Reports = {}
        # Only these units have a size that differs between workers.
        agree = self._all_agree if algorithm.learns_from in ("sessions", "episodes") else bool
        for _ in range(iterations):
            # On a GPU, only the first iteration checks the values of actions and of plug-ins.
            with on(self._device), host_waits(self._device == CPU or not self.iterations):
                algorithm.eval()
                self._buffer.add(self.collector.collect(algorithm.settings.steps_per_sync))
                algorithm.train()
                if agree(self._buffer.is_ready()) and (batch := self._buffer.train_batch(1)):
                    reports |= run_updates(algorithm, batch.shards[0], batch.updates * self._splits)
                    self.average.add(algorithm.acting_weights())
                    if self._device == CPU:  # Raise now if it has diverged, before it acts again.
                        means(reports)
            self.iterations += 1
        return reports

    def snapshot(self) -> dict[str, Any]:
        """Return all but the weights and optimizers, on the CPU. Store it before training on."""
        parts = {
            "iterations": self.iterations,
            "average": self.average.snapshot(),
            "collector": self.collector.snapshot(),
            "buffer": self._buffer.snapshot(),
            "generator": self.algorithm.generator.get_state(),
        }
        return moved(parts, CPU)

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.iterations = snapshot["iterations"]
        self.average.restore(moved(snapshot["average"], self._device))
        self.collector.restore(moved(snapshot["collector"], self._device))
        self._buffer.restore(moved(snapshot["buffer"], self._device))
        self.algorithm.generator.set_state(snapshot["generator"])
