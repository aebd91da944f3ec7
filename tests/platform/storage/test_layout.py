import importlib.util
import sys
from pathlib import Path

import pandas as pd
import pytest

from kuaisim import InputError
from kuaisim.core.paths import Location
from kuaisim.platform.storage import checkpoint
from kuaisim.platform.storage.layout import Storage, TrialResult
from kuaisim.platform.storage.lock import lock_experiment
from kuaisim.platform.tracking.tracker import tracking_uri


def test_relative_storage_is_under_the_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("KUAISIM_STORAGE", str(tmp_path))
    assert Storage("runs").root.local == tmp_path / "runs"
    assert Storage("/elsewhere").root == Location("/elsewhere")
    assert Storage((tmp_path / "a b").as_uri()).root.local == tmp_path / "a b"


def test_a_second_driver_is_refused(tmp_path):
    folder = Location.of(tmp_path)
    with (
        lock_experiment(folder, "a"),
        pytest.raises(InputError, match="another process"),
        lock_experiment(folder, "a"),
    ):
        pass


def test_a_database_in_a_jobs_folder_is_refused(monkeypatch, tmp_path):
    (tmp_path / "working_dir_files").mkdir()
    monkeypatch.chdir(tmp_path / "working_dir_files")
    with pytest.raises(InputError, match=r"temporary folder.*Set `tracking`"):
        tracking_uri("sqlite:///mlflow.db", Storage(str(tmp_path)))


@pytest.mark.parametrize("change", [lambda it: it[:-5], lambda it: it.replace(b"ray ", b"ray 1")])
def test_a_checkpoint_that_is_cut_short_or_of_other_code_is_not_used(tmp_path, change):
    file = Location.of(tmp_path / "checkpoint")
    checkpoint.save(file, {"curve": [1, 2]})
    assert checkpoint.load(file) == {"curve": [1, 2]}
    file.write(change(file.read()))
    assert checkpoint.load(file) is None


def test_an_attempt_is_continued_only_by_the_code_that_began_it(tmp_path):
    folder = Storage(str(tmp_path)).trial("e", "t")
    folder.open({"kuaisim.code": "old", "mlflow.user": "queued it"})
    folder.open({"kuaisim.code": "old", "mlflow.user": "began it"})
    folder.record([{"user_steps": 0, "values": {}}], pd.DataFrame(), "torch")
    folder.open({"kuaisim.code": "old", "mlflow.user": "continued it"})
    assert (folder.tags()["mlflow.user"], len(folder.curve())) == ("began it", 1)
    folder.open({"kuaisim.code": "new", "mlflow.user": "redid it"})
    assert (folder.tags()["mlflow.user"], folder.curve()) == ("redid it", [])


def test_a_new_attempt_replaces_a_finished_result(tmp_path):
    folder = Storage(str(tmp_path)).trial("e", "t")
    folder.open({"kuaisim.code": "same"})
    folder.finish(TrialResult({}, [{"user_steps": 0, "values": {}}], {}, 1.0, []))
    first = folder.tags()["kuaisim.attempt"]
    folder.open({"kuaisim.code": "same"})
    assert (folder.result(), folder.tags()["kuaisim.attempt"] == first) == (None, False)


@pytest.mark.parametrize("text", ["s3:/bucket/x", "file://runs/x", "ftp://host/x"])
def test_a_mistyped_uri_is_not_taken_for_a_path(text):
    with pytest.raises(InputError, match="s3://bucket/folder"):
        Storage(text)


def test_a_tilde_is_the_home_folder_where_it_can_be():
    assert Storage("~no-such-user/x").root.local == Path.cwd() / "~no-such-user/x"
    assert tracking_uri("sqlite:///~/m.db", Storage("x")) == f"sqlite:///{Path.home()}/m.db"


def test_an_ended_trial_keeps_nothing_half_written(tmp_path):
    folder = Storage(str(tmp_path)).trial("e", "t")
    for name in ("checkpoint", ".checkpoint.0a.partial", "evaluations/.0.parquet.0a.partial", "a"):
        (folder.path / name).write(b"")
    folder.tidy()
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["a"]


def test_a_system_without_fcntl_imports_the_lock_and_takes_a_lease(tmp_path, monkeypatch):
    """Windows has to get as far as the message that sends it to WSL."""
    monkeypatch.setitem(sys.modules, "fcntl", None)
    spec = importlib.util.find_spec("kuaisim.platform.storage.lock")
    lock = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(lock)
    lock._HEARTBEAT_SECONDS = 0.1
    folder = Storage(str(tmp_path)).experiment("e")
    with lock.lock_experiment(folder, "e"):
        assert lock.is_locked(folder)
    assert not lock.is_locked(folder)
