"""The training loop: take some steps, store them, update the networks, and average the weights.

`Trainer` does all that in one process, on one device, without Ray. A trial holds one on each of
its workers. `make_trainer` builds one for the local backend, a dry run or a benchmark.
"""

import math
import reprlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from kuaisim.algorithms.base import Algorithm, Problem
from kuaisim.algorithms.common.batch import Batch, Columns, split
from kuaisim.algorithms.settings import AlgorithmSettings, data_of
from kuaisim.algorithms.start import Start, build_learner
from kuaisim.algorithms.training.buffers import buffer_for
from kuaisim.algorithms.training.collector import Collector
from kuaisim.algorithms.training.offline import OfflineReader, StoredRequests, stored_requests
from kuaisim.core.devices import CPU, moved, on, synchronising
from kuaisim.core.errors import InputError
from kuaisim.core.seeding import derive_seed, in_fixed_order
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.registry import task_named
from kuaisim.simulator.simulator import Simulator

Reports = dict[str, list[Tensor | float]]
"""What each update returned, by name. Tensors stay unread until `means`, so a GPU need not wait."""


class Trainer:
    """Holds the env, the buffer and the networks together, so that no row is ever sent anywhere.

    Args:
        algorithm: It is ready for learning, and is on the device of `source`.
        source: The env to step, or an offline learner's data.
        seed: The trial's seed.
        worker: This worker's number, from 0.
        all_agree: Given this worker's vote, it returns whether every worker has voted True.
        workers: The number of data-parallel workers, each of which has a `Trainer`.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        source: TaskEnv | StoredRequests,
        seed: int,
        worker: int = 0,
        all_agree: Callable[[bool], bool] = bool,
        workers: int = 1,
    ) -> None:
        self.algorithm = algorithm
        self.device = source.device
        self.iterations = 0
        self._all_agree = all_agree
        # N workers take 1/N as many steps. A replay learner makes up for that by splitting each
        # batch into about the square root of N updates. An on-policy one cannot reuse its rows, so
        # its learning rates grow by that factor, as suits Adam (Malladi et al., 2022).
        if algorithm.learns_from == "replay":
            self._splits = min(round(math.sqrt(workers)), algorithm.settings.batch_size)
        else:
            self._splits = 1
            _multiply_learning_rates(algorithm, math.sqrt(workers))
        self.average = WeightAverage(algorithm.settings.weight_averaging)
        self.average.add(algorithm.acting_weights())
        buffer_seed = derive_seed(seed, worker) if worker else seed
        with on(self.device):
            self.collector = collector_for(source, algorithm, sampling_seed(seed, worker))
            self._buffer = buffer_for(algorithm, buffer_seed, self.device)

    @property
    def user_steps(self) -> int:
        return self.iterations * self.algorithm.settings.steps_per_sync * self.collector.users

    @property
    def has_updated(self) -> bool:
        return self.average.count > 1  # The first weights in the average are the initial ones.

    def train(self, iterations: int) -> Reports:
        """Sample and then learn, this many times. Return the latest report under each name."""
        reports: Reports = {}
        for _ in range(iterations):
            # Reading a tensor makes a GPU wait, so there only the first iteration checks the
            # values of actions and of plug-ins' results.
            checks_values = self.device == CPU or self.iterations == 0
            with on(self.device), synchronising(checks_values):
                self._sample()
                reports |= self._learn()
            self.iterations += 1
        return reports

    def _sample(self) -> None:
        self.algorithm.eval()
        self._buffer.add(self.collector.collect(self.algorithm.settings.steps_per_sync))
        self.algorithm.train()

    def _learn(self) -> Reports:
        """Make the updates that have come due, if any have."""
        batch = self._buffer.train_batch(1) if self._all_are_ready() else None
        if batch is None:
            return {}
        reports = run_updates(self.algorithm, batch.shards[0], batch.updates * self._splits)
        self.average.add(self.algorithm.acting_weights())
        if self.device == CPU:
            means(reports)  # This raises if training has diverged, before the algorithm acts again.
        return reports

    def _all_are_ready(self) -> bool:
        """Return whether every worker has an update due, since they must update together."""
        is_ready = self._buffer.is_ready()
        unit = self.algorithm.learns_from
        is_online = isinstance(self.collector, Collector)
        # Workers have unequally many rows only where sessions or episodes are kept whole.
        if unit == "replay" or (unit in ("steps", "groups") and is_online):
            return is_ready
        return self._all_agree(is_ready)

    def snapshot(self) -> dict[str, Any]:
        """Return the whole state, on the CPU. Store it before training on."""
        optimizers = self.algorithm.optimizers
        parts = {
            "weights": self.algorithm.state_dict(),
            "optimizers": {name: optimizer.state_dict() for name, optimizer in optimizers.items()},
            "iterations": self.iterations,
            "average": self.average.snapshot(),
            "collector": self.collector.snapshot(),
            "buffer": self._buffer.snapshot(),
            "generator": self.algorithm.generator.get_state(),
        }
        return moved(parts, CPU)

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.algorithm.load_state_dict(snapshot["weights"])
        for name, optimizer in self.algorithm.optimizers.items():
            optimizer.load_state_dict(snapshot["optimizers"][name])
        self.iterations = snapshot["iterations"]
        self.average.restore(moved(snapshot["average"], self.device))
        self.collector.restore(moved(snapshot["collector"], self.device))
        self._buffer.restore(moved(snapshot["buffer"], self.device))
        self.algorithm.generator.set_state(snapshot["generator"])


def make_trainer(
    kind: type[Algorithm],
    settings: AlgorithmSettings,
    simulator: Simulator,
    task: str,
    env: Mapping[str, Any] | None = None,
    seed: int = 0,
    device: torch.device = CPU,
    compiles: bool = False,
    start: Start | None = None,
) -> Trainer:
    """Return a trainer that gives the same numbers as a trial with this seed on one worker."""
    problem = problem_on(simulator, kind, settings, task, env)
    algorithm = build_learner(kind, settings, problem, seed, start)
    algorithm.for_learning(seed, device=device)
    source = experience_source(
        algorithm, simulator, task, env, sampling_seed(seed), device, compiles
    )
    return Trainer(algorithm, source, seed)


def problem_on(
    simulator: Simulator,
    kind: type[Algorithm],
    settings: AlgorithmSettings,
    task: str,
    env: Mapping[str, Any] | None,
) -> Problem:
    """Return the algorithm's problem. An env that names no preset has the simulator's."""
    env = {"preset": simulator.preset, **(env or {})}
    return kind.problem_for(settings, simulator.catalogue, task, env)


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
    compiles: bool = False,
) -> TaskEnv | StoredRequests:
    """Return the env that an algorithm trains in, or an offline learner's data."""
    env_type = task_named(task)
    settings = env_type.settings_on(simulator, env)
    data = data_of(algorithm.settings)
    if data:
        return stored_requests(data, simulator, env_type, settings, device)
    simulator = simulator.to(device)
    with on(device):
        source = env_type(
            simulator,
            settings,
            users=algorithm.settings.users,
            seed=seed,
            action=algorithm.problem.action,
            autoreset=True,
        )
    if compiles:
        source.compile()
    return source


