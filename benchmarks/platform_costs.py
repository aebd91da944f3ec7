"""What each part of the platform costs, for DDPG with 256 users. Use a quiet machine.

python benchmarks/platform_costs.py sims/kuairand
"""

import statistics
import sys
import tempfile
import time
from contextlib import contextmanager

import torch
from ray import cloudpickle

import kuaisim
from kuaisim.algorithms.ddpg import DDPG
from kuaisim.algorithms.rllib.env_runner import from_rllib, to_rllib
from kuaisim.algorithms.rllib.learner import AlgorithmSpec
from kuaisim.algorithms.rllib.runners_and_learners import SeparateRunnersAlgorithm
from kuaisim.cli.progress import TrialProgress
from kuaisim.platform.cluster import connect
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.run import run_experiment
from kuaisim.platform.tracking import mlflow_writer, tracker

SETTINGS = {"users": 256, "steps_per_sync": 8, "batch_size": 256}


def milliseconds(work, repeats=200):
    """The median, by the wall clock."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


@contextmanager
def training(simulator, runners, learners):
    settings = DDPG.settings_for("session", SETTINGS)
    spec = AlgorithmSpec.of(DDPG, settings, simulator, "session", {}, seed=0)
    config = SeparateRunnersAlgorithm.get_default_config().processes(runners, learners, 0)
    rllib = SeparateRunnersAlgorithm(config.problem(spec))
    try:
        for _ in range(5):
            rllib.train()
        yield rllib
    finally:
        rllib.stop()


def parts(rllib):
    def sample():
        return [from_rllib(batch) for (batch,) in rllib._on_runners(lambda runner: runner.sample())]

    def update():
        rllib.learner_group.update(batch=to_rllib(rows), updates=8)

    rows = sample()[0]
    return {
        "sample": milliseconds(sample),
        "sample, inside a runner": rllib._on_runners(
            lambda runner: milliseconds(runner.sample, 50)
        )[0],
        "8 updates": milliseconds(update),
        "sync": milliseconds(rllib._sync_weights),
        "iteration": milliseconds(rllib.train, 100),
        "checkpoint": milliseconds(lambda: cloudpickle.dumps(rllib.get_state()), 3),
    }


def second_runner(rllib, repeats=200):
    """The sampling rate of two runners over that of one, timed in turns as the machine drifts."""

    def sample(workers):
        batches = rllib.env_runner_group.foreach_env_runner(
            lambda runner: runner.sample(), local_env_runner=False, remote_worker_ids=workers
        )
        return [from_rllib(batch) for (batch,) in batches]

    def ratio(alone):
        return (
            2 * milliseconds(lambda: sample([alone]), 1) / milliseconds(lambda: sample([1, 2]), 1)
        )

    return statistics.median(ratio(1 + turn % 2) for turn in range(repeats))


def tracking_share(simulator_folder):
    """All the time spent in MLflow, background or not, in a run with a new database."""
    spent = {"connect": 0.0, "sync": 0.0}

    def time_calls(owner, name):
        original = getattr(owner, name)

        def timed(*args, **kwargs):
            start = time.perf_counter()
            result = original(*args, **kwargs)
            spent[name] += time.perf_counter() - start
            return result

        setattr(owner, name, timed)

    time_calls(tracker, "connect")
    time_calls(mlflow_writer.MlflowWriter, "sync")
    with tempfile.TemporaryDirectory() as storage:
        values = {"name": "cost", "task": "session", "algorithms": {"ddpg": {}}}
        experiment = Experiment.parse(values | {"simulator": simulator_folder, "storage": storage})
        (run,) = run_experiment(experiment, TrialProgress("session/total_reward")).runs
    return (
        f"{spent['sync']:.2f} s of a {run.seconds:.0f} s run; {spent['connect']:.1f} s to connect"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    with connect.connected():
        for runners, learners in ((0, 0), (1, 0), (2, 0), (0, 1)):
            with training(kuaisim.load_simulator(sys.argv[1]), runners, learners) as rllib:
                costs = ", ".join(f"{name} {ms:.1f} ms" for name, ms in parts(rllib).items())
                print(f"env_runners {runners}, learners {learners}: {costs}")
                if runners == 2:
                    print(f"a second runner: {second_runner(rllib):.2f} times the sampling rate")
        print("tracking:", tracking_share(sys.argv[1]))
