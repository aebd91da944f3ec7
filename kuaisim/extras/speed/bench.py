"""Times the envs and training, for `kuaisim bench` and `kuaisim check-device`. It needs no Ray."""

import statistics
import time
from collections.abc import Callable

import torch

from kuaisim.algorithms.ddpg import DDPG, DDPGSettings
from kuaisim.algorithms.training.trainer import Trainer, make_trainer
from kuaisim.core.devices import CPU, on, synchronising
from kuaisim.core.seeding import generator, one_thread
from kuaisim.envs.registry import make
from kuaisim.simulator.simulator import Simulator

_ROUNDS = 5
_PAPER_SETTINGS = DDPGSettings(users=32, batch_size=128, updates_per_step=1, warmup=0)
_NO_UPDATES = DDPGSettings(warmup=2**62)


@one_thread()
def bench(simulator: Simulator, seconds: float) -> dict[str, float]:
    """Return user-steps per CPU-second of one thread. Each figure takes about `seconds`."""

    def ddpg_rate(settings: DDPGSettings) -> float:
        return training_rate(make_trainer(DDPG, settings, simulator, "session"), seconds)

    return {
        "sgemm_gflops": _matrix_product_rate(seconds / 2),
        "env_steps_per_s": env_rate(simulator, "session", seconds),
        "listwise_env_steps_per_s": env_rate(simulator, "listwise", seconds),
        "retention_env_steps_per_s": env_rate(simulator, "retention", seconds),
        "train_steps_per_s": ddpg_rate(_PAPER_SETTINGS),
        "sample_steps_per_s": ddpg_rate(_NO_UPDATES),
    }


def env_rate(
    simulator: Simulator,
    task: str,
    seconds: float,
    users: int = 256,
    device: torch.device = CPU,
    compiles: bool = False,
) -> float:
    """Return user-steps a second, including the random actions and the replacement of leavers."""
    env = make(task, simulator, users=users, device=device, compile=compiles)
    env.reset()
    randomness = generator(0, device=device)
    shape = (users, *env.actions.space.shape)

    def step() -> None:
        if env.actions.kind == "slate":
            env.step(torch.randint(simulator.n_items, shape, generator=randomness))
        else:
            env.step(2 * torch.rand(shape, generator=randomness) - 1)

    with on(device), synchronising(device == CPU):
        return users * _calls_per_second(step, seconds, device)


def training_rate(trainer: Trainer, seconds: float) -> float:
    """Return the user-steps a second of sampling and learning together."""
    settings = trainer.algorithm.settings
    iterations = _calls_per_second(lambda: trainer.train(1), seconds, trainer.device)
    return iterations * settings.users * settings.steps_per_sync


def _matrix_product_rate(seconds: float) -> float:
    """Return the GFLOP/s of a 1024 x 1024 float32 product, as a measure of the machine itself."""
    left, right = torch.rand(2, 1024, 1024, generator=generator(0))
    product = torch.empty_like(left)
    products = _calls_per_second(lambda: torch.mm(left, right, out=product), seconds, CPU)
    return products * 2 * 1024**3 / 1e9


def _calls_per_second(work: Callable[[], object], seconds: float, device: torch.device) -> float:
    """Return the median rate of five rounds that together take `seconds`, after one to warm up.

    On the CPU, the clock is this process's CPU time, which other processes disturb less. A GPU's
    work uses no CPU time, so there it is the wall clock.
    """
    clock = time.process_time if device == CPU else time.perf_counter
    rates = []
    for _ in range(1 + _ROUNDS):
        start = clock()
        calls = 0
        while calls == 0 or clock() - start < seconds / _ROUNDS:
            work()
            calls += 1
        torch.ones(1, device=device).item()  # Reading a value waits for the device to finish.
        rates.append(calls / (clock() - start))
    return statistics.median(rates[1:])
