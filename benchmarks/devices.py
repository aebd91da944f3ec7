"""Times learners at their default settings on the CPU, on a GPU, and with only their updates there.

    python benchmarks/devices.py sims/kuairand ddpg a2c --trials 1 15

It prints user-steps a second of the wall clock, summed over the trials that run at once. It needs
no Ray, and so leaves out what Ray adds.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import kuaisim
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.training.buffers import buffer_for
from kuaisim.algorithms.training.trainer import make_trainer, means, run_updates
from kuaisim.core.devices import CPU, moved, on, resolve_device
from kuaisim.core.seeding import one_thread

ROUNDS = 3


def on_one_device(kind, settings, simulator, device):
    """Return a function that makes an iteration, as a worker does."""
    trainer = make_trainer(kind, settings, simulator, "session", device=device)
    return lambda: trainer.train(1)


def updating_on(kind, settings, simulator, device):
    """Return a function that samples on the CPU and updates on the device, as a runner and a
    learner do."""
    runner = make_trainer(kind, settings, simulator, "session")
    learner = kind.build(settings, runner.algorithm.problem, 0).for_learning(0, device=device)
    buffer = buffer_for(runner.algorithm, seed=0)
    runner.algorithm.eval()

    def iterate():
        buffer.add(runner.collector.collect(settings.steps_per_sync))
        batch = buffer.train_batch(1)
        if batch is None:
            return {}
        with on(device):
            reports = run_updates(learner, moved(batch.shards[0], device), batch.updates)
        runner.algorithm.load_state_dict(learner.acting_weights(), strict=False)
        return means(reports)

    return iterate


@one_thread()
def rates(options, together):
    """Return one trial's rates, by learner and place. The trials time each at the same moment."""
    simulator, device = kuaisim.load_simulator(options.simulator), resolve_device(options.device)
    places = {
        "CPU": (on_one_device, CPU),
        "updates on the GPU": (updating_on, device),
        "all on the GPU": (on_one_device, device),
    }
    found = {}
    for name in options.learners:
        kind = ALGORITHMS[name]
        settings = kind.settings_for("session", {})
        for place, (build, where) in places.items():
            iterate = build(kind, settings, simulator, where)
            for _ in range(2):
                while not iterate():  # A replay learner first fills its buffer.
                    pass
            together.wait(timeout=600)
            rounds = [rate(iterate, options.seconds / ROUNDS, where) for _ in range(ROUNDS)]
            found[name, place] = (
                statistics.median(rounds) * settings.users * settings.steps_per_sync
            )
            together.wait(timeout=600)
    return found


def rate(iterate, seconds, device):
    start, calls = time.perf_counter(), 0
    while calls == 0 or time.perf_counter() - start < seconds:
        iterate()
        calls += 1
    torch.ones(1, device=device).item()  # Reading a value waits for the device to finish.
    return calls / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("simulator")
    parser.add_argument("learners", nargs="+")
    parser.add_argument("--trials", nargs="+", type=int, default=[1])
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    for trials in options.trials:
        with context.Manager() as manager, ProcessPoolExecutor(trials, context) as pool:
            together = manager.Barrier(trials)
            found = list(pool.map(rates, [options] * trials, [together] * trials))
        for name, place in found[0]:
            total = sum(trial[name, place] for trial in found)
            print(f"{trials} at once, {name}, {place}: {total:,.0f}", flush=True)


if __name__ == "__main__":
    main()
