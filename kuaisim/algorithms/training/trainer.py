"""Samples and learns in one process, on one device, without Ray."""

import math
import reprlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.common.batch import Batch, Columns, split
from kuaisim.algorithms.settings import data_of
from kuaisim.algorithms.training.buffers import buffer_for
from kuaisim.algorithms.training.collector import Collector
from kuaisim.algorithms.training.offline import OfflineReader, StoredRequests, stored_requests
from kuaisim.core.devices import CPU, moved, on, synchronising
from kuaisim.core.errors import InputError
from kuaisim.core.seeding import derive_seed
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.registry import task_named
from kuaisim.simulator.simulator import Simulator

Reports = dict[str, list[Tensor | float]]
"""What each update reported, by name. A tensor is not read until `means`, which spares a wait."""


def run_updates(algorithm: Algorithm, columns: Columns, updates: int) -> Reports:
    """Cut the rows into `updates` batches, and learn from each in turn."""
    reports: Reports = defaultdict(list)
    for rows in split(columns, updates):
        for name, value in _checked(algorithm.update(Batch.of(rows)), type(algorithm)).items():
            reports[name].append(value)
    return reports


def means(reports: Reports) -> dict[str, float]:
    found = {name: sum(map(float, values)) / len(values) for name, values in reports.items()}
    for name, mean in found.items():
        if not math.isfinite(mean):
            raise FloatingPointError(
                f"training diverged: {name} is {mean}. Lower the learning rates."
            )
    return found


def _checked(result: Any, kind: type[Algorithm]) -> dict[str, Tensor | float]:
    def refusal(returned: str) -> InputError:
        return InputError(
            f"{kind.__module__}:{kind.__qualname__}.update returned {returned}. It must return a "
            'dict of single numbers, such as {"loss": loss}, or {} to report nothing.'
        )

    if not hasattr(result, "items"):
        raise refusal("None" if result is None else f"a value of type {type(result).__name__}")
    numbers: dict[str, Tensor | float] = {}
    for name, value in result.items():
        try:
            is_scalar = isinstance(value, Tensor) and value.numel() == 1
            numbers[name] = value.detach() if is_scalar else float(value)
        except (TypeError, ValueError, RuntimeError):
            shape = getattr(value, "shape", None)
            what = reprlib.repr(value) if shape is None else f"an array of shape {tuple(shape)}"
            raise refusal(f"{what} for {name!r}") from None
    return numbers


class WeightAverage:
    """Polynomial-decay averaging (Shamir and Zhang, 2013), which needs no known training length.

    At a constant learning rate, the latest weights' noise exceeds the gaps between algorithms.
    """

    def __init__(self, share: float) -> None:
        """The average's mean age is about `share` of the training so far. Zero keeps the latest."""
        self._share, self._count = share, 0
        self.weights: dict[str, Tensor] = {}

    def add(self, weights: Mapping[str, Tensor]) -> None:
        step = 1 / (1 + self._share * self._count)
        self._count += 1
        self.weights = {
            name: self.weights[name].lerp(tensor, step)
            if step < 1 and tensor.is_floating_point()
            else tensor.clone()
            for name, tensor in weights.items()
        }

    def snapshot(self) -> dict[str, Any]:
        """The weights are never changed in place, so no copy is needed."""
        return {"count": self._count, "weights": self.weights}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._count, self.weights = snapshot["count"], snapshot["weights"]


def sampling_seed(seed: int, worker: int = 0) -> int:
    """Return the seed of a worker's or a runner's users and exploration."""
    return derive_seed(seed, "runner", worker + 1, 0)


def experience_source(
    algorithm: Algorithm,
    simulator: Simulator,
    task: str,
    env: Mapping[str, Any] | None,
    seed: int,
    device: torch.device = CPU,
) -> TaskEnv | StoredRequests:
    """Return the env that an algorithm trains in, or an offline learner's data."""
    env_type = task_named(task)
    settings = env_type.settings_on(simulator, env)
    if data := data_of(algorithm.settings):
        return stored_requests(data, simulator, env_type, settings, device)
    simulator = simulator.to(device)
    users, action = algorithm.settings.users, algorithm.problem.action
    with on(device):
        return env_type(simulator, settings, users=users, seed=seed, action=action, autoreset=True)


def collector_for(
    source: TaskEnv | StoredRequests, algorithm: Algorithm, seed: int
) -> Collector | OfflineReader:
    if isinstance(source, TaskEnv):
        return Collector(source, algorithm, seed)
    return OfflineReader(source, algorithm, seed)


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
        self.iterations, self._splits = 0, 1
        # N workers take 1/N as many steps. A replay learner makes up for that by splitting each
        # batch into about the square root of N updates. An on-policy one cannot reuse its rows, so
        # its learning rates grow by that factor, as suits Adam (Malladi et al., 2022).
        if algorithm.learns_from == "replay":
            self._splits = min(round(math.sqrt(workers)), algorithm.settings.batch_size)
        else:
            _multiply_learning_rates(algorithm, math.sqrt(workers))
        self.average = WeightAverage(algorithm.settings.weight_averaging)
        self.average.add(algorithm.acting_weights())
        with on(self._device):
            self.collector = collector_for(source, algorithm, sampling_seed(seed, worker))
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
        # Workers have unequally many rows wherever sessions or episodes are kept whole.
        unit, is_offline = algorithm.learns_from, isinstance(self.collector, OfflineReader)
        is_even = unit == "replay" or (unit == "steps" and not is_offline)
        agree = bool if is_even else self._all_agree
        for _ in range(iterations):
            # On a GPU, only the first iteration checks the values of actions and of plug-ins.
            with on(self._device), synchronising(self._device == CPU or not self.iterations):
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


def _multiply_learning_rates(algorithm: Algorithm, factor: float) -> None:
    for optimizer in algorithm.optimizers.values():
        for group in optimizer.param_groups:
            group["lr"] *= factor
