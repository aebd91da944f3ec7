"""MLflow's database, its names and its refusals."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.utils.validation import _validate_metric_name
from sqlalchemy import Engine, event

from kuaisim.core.errors import InputError
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.tracking.database import is_database_full
from kuaisim.platform.tracking.mlflow_reader import MlflowReader
from kuaisim.platform.tracking.mlflow_writer import accepted_names
from kuaisim.platform.tracking.tracker import connect, experiment_prefix, tracking_uri
from tests.helpers import command
from tests.platform.helpers import free_port, runs_of

INTERRUPTED = """
import os, signal, sys
from sqlalchemy import Engine, event
from kuaisim.platform.tracking.tracker import connect

@event.listens_for(Engine, "after_cursor_execute")
def press_ctrl_c(connection, cursor, statement, *others):
    if "CREATE TABLE datasets" in statement:
        os.kill(os.getpid(), signal.SIGINT)

connect(sys.argv[1])
"""


@pytest.mark.fault
def test_ctrl_c_while_the_database_is_created_breaks_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("KUAISIM_CACHE", str(tmp_path / "cache"))  # A cached one is only copied.
    uri = Storage(str(tmp_path)).database_uri
    done = subprocess.run([sys.executable, "-c", INTERRUPTED, uri], capture_output=True)
    assert done.returncode == -signal.SIGINT
    assert [it.name for it in connect(uri).search_experiments()] == ["Default"]


def test_a_database_that_was_left_half_made_is_set_aside(empty_database, tmp_path):
    with closing(sqlite3.connect(shutil.copy(empty_database, tmp_path))) as database:
        database.executescript("DELETE FROM experiments; DROP TABLE tags")
    assert len(connect(Storage(str(tmp_path)).database_uri).search_experiments()) == 1
    assert (tmp_path / "mlflow.db.unfinished").exists()


def test_a_full_database_is_known_by_its_error_code(empty_database, tmp_path):
    client = connect(f"sqlite:///{shutil.copy(empty_database, tmp_path)}")

    def forbid_growth(connection, record):
        connection.execute("PRAGMA max_page_count = 1")

    event.listen(Engine, "connect", forbid_growth)
    try:
        with pytest.raises(MlflowException) as full:
            client.create_experiment("e", tags=dict.fromkeys("abcdefghijklmnop", "x" * 5000))
    finally:
        event.remove(Engine, "connect", forbid_growth)
    assert is_database_full(full.value)
    assert not is_database_full(MlflowException("database or disk is full"))


def test_a_server_that_does_not_answer_counts_as_an_outage():
    """Only MLflow's message tells this error from its others, so this fails if that is reworded."""
    uri = f"http://127.0.0.1:{free_port()}"
    assert connect(uri, allow_outage=True).tracking_uri == uri
    with pytest.raises(InputError, match="MLflow cannot be used"):
        connect(uri)


@pytest.mark.fault
def test_heuristics_started_together_on_new_storage_finish_without_importing_ray(lab):
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    python, *rest = command("run", "e.yaml", "storage=new")
    drivers = [
        subprocess.Popen([python, "-X", "importtime", *rest, f"name={name}"], **pipes)
        for name in "ab"
    ]
    with ThreadPoolExecutor() as pool:
        logs = list(pool.map(lambda driver: driver.communicate()[1], drivers))
    for name, driver, log in zip("ab", drivers, logs, strict=True):
        imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
        assert (driver.returncode, "mlflow" in imported, "ray" in imported) == (0, True, False)
        runs = runs_of(Storage("new").database_uri, name)
        assert [run.info.status for run in runs] == ["FINISHED"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("name=mlflow.db", "is the name of MLflow's database"),
        ("name=MLflow.DB-journal", "is the name of MLflow's database"),
        ("tracking=sqlite:///runs/e", "it is a folder"),
        ("tracking=sqlite:///e.yaml", "not a database"),
        ("tracking=sqlite:///e.yaml/m.db", "cannot be MLflow's database"),
    ],
)
def test_what_cannot_be_the_database_is_refused(lab, override, message):
    code, _, err = lab.cli("run", "e.yaml", override)
    assert (code, message in err, len(err.splitlines())) == (2, True, 1)


@pytest.mark.parametrize("uri", ["databricks", "databricks://profile"])
def test_databricks_is_a_server_whose_experiments_are_paths(uri, monkeypatch):
    remote = SimpleNamespace(database=None)
    assert (tracking_uri(uri, remote), experiment_prefix(uri)) == (uri, "/Shared/")
    monkeypatch.setenv("KUAISIM_DATABRICKS_FOLDER", "/Users/me/")
    assert (experiment_prefix(uri), experiment_prefix("http://mlflow")) == ("/Users/me/", "")


@given(st.sets(st.text(alphabet="a_@/.é \n(", max_size=4) | st.text(min_size=260), max_size=20))
def test_any_names_become_distinct_ones_that_mlflow_accepts(names):
    accepted = accepted_names(names | {"train/loss"})
    assert (len(set(accepted.values())), accepted["train/loss"]) == (len(accepted), "train/loss")
    for name in accepted.values():
        _validate_metric_name(f"final/{name}_high")
        _validate_metric_name(name)


@pytest.mark.parametrize("notes", [None, [f"Note {number}: 98% é." for number in range(12)]])
def test_the_notes_of_a_result_come_back_from_mlflow(lab, empty_database, notes):
    lab.run()
    (file,) = Path("runs").glob("e/trials/*/result.json")
    stored = json.loads(file.read_text())
    del stored["notes"]  # Release 0.2.0 stored none.
    file.write_text(json.dumps(stored | ({"notes": notes} if notes else {})))
    reader = MlflowReader(f"sqlite:///{shutil.copy(empty_database, Path.cwd())}")
    lab.run(f"tracking={reader.uri}")
    (run,) = reader.trials(reader.experiment("e"))
    assert run.notes == (notes or [])


def test_a_run_that_mlflow_refuses_fails_the_command_and_is_named_by_the_report(lab):
    lab.run()
    client = MlflowClient(lab.uri)
    with closing(sqlite3.connect("runs/mlflow.db")) as database, database:
        database.execute("UPDATE experiments SET artifact_location = 'nonsense://here'")
    (failure,) = lab.run("algorithms={popular: , random: }", code=1)["failures"]
    assert (failure["label"], "MLflow refused" in failure["error"]) == ("random", True)
    statuses = {run.info.run_name: run.info.status for run in runs_of(client.tracking_uri, "e")}
    assert statuses == {"popular seed 0": "FINISHED", "random seed 0": "FAILED"}
    assert lab.json("report", "e")["notes"] == ["random seed 0 failed, and is left out."]
    assert len(list(Path("runs").glob("e/trials/*/result.json"))) == 2
