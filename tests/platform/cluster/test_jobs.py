"""`ray job submit` against a cluster of two nodes, with token authentication on."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import yaml
from ray.cluster_utils import Cluster
from ray.rllib.algorithms.ppo import PPOConfig

import kuaisim
from kuaisim.core.native.library import host_paths, path_name, using
from kuaisim.core.paths import Location
from kuaisim.core.plugins.sources import plugins_to_send
from kuaisim.platform.cluster.capacity import check_shared
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.run import run_experiment
from kuaisim.platform.storage.layout import Storage, TrialFolder
from tests.platform.helpers import ProgressReporter, assert_whole, free_port, runs_of

pytestmark = pytest.mark.cluster

RAY = Path(sys.executable).with_name("ray")
OLDEST = host_paths()[-2]
"""The second node stands in for one whose CPU has only these kernels."""
STEPS = range(0, 40_001, 10_000)
VALUES = {
    "task": "session",
    "env": {"leave": "examples.leave_rule:Boredom"},
    "algorithms": {"ddpg": {"replay_size": 5000}},
    "user_steps": STEPS[-1],
    "evaluation": {"every": STEPS.step, "users": 128},
    "resources": {"env_runners": 2, "checkpoint_seconds": 0},
}


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def cluster(no_ray, storage):
    subprocess.run([RAY, "get-auth-token", "--generate"], check=True, capture_output=True)
    ports = {"dashboard_port": free_port(), "dashboard_agent_listen_port": free_port()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUAISIM_STORAGE", str(storage))
        patch.setenv("RAY_AUTH_MODE", "token")
        cluster = Cluster(True, head_node_args={"num_cpus": 2, "include_dashboard": True, **ports})
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KUAISIM_KERNELS", OLDEST)
            cluster.add_node(num_cpus=2)
        ray.init(cluster.address, log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(scope="module")
def submit(cluster, simulator_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(simulator_folder, folder / "sim")
    shutil.copytree(Path(__file__).parents[3] / "examples", folder / "examples")
    # The upload hides the installed package, as that of a checkout does.
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(kuaisim.__file__).parent, folder / "kuaisim", ignore=skipped)
    (folder / "e.yaml").write_text(yaml.safe_dump(VALUES | {"name": "job", "simulator": "sim"}))

    def submit(*arguments, options=()):
        job = [RAY, "job", "submit", "--working-dir", ".", *options, "--", sys.executable]
        environment = {"RAY_ADDRESS": f"http://{cluster.webui_url}", "RAY_AUTH_MODE": "token"}
        return subprocess.run(
            [*job, "-m", "kuaisim", "run", "e.yaml", *arguments],
            cwd=folder,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )

    return submit


@pytest.fixture(scope="module")
def result(submit, storage):
    done = submit("user=ada", options=["--submission-id", "first"])
    assert done.returncode == 0, done.stdout + done.stderr
    (file,) = storage.glob("runs/job/trials/*/result.json")
    return json.loads(file.read_text()) | {"id": file.parent.name, "output": done.stdout}


def test_a_job_trains_on_both_nodes_and_records_who_ran_it(result, storage):
    assert len(set(result["runners"])) == 2
    uri = Storage(str(storage / "runs")).database_uri
    assert_whole(uri, "job", [result["id"]], STEPS)
    tags = runs_of(uri, "job")[0].data.tags
    assert (tags["mlflow.user"], tags["ray.job"]) == ("ada", "first")
    assert tags["kuaisim.version"] == kuaisim.__version__


def test_a_job_takes_the_fastest_kernels_that_its_nodes_share(result, storage):
    (run,) = runs_of(Storage(str(storage / "runs")).database_uri, "job")
    assert result["kernels"] == run.data.tags["kuaisim.kernels"] == OLDEST
    # The head scored the baselines with its own.
    assert ("different kernels" in result["output"]) == (path_name() != OLDEST)


def test_the_commands_choice_of_pytorch_reaches_a_worker_that_was_already_there(cluster):
    with using(None):
        sent = plugins_to_send([])
    assert ray.get(ray.remote(lambda: sent.install() or path_name()).remote()) == "torch"


def test_a_job_whose_results_would_be_lost_is_refused(submit):
    done = submit(options=["--runtime-env-json", '{"env_vars": {"KUAISIM_STORAGE": ""}}'])
    assert done.returncode != 0
    assert "is in this job's temporary folder" in done.stdout
    assert "Traceback" not in done.stdout


def test_storage_that_another_node_cannot_see_is_refused(cluster, tmp_path, monkeypatch):
    check_shared(Location(str(tmp_path)))
    monkeypatch.chdir(tmp_path)  # The nodes share a disk, but not this path's meaning.
    with pytest.raises(kuaisim.InputError, match=r"cannot see .* needs shared storage"):
        check_shared(Location("/proc/self/cwd/runs"))
    assert not list(tmp_path.rglob(".probe*"))


def test_a_node_that_joins_later_is_checked_at_its_first_trial(cluster, simulator_folder, tmp_path):
    values = {"name": "late", "simulator": str(simulator_folder), "storage": str(tmp_path)}
    experiment = Experiment.parse(values | {"task": "session", "algorithms": {"ddpg": {}}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrialFolder, "open", lambda *_: None)  # So the node finds nothing there.
        with pytest.raises(kuaisim.InputError, match="needs shared storage"):
            run_experiment(experiment, ProgressReporter())


def test_stock_remote_runners_roll_out_the_multi_agent_env(cluster, simulator_folder):
    kuaisim.register_rllib()
    ppo = (
        PPOConfig()
        .environment(
            "KuaiSim/Session-v0", env_config={"simulator": str(simulator_folder), "users": 8}
        )
        .env_runners(num_env_runners=2, batch_mode="complete_episodes")
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .build_algo()
    )
    try:
        samples = ppo.env_runner_group.foreach_env_runner(
            lambda runner: runner.sample(num_episodes=1), local_env_runner=False
        )
    finally:
        ppo.stop()
    (first,), (second,) = samples
    assert first.is_done
    assert len(first.agent_ids) == 8
    starts = [episode.get_observations(0)["user_0"].tolist() for episode in (first, second)]
    assert starts[0] != starts[1]


@pytest.mark.fault
def test_a_lost_node_changes_no_number(cluster, result, simulator_folder, storage):
    def lose_the_worker(name, spec, user_steps, points):
        if user_steps > 20_000 and cluster.worker_nodes:
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)

    where = {"name": "lost", "simulator": str(simulator_folder), "storage": str(storage / "runs")}
    (run,) = run_experiment(
        Experiment.parse(VALUES | where), ProgressReporter(lose_the_worker)
    ).runs
    assert len(set(run.runners)) == 1
    assert (run.metrics, run.kernels) == (result["metrics"], OLDEST)
    assert_whole(Storage(where["storage"]).database_uri, "lost", [run.trial], STEPS)
