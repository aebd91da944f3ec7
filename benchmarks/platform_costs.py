"""What the platform costs, for DDPG. Use a quiet machine.

python benchmarks/platform_costs.py sims/kuairand
python benchmarks/platform_costs.py --cold ../earlier sims/earlier --cold . sims/kuairand

The first times each part of an iteration on Ray, with 256 users. The second gives the CPU time of a
whole `kuaisim run` for each source tree and its simulator, in turn.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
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
COLD_RUN = "{name: cold, task: session, algorithms: {ddpg: {}}, user_steps: 10000}"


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
    """All the time spent in MLflow, background or not, in a run on Ray with a new database."""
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


def tree_seconds(arguments, **options):
    """The CPU and wall-clock seconds of a command and of every process that it starts.

    It watches them, since Ray leaves its workers' times out of those of their parents.
    """
    start, seconds = time.perf_counter(), {}
    with tempfile.TemporaryFile() as output:
        command = psutil.Popen(arguments, stdout=output, stderr=output, **options)
        has_ended = False
        while not has_ended:
            time.sleep(0.02)
            has_ended = command.status() == psutil.STATUS_ZOMBIE  # It still has its times.
            for process in {*seconds, command, *command.children(recursive=True)}:
                with suppress(psutil.Error):
                    seconds[process] = sum(process.cpu_times()[:2])
        if command.wait():
            output.seek(0)
            raise subprocess.SubprocessError(output.read().decode())
    return sum(seconds.values()), time.perf_counter() - start


def cold_run(source, simulator, cache):
    """A new process and new storage. Only `cache` may hold anything from an earlier run."""
    variables = {"PYTHONPATH": str(Path(source).resolve()), "KUAISIM_CACHE": cache}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cold.yaml").write_text(COLD_RUN)
        arguments = ["-m", "kuaisim", "run", "cold.yaml", f"simulator={Path(simulator).resolve()}"]
        return tree_seconds([sys.executable, *arguments], cwd=folder, env=os.environ | variables)


def print_cold_runs(trees, repeats):
    """Each round has an empty cache, and then the cache that the first run left."""
    times = {}
    for _ in range(repeats):
        for source, simulator in trees:
            with tempfile.TemporaryDirectory() as cache:
                for state in ("not cached", "cached"):
                    times.setdefault((source, state), []).append(cold_run(source, simulator, cache))
    for (source, state), runs in times.items():
        cpu, wall = zip(*runs, strict=True)
        first = statistics.median(seconds for seconds, _ in times[trees[0][0], state])
        print(
            f"{source}, {state}: {statistics.median(cpu):.1f} CPU-s "
            f"({min(cpu):.1f} to {max(cpu):.1f}), {statistics.median(cpu) / first:.2f} of the "
            f"first tree's; {statistics.median(wall):.1f} s by the clock"
        )


def print_parts(simulator):
    torch.set_num_threads(1)
    with connect.connected():
        for runners, learners in ((0, 0), (1, 0), (2, 0), (0, 1)):
            with training(kuaisim.load_simulator(simulator), runners, learners) as rllib:
                costs = ", ".join(f"{name} {ms:.1f} ms" for name, ms in parts(rllib).items())
                print(f"env_runners {runners}, learners {learners}: {costs}")
                if runners == 2:
                    print(f"a second runner: {second_runner(rllib):.2f} times the sampling rate")
        print("tracking:", tracking_share(simulator))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("simulator", nargs="?")
    what.add_argument("--cold", nargs=2, action="append", metavar=("SOURCE", "SIMULATOR"))
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    if given.cold:
        print_cold_runs(given.cold, given.repeats)
    else:
        print_parts(given.simulator)