def collector_for(
    source: TaskEnv | StoredRequests, algorithm: Algorithm, seed: int
) -> Collector | OfflineReader:
    if isinstance(source, TaskEnv):
        return Collector(source, algorithm, seed)
    return OfflineReader(source, algorithm, seed)


def run_updates(algorithm: Algorithm, columns: Columns, updates: int) -> Reports:
    """Cut the rows into `updates` batches, and learn from each in turn."""
    reports: Reports = defaultdict(list)
    with in_fixed_order(columns["reward"].device):
        for rows in split(columns, updates):
            returned = algorithm.update(Batch.of(rows))
            for name, value in _single_numbers(returned, type(algorithm)).items():
                reports[name].append(value)
    return reports


def means(reports: Reports) -> dict[str, float]:
    """Return the mean under each name. If one is not finite, raise a FloatingPointError."""
    found = {name: sum(map(float, values)) / len(values) for name, values in reports.items()}
    for name, mean in found.items():
        if not math.isfinite(mean):
            raise FloatingPointError(
                f"training diverged: {name} is {mean}. Lower the learning rates."
            )
    return found


def _single_numbers(result: Any, kind: type[Algorithm]) -> dict[str, Tensor | float]:
    """Check that what `update` returned is a dict of single numbers, and detach them."""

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


def _multiply_learning_rates(algorithm: Algorithm, factor: float) -> None:
    for optimizer in algorithm.optimizers.values():
        for group in optimizer.param_groups:
            group["lr"] *= factor


class WeightAverage:
    """Polynomial-decay averaging (Shamir and Zhang, 2013), which needs no known training length.

    At a constant learning rate, the latest weights' noise exceeds the gaps between algorithms.
    """

    def __init__(self, share: float) -> None:
        """The average's mean age is about `share` of the training so far. Zero keeps the latest."""
        self._share = share
        self.count = 0
        self.weights: dict[str, Tensor] = {}

    def add(self, weights: Mapping[str, Tensor]) -> None:
        step = 1 / (1 + self._share * self.count)
        self.count += 1
        averaged = {}
        for name, tensor in weights.items():
            if step < 1 and tensor.is_floating_point():
                averaged[name] = self.weights[name].lerp(tensor, step)
            else:
                averaged[name] = tensor.clone()
        self.weights = averaged

    def snapshot(self) -> dict[str, Any]:
        """Return the state. It needs no copy, since `add` never changes a tensor in place."""
        return {"count": self.count, "weights": self.weights}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.count = snapshot["count"]
        self.weights = snapshot["weights"]
