"""What a gradient's all-reduce costs two workers on one machine. Use a quiet one.

python benchmarks/synchronisation.py SIMULATOR
"""

import statistics
import sys
import time

import torch

import kuaisim
from kuaisim.algorithms.common.networks import parameters_of
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.rllib.data_parallel import DataParallelAlgorithm
from kuaisim.algorithms.rllib.learner import AlgorithmSpec, _average_gradients
from kuaisim.platform.cluster.connect import connected


def costs(worker):
    """Return each optimizer's gradient in kB, and the median ms of averaging it."""
    worker.iterate(10)
    found = {}
    for name, optimizer in worker.algorithm.optimizers.items():
        times = []
        for _ in range(300):
            start = time.perf_counter()
            _average_gradients(optimizer, (), {})
            times.append(1000 * (time.perf_counter() - start))
        size = sum(parameter.nbytes for parameter in parameters_of(optimizer)) // 1000
        found[name] = f"{size} kB, {statistics.median(times):.2f} ms"
    return found


if __name__ == "__main__":
    torch.set_num_threads(1)
    simulator = kuaisim.load_simulator(sys.argv[1])
    with connected():
        for name in ("ddpg", "a2c"):
            kind = ALGORITHMS[name]
            settings = kind.settings_for("session", {})
            spec = AlgorithmSpec.of(kind, settings, simulator, "session", {}, seed=0)
            config = DataParallelAlgorithm.get_default_config().data_parallel(2)
            rllib = config.problem(spec).build_algo()
            print(name, rllib._on_learners(costs)[0])
            rllib.stop()
