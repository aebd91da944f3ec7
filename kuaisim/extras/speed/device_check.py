"""Checks and times training on one device, for `kuaisim check-device`. It needs no Ray."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.training.trainer import Trainer
from kuaisim.core.devices import CPU, synchronising
from kuaisim.core.seeding import generator, one_thread
from kuaisim.core.temporary import temporary_folder
from kuaisim.data.prepare import prepare
from kuaisim.data.readers.registry import read_log
from kuaisim.data.synthetic import SyntheticLog
from kuaisim.envs.registry import make
from kuaisim.evaluation.evaluate import evaluate
from kuaisim.policies.trained import Policy
from kuaisim.simulator.fit import FitConfig, fit
from kuaisim.simulator.simulator import Simulator

_LEARNERS = ("ddpg", "a2c")
_LEARNING_STEPS = 50_000
_MOST_DIFFERENT = 0.02
"""Rounding can flip a close draw, after which that user's session differs."""


def synthetic_simulator() -> Simulator:
    with temporary_folder() as folder:
        SyntheticLog().write(folder)
        return fit(prepare(read_log(folder)), FitConfig(settings={"epochs": 3}))


@one_thread()
def check_device(
    simulator: Simulator, device: torch.device, users: Sequence[int], compiles: bool, seconds: float
) -> dict[str, Any]:
    """Return `checks`, each with its `value` and whether it `passed`, and the `rates`."""
    there, checks, rates = simulator.to(device), {}, []
    share = _share_of_different_feedback(simulator, there, compiles)
    checks["share of feedback unlike the CPU's"] = share, share <= _MOST_DIFFERENT
    random = evaluate("random", simulator, "session").metrics["session/total_reward"]
    for name in _LEARNERS:
        trainer = _trainer(name, simulator, there, 256, compiles)
        while trainer.user_steps < _LEARNING_STEPS:
            trainer.train(1)
        origin = {"task": "session", "env": {}, "evaluation": {}}
        on_cpu = _untrained(name, simulator, 256)
        policy = Policy.assemble(name, on_cpu, trainer.average.weights, origin)
        learned = evaluate(policy, simulator, "session").metrics["session/total_reward"]
        gain = learned["mean"] - random["mean"]
        checks[f"{name}'s gain over random"] = gain, learned["low"] > random["high"]
        if device.type == "cuda":
            with _cuda_waits() as waits:
                trainer.train(2)
            checks[f"{name}'s host waits"] = len(waits), not waits
    for count in users:
        row = {"users": count, "env": _env_rate(there, count, compiles, seconds)}
        for name in _LEARNERS:
            row[name] = _training_rate(
                _trainer(name, simulator, there, count, compiles), device, seconds
            )
        rates.append(row)
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "compiled": compiles,
        "checks": {
            name: {"value": value, "passed": bool(ok)} for name, (value, ok) in checks.items()
        },
        "rates": rates,
    }


def _share_of_different_feedback(simulator: Simulator, there: Simulator, compiles: bool) -> float:
    ours = make("session", simulator, action="hyper")
    theirs = make(
        "session", there, action="hyper", device=there.similarity.device, compile=compiles
    )
    ours.reset(), theirs.reset()
    shares = []
    for actions in (
        2 * torch.rand(32, ours.users, *ours.actions.space.shape, generator=generator(0)) - 1
    ):
        with synchronising(False):
            feedback = theirs.step(actions).feedback.cpu()
        shares.append((ours.step(actions).feedback != feedback).float().mean().item())
    return max(shares)


def _untrained(name: str, simulator: Simulator, users: int) -> Algorithm:
    kind = ALGORITHMS[name]
    settings = kind.settings_for("session", {"users": users, "batch_size": users})
    problem = kind.problem_for(
        settings, simulator.catalogue, "session", {"preset": simulator.preset}
    )
    return kind.build(settings, problem, seed=0)


def _trainer(
    name: str, simulator: Simulator, there: Simulator, users: int, compiles: bool
) -> Trainer:
    device = there.similarity.device
    algorithm = _untrained(name, simulator, users).for_learning(0, device=device)
    action = algorithm.problem.action
    env = make("session", there, users=users, action=action, device=device, compile=compiles)
    return Trainer(algorithm, env, seed=0)


def _env_rate(simulator: Simulator, users: int, compiles: bool, seconds: float) -> float:
    device = simulator.similarity.device
    env = make("session", simulator, users=users, device=device, compile=compiles)
    env.reset()

    def work() -> None:
        with synchronising(device == CPU):
            for _ in range(10):
                env.step(
                    torch.randint(
                        simulator.n_items, (users, env.settings.slate_size), device=device
                    )
                )

    return 10 * users * _calls_per_second(work, device, seconds)


def _training_rate(trainer: Trainer, device: torch.device, seconds: float) -> float:
    settings = trainer.algorithm.settings
    return (
        settings.users
        * settings.steps_per_sync
        * _calls_per_second(lambda: trainer.train(1), device, seconds)
    )


def _calls_per_second(work: Callable[[], object], device: torch.device, seconds: float) -> float:
    """Time by the wall clock, after a warm-up, and wait for the device to finish."""
    for _ in range(3):
        work()
    torch.ones(1, device=device).item()
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < seconds:
        work()
        calls += 1
    torch.ones(1, device=device).item()
    return calls / (time.perf_counter() - start)


@contextmanager
def _cuda_waits() -> Iterator[list[warnings.WarningMessage]]:
    """Yield a list that gets torch's warning about each wait for the GPU."""
    waits: list[warnings.WarningMessage] = []
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield waits
        waits += [it for it in caught if "synchronizing" in str(it.message)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
