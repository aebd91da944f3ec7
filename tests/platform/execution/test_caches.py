"""What the user's cache spares a command, and that it never changes a result."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient

import kuaisim
from kuaisim.platform.execution import baseline_cache
from kuaisim.platform.storage import cache, provenance
from kuaisim.platform.storage.cache import CacheEntry
from kuaisim.platform.tracking.database import ensure_database, sqlite_uri
from tests.platform.lab import RULE

BASELINES = 4
MODEL = """
from kuaisim.simulator.models.recogym import RecoGymModel

class Mine(RecoGymModel):
    pass
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KUAISIM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def written(folder):
    return {(file.name, file.stat().st_ino) for file in folder.glob("baselines/*")}


def attached(name):
    (run,) = Path("runs", name, "artifacts").iterdir()
    return [file.read_bytes() for file in sorted(run.glob("artifacts/references.*"))]


def test_another_experiment_reuses_the_baselines_and_gets_the_same_figures(lab, folder):
    first, entries = lab.run(), written(folder)
    assert len(entries) == BASELINES
    second = lab.run("name=other", "seeds=[3]", "user_steps=5", "evaluation.every=5")
    assert written(folder) == entries
    assert second["leaderboard"] == first["leaderboard"]
    assert attached("other") == attached("e") != []

    assert lab.run("--rerun")["leaderboard"] == first["leaderboard"]
    assert not written(folder) & entries


def test_whatever_changes_a_score_changes_its_entry(lab, folder, truth, monkeypatch):
    truth.save("truth")
    lab.run()
    changes = ["env.rho=0", "evaluation.users=9", "evaluation.seed=1", "evaluation.metrics=[gini]"]
    for change in [*changes, "simulator=truth"]:
        before = written(folder)
        lab.run(change)
        assert len(written(folder) - before) == BASELINES, change

    before = written(folder)
    monkeypatch.setattr(baseline_cache, "code_version", lambda: "edited")
    lab.run("name=edited")
    assert len(written(folder) - before) == BASELINES


def test_a_score_under_a_plug_in_is_not_kept(lab, folder):
    lab.write("cached_rule", RULE.format(depth=2))
    lab.run("env.leave=cached_rule:Rule")
    assert not written(folder)


def test_a_score_on_a_plug_in_model_is_not_kept(lab, folder, log_folder, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    lab.write("cached_model", MODEL)
    kuaisim.fit(log_folder, model="cached_model:Mine", settings={"epochs": 1}).save("mine")
    lab.run("simulator=mine")
    assert not written(folder)


def test_nothing_is_kept_once_the_files_are_newer_than_the_running_code(lab, folder, monkeypatch):
    monkeypatch.setattr(provenance, "IMPORTED_AT", 0)
    lab.run()
    assert not written(folder)


def test_a_damaged_or_unwritable_cache_is_ignored(folder, monkeypatch):
    entry = CacheEntry("kind", ["key"])
    entry.write(b"content")
    assert (entry.read(), CacheEntry("kind", ["other"]).read()) == (b"content", None)
    (file,) = folder.glob("kind/*")
    file.write_bytes(file.read_bytes()[:-1])
    assert entry.read() is None

    monkeypatch.setenv("KUAISIM_CACHE", str(file))
    entry.write(b"content")
    assert entry.read() is None


def test_the_cache_keeps_to_its_size(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 3500)
    for key in range(10):
        CacheEntry("kind", key).write(bytes(1000))
    assert len(list(folder.glob("kind/*"))) == 3

    CacheEntry("kind", "too large").write(bytes(4000))
    assert len(list(folder.glob("kind/*"))) == 3


def test_the_cache_deletes_only_its_own_files(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 3500)
    (folder / "kind").mkdir(parents=True)
    (folder / "kind/notes.txt").write_bytes(bytes(4000))
    CacheEntry("kind", "key").write(b"content")
    assert (folder / "kind/notes.txt").exists()
    assert CacheEntry("kind", "key").read() == b"content"


def test_a_database_from_the_cache_is_the_one_that_mlflow_would_make(
    empty_database, tmp_path, monkeypatch
):
    def dump(file):
        with closing(sqlite3.connect(file)) as database:
            return [line for line in database.iterdump() if 'INTO "experiments"' not in line]

    monkeypatch.chdir(tmp_path)
    ensure_database(tmp_path / "mlflow.db")  # `empty_database` has filled the cache.
    assert dump(tmp_path / "mlflow.db") == dump(empty_database)
    client = MlflowClient(sqlite_uri(tmp_path / "mlflow.db"))
    (default,) = client.search_experiments()
    assert default.artifact_location == str(tmp_path / "mlruns" / "0")
    assert client.get_run(client.create_run(client.create_experiment("e")).info.run_id)
