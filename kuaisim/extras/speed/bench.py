"""The benchmark behind `kuaisim bench`. Speeds are user-steps per CPU-second of one thread."""

import statistics
import time
from collections.abc import Callable

import torch

from kuaisim.algorithms.ddpg import DDPG, DDPGSettings
from kuaisim.algorithms.rllib.data_parallel import DataParallelAlgorithm
from kuaisim.core.seeding import generator, one_thread
from kuaisim.envs.registry import make
from kuaisim.platform.cluster import connect
from kuaisim.simulator.simulator import Simulator

_ROUNDS = 5
_PAPER_SETTINGS = DDPGSettings(users=32, batch_size=128, updates_per_step=1, warmup=0)
_NO_UPDATES = DDPGSettings(warmup=2**62)


@one_thread()
def bench(simulator: Simulator, seconds: float) -> dict[str, float]:
    """Each figure is the median of five rounds that together take `seconds` of CPU time."""
    rates = {
        "sgemm_gflops": _rate(_matrix_product(), seconds / 2),
        "env_steps_per_s": env_rate(simulator, "session", seconds),
        "listwise_env_steps_per_s": env_rate(simulator, "listwise", seconds),
        "retention_env_steps_per_s": env_rate(simulator, "retention", seconds),
    }
    with connect.connected():
        rates["train_steps_per_s"] = _ddpg_rate(simulator, _PAPER_SETTINGS, seconds)
        rates["sample_steps_per_s"] = _ddpg_rate(simulator, _NO_UPDATES, seconds)
    return rates


def _matrix_product() -> Callable[[], float]:
    """Multiply 1024 x 1024 float32 matrices, to measure the speed of the machine itself."""
    left, right = torch.rand(2, 1024, 1024, generator=generator(0))
    product = torch.empty_like(left)

    def work() -> float:
        torch.mm(left, right, out=product)
        return 2 * 1024**3 / 1e9

    return work


def env_rate(simulator: Simulator, task: str, seconds: float) -> float:
    """Time 256 users, including the random actions and the replacement of users who leave."""
    env, rng = make(task, simulator, users=256), generator(0)
    env.reset()
    shape = (env.users, *env.actions.space.shape)

    def work() -> float:
        if env.actions.kind == "slate":
            env.step(torch.randint(simulator.n_items, shape, generator=rng))
        else:
            env.step(2 * torch.rand(shape, generator=rng) - 1)
        return env.users

    return _rate(work, seconds)


def _ddpg_rate(simulator: Simulator, settings: DDPGSettings, seconds: float) -> float:
    config = DataParallelAlgorithm.get_default_config()
    rllib = DataParallelAlgorithm(config.problem(DDPG, settings, simulator, "session", {}, seed=0))

    def work() -> float:
        before = rllib.user_steps
        rllib.stop_at = before + 4096
        rllib.train()
        return rllib.user_steps - before

    try:
        return _rate(work, seconds)
    finally:
        rllib.stop()


def _rate(work: Callable[[], float], seconds: float) -> float:
    """The median rate, after a warm-up round. CPU time counts every thread of this process."""
    rates = []
    for _ in range(1 + _ROUNDS):
        start, done = time.process_time(), 0.0
        while not done or time.process_time() - start < seconds / _ROUNDS:
            done += work()
        rates.append(done / (time.process_time() - start))
    return statistics.median(rates[1:])
