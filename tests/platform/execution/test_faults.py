"""What clusters do to a run. Each ends with the numbers of an unbroken one, and MLflow whole."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import ray
import yaml

import kuaisim
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.run import run_experiment
from kuaisim.platform.storage.layout import Storage
from tests.helpers import command
from tests.platform.helpers import MlflowServer, ProgressReporter, assert_whole, runs_of, wait_until

pytestmark = [pytest.mark.fault, pytest.mark.usefixtures("shared_ray")]

STEPS = range(0, 60_001, 10_000)


@pytest.fixture(scope="module")
def values(simulator_folder, tmp_path_factory):
    return {
        "simulator": str(simulator_folder),
        "task": "session",
        "algorithms": {"ddpg": {"replay_size": 5000}},
        "user_steps": STEPS[-1],
        "evaluation": {"every": STEPS.step, "users": 128},
        "resources": {"backend": "ray", "checkpoint_seconds": 0},
        "storage": str(tmp_path_factory.mktemp("runs")),
    }


@pytest.fixture(scope="module")
def unbroken(shared_ray, values):
    (run,) = run_experiment(
        Experiment.parse(values | {"name": "unbroken"}), ProgressReporter()
    ).runs
    return run


def assert_same(run, unbroken):
    """Down to every point of the curve and every weight."""
    folders = [Path(policy).parent for policy in (run, unbroken.policy)]
    ours, theirs = (json.loads((folder / "result.json").read_text()) for folder in folders)
    assert (ours["curve"], ours["metrics"]) == (theirs["curve"], theirs["metrics"])
    assert len({(folder / "policy/manifest.json").read_text() for folder in folders}) == 1
    assert {path.name for path in folders[0].iterdir()} == {
        "origin.json",
        "result.json",
        "policy",
        "evaluations",
    }


@pytest.mark.parametrize("kind", ["local", "ray"])
def test_ctrl_c_then_kill_9_then_the_same_command(values, unbroken, tmp_path, kind):
    """On Ray, each driver starts one of its own, as on a laptop."""
    values = values | {"storage": str(tmp_path / "runs")}
    (tmp_path / "e.yaml").write_text(yaml.safe_dump(values | {"name": "stopped"}))
    arguments, uri = (
        command("run", tmp_path / "e.yaml", f"resources.backend={kind}", "--json"),
        Storage(values["storage"]).database_uri,
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    with subprocess.Popen(arguments, start_new_session=True, **pipes) as driver:
        next(line for line in driver.stderr if "at 10,000 user-steps" in line)
        os.killpg(driver.pid, signal.SIGINT)
        output, notes = driver.communicate()
    assert (driver.returncode, output) == (130, "")
    assert "The same command continues" in notes
    assert "Traceback" not in notes
    assert [run.info.status for run in runs_of(uri, "stopped")] == ["KILLED"]

    with subprocess.Popen(arguments, **pipes) as driver:
        assert "at 0 user" not in next(line for line in driver.stderr if "user-steps" in line)
        with pytest.raises(kuaisim.InputError, match="being run by another process"):
            run_experiment(Experiment.parse(values | {"name": "stopped"}), ProgressReporter())
        driver.kill()

    done = subprocess.run(arguments, check=True, **pipes)
    (run,) = json.loads(done.stdout)["runs"]
    assert not run["reused"]
    assert "at 10,000 user" not in done.stderr
    assert_same(run["policy"], unbroken)
    assert_whole(uri, "stopped", [run["trial"]], STEPS)


@pytest.mark.parametrize("checkpoint_seconds", [0, 1e6])
def test_a_killed_runner(values, unbroken, checkpoint_seconds):
    """With no checkpoint the trial starts again, and reports its early points twice."""
    killed, name = [], f"runner {checkpoint_seconds}"

    def kill_once(name, spec, user_steps, points):
        if user_steps > 20_000 and not killed:
            # Ray's public list of actors needs its dashboard.
            actors = ray._private.state.actors().values()
            killed.extend(
                actor["Pid"]
                for actor in actors
                if (actor["ActorClassName"], actor["State"]) == ("ColumnarRunner", "ALIVE")
            )
            os.kill(killed[0], signal.SIGKILL)

    resources = {"env_runners": 1, "checkpoint_seconds": checkpoint_seconds}
    experiment = Experiment.parse(values | {"name": name, "resources": resources})
    report = run_experiment(experiment, reporter := ProgressReporter(kill_once))
    assert [line.partition(": ")[0] for line in reporter.said] == [
        "Restarting ddpg seed 0 from its checkpoint (1 of 5)"
    ]
    assert (report.failures, len(killed)) == ([], 1)
    (run,) = report.runs
    assert_same(run.policy, unbroken)
    assert_whole(Storage(values["storage"]).database_uri, name, [run.trial], STEPS)


def test_a_killed_worker(values):
    killed, resources = [], {"workers": 2, "checkpoint_seconds": 0}

    def kill_once(name, spec, user_steps, points):
        if user_steps > 20_000 and not killed:
            actors = ray._private.state.actors().values()
            alive = [it for it in actors if it["State"] == "ALIVE"]
            killed.extend(it["Pid"] for it in alive if "Executable" in it["ActorClassName"])
            os.kill(killed[0], signal.SIGKILL)

    runs = []
    for name, meddle in (("two workers", None), ("a lost worker", kill_once)):
        experiment = Experiment.parse(values | {"name": name, "resources": resources})
        runs += run_experiment(experiment, reporter := ProgressReporter(meddle)).runs
    assert len(killed) == 2
    assert [line.partition(": ")[0] for line in reporter.said] == [
        "Restarting ddpg seed 0 from its checkpoint (1 of 5)"
    ]
    first, second = (Path(run.policy, "manifest.json").read_text() for run in runs)
    assert first == second


def test_mlflow_down_for_a_while_and_then_until_the_next_command(values, unbroken, tmp_path):
    server = MlflowServer(tmp_path)
    experiment = Experiment.parse(values | {"name": "outage", "tracking": server.uri})

    def steps_logged():
        runs = runs_of(server.uri, "outage")
        return runs and "train/critic_loss" in runs[0].data.metrics

    def meddle(name, spec, user_steps, points):
        if points and points[-1]["user_steps"] == 20_000:
            server.start()
            wait_until(steps_logged)  # What it missed arrives while the run goes on.
            server.kill()

    reporter = ProgressReporter(meddle)
    try:
        (run,) = run_experiment(experiment, reporter).runs
        assert_same(run.policy, unbroken)
        assert "Cannot log to MLflow for now" in reporter.said[0]
        assert "the same command logs them" in reporter.said[-1]
        server.start()
        (again,) = run_experiment(experiment, ProgressReporter()).runs
        assert (again.reused, again.run_id) == (True, run.run_id)
        assert_whole(server.uri, "outage", [run.trial], STEPS)
    finally:
        server.kill()
