"""Plug-ins that report odd names, raise, read files and get edited, in real trials."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import ray
import yaml

import kuaisim
from kuaisim.platform.storage.layout import Storage
from tests.helpers import command
from tests.platform.helpers import runs_of

pytestmark = pytest.mark.cluster

PLUGIN = """
from pathlib import Path
from kuaisim.algorithms.ddpg import DDPG

class Ranked(DDPG):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.score = float(Path("score.txt").read_text())

    def update(self, batch):
        return {"ndcg@10": self.score}

class Buggy(DDPG):
    def update(self, batch):
        raise ValueError("my bug\\nsecond line")
"""


@pytest.fixture(scope="module")
def folder(simulator_folder, empty_database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "my_learners.py").write_text(PLUGIN)
    (folder / "score.txt").write_text("0.25")
    (folder / "runs").mkdir()
    shutil.copy(empty_database, folder / "runs")
    algorithms = {name: {"algorithm": f"my_learners:{name}"} for name in ("Ranked", "Buggy")}
    values = {"name": "e", "simulator": str(simulator_folder), "task": "session"}
    values |= {"algorithms": algorithms, "user_steps": 4096, "evaluation": {"users": 8}}
    (folder / "e.yaml").write_text(yaml.safe_dump(values | {"resources": {"max_concurrent": 1}}))
    return folder


@pytest.fixture(scope="module")
def done(no_ray, folder):
    """On a cluster that was started from another directory, with a remote runner."""
    context = ray.init(num_cpus=1, include_dashboard=False)
    try:
        return subprocess.run(
            command("run", "e.yaml", "resources.env_runners=1", "--json"),
            cwd=folder,
            env=os.environ | {"RAY_ADDRESS": context.address_info["gcs_address"]},
            capture_output=True,
            text=True,
        )
    finally:
        ray.shutdown()


def test_a_name_that_mlflow_refuses_is_logged_and_a_relative_path_is_read(done, folder):
    runs = {it.info.run_name: it for it in runs_of(Storage(str(folder / "runs")).database_uri, "e")}
    ranked = runs["Ranked seed 0"]
    assert (ranked.info.status, ranked.data.metrics["train/ndcg_at_10"]) == ("FINISHED", 0.25)
    assert done.stderr.count("shows it as 'train/ndcg_at_10'") == 1


def test_an_error_is_reported_whole_and_its_traceback_kept_in_storage(done, folder):
    (failure,) = json.loads(done.stdout)["failures"]
    assert (done.returncode, failure["error"]) == (1, "ValueError: my bug second line")
    assert Path(failure["traceback"]).parent == folder / "runs/e/trials" / failure["trial"]
    assert 'my_learners.py", line' in Path(failure["traceback"]).read_text()
    assert failure["traceback"] in done.stderr


def test_a_saved_policy_warns_once_its_plugin_is_edited(
    done, folder, simulator_folder, cli, monkeypatch
):
    (run,) = json.loads(done.stdout)["runs"]
    for name in ("my_learners.py", "score.txt"):
        shutil.copy(folder / name, name)
    monkeypatch.syspath_prepend(Path.cwd())
    evaluate = "evaluate", run["policy"], "--simulator", simulator_folder
    assert json.loads(cli(*evaluate, "--json")[1])["notes"] == []

    Path("my_learners.py").write_text(PLUGIN + "# An edit.\n")
    with pytest.warns(UserWarning, match="source of my_learners:Ranked has changed"):
        kuaisim.load_policy(run["policy"])
    assert "".join(cli(*evaluate)[1:]).count("source of my_learners:Ranked has changed") == 1
