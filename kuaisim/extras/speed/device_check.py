"""Checks and times training on one device, for `kuaisim check-device`. It needs no Ray."""

import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.training.trainer import Trainer, make_trainer, problem_on
from kuaisim.core.devices import synchronising
from kuaisim.core.seeding import generator, one_thread
from kuaisim.core.temporary import temporary_folder
from kuaisim.data.load import read_log
from kuaisim.data.prepare import prepare
from kuaisim.data.synthetic import SyntheticLog
from kuaisim.envs.registry import make
from kuaisim.evaluation.evaluate import evaluate
from kuaisim.extras.speed.bench import env_rate, training_rate
from kuaisim.policies.saved import SavedPolicy
from kuaisim.simulator.fit import FitConfig, fit_dataset
from kuaisim.simulator.simulator import Simulator

_WRAPPERS = (f"{torch.__path__[0]}/", warnings.__file__)
_LEARNERS = ("ddpg", "a2c")
_REWARD = "session/total_reward"
_LEARNING_STEPS = 50_000
_MOST_DIFFERENT = 0.02
"""This share of the feedback may differ from the CPU's. Rounding can flip a close draw, after which
that user's whole session differs."""


def synthetic_simulator() -> Simulator:
    with temporary_folder() as folder:
        SyntheticLog().write(folder)
        return fit_dataset(prepare(read_log(folder)), FitConfig(settings={"epochs": 3}))


@one_thread()
def check_device(
    simulator: Simulator, device: torch.device, users: Sequence[int], compiles: bool, seconds: float
) -> dict[str, Any]:
    """Return `checks`, each with its `value` and whether it `passed`, and the `rates`."""
    share = _share_of_different_feedback(simulator, device, compiles)
    checks = {"share of feedback unlike the CPU's": _check(share, share <= _MOST_DIFFERENT)}
    random = evaluate("random", simulator, "session").metrics[_REWARD]
    for name in _LEARNERS:
        trainer = _trainer(name, simulator, 256, device, compiles)
        while trainer.user_steps < _LEARNING_STEPS:
            trainer.train(1)
        learned = evaluate(_exported(name, trainer, simulator), simulator, "session")
        reward = learned.metrics[_REWARD]
        gain = reward["mean"] - random["mean"]
        checks[f"{name}'s gain over random"] = _check(gain, reward["low"] > random["high"])
        if device.type == "cuda":
            with cuda_waits() as waits:
                trainer.train(2)
            checks[f"{name}'s host waits"] = _check(len(waits), not waits)
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "compiled": compiles,
        "checks": checks,
        "rates": [_rates(simulator, count, device, compiles, seconds) for count in users],
    }


def _check(value: float, passed: bool) -> dict[str, Any]:
    return {"value": value, "passed": bool(passed)}


def _share_of_different_feedback(
    simulator: Simulator, device: torch.device, compiles: bool
) -> float:
    """Give an env on the CPU and one on the device the same 32 actions. Return the worst step's."""
    on_cpu = make("session", simulator, action="hyper")
    on_device = make("session", simulator, action="hyper", device=device, compile=compiles)
    on_cpu.reset()
    on_device.reset()
    shape = (32, on_cpu.users, *on_cpu.actions.space.shape)
    shares = []
    for actions in 2 * torch.rand(shape, generator=generator(0)) - 1:
        with synchronising(False):
            feedback = on_device.step(actions).feedback.cpu()
        shares.append((on_cpu.step(actions).feedback != feedback).float().mean().item())
    return max(shares)


def _trainer(
    name: str, simulator: Simulator, users: int, device: torch.device, compiles: bool
) -> Trainer:
    kind = ALGORITHMS[name]
    settings = kind.settings_for("session", {"users": users, "batch_size": users})
    return make_trainer(kind, settings, simulator, "session", device=device, compiles=compiles)


def _exported(name: str, trainer: Trainer, simulator: Simulator) -> SavedPolicy:
    """Return the trainer's averaged weights as a policy on the CPU."""
    kind = ALGORITHMS[name]
    settings = trainer.algorithm.settings
    on_cpu = kind.build(settings, problem_on(simulator, kind, settings, "session", {}), seed=0)
    origin = {"task": "session", "env": {}, "evaluation": {}}
    return SavedPolicy.assemble(name, on_cpu, trainer.average.weights, origin)


def _rates(
    simulator: Simulator, users: int, device: torch.device, compiles: bool, seconds: float
) -> dict[str, float]:
    """Return the user-steps a second of the env and of each learner, with this many users."""
    rates = {
        "users": users,
        "env": env_rate(simulator, "session", seconds, users, device, compiles),
    }
    for name in _LEARNERS:
        rates[name] = training_rate(_trainer(name, simulator, users, device, compiles), seconds)
    return rates


@contextmanager
def cuda_waits() -> Iterator[list[str]]:
    """Yield a list that gets the file and line of each wait for the GPU."""
    waits: list[str] = []

    def record(message: Warning | str, *_: object) -> None:
        # torch gives these warnings no category of their own, so only their text tells them apart.
        if "synchronizing CUDA operation" in str(message):
            # A warning names one of torch's own wrappers, so the caller is found in the stack.
            frames = traceback.extract_stack()[:-1]
            caller = [frame for frame in frames if not frame.filename.startswith(_WRAPPERS)][-1]
            waits.append(f"{caller.filename}:{caller.lineno}")

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = record  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
