"""`kuaisim list`, `delete` and `clean`."""

import io
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from mlflow import MlflowClient

from kuaisim.core.paths import Location
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.storage.lock import lock_experiment
from kuaisim.platform.storage.provenance import origin_tags
from tests.platform.helpers import runs_of


@pytest.fixture
def answer(monkeypatch):
    return lambda text: monkeypatch.setattr("sys.stdin", io.StringIO(text))


def listed(lab, *options):
    return {it["name"]: it for it in lab.json("list", *options)["experiments"]}


def files(folder="runs"):
    found = Location.of(folder).files()
    return {name for name in found if "mlflow.db" not in name and ".lock" not in name}


def interrupted_trial(trial_id, **tags):
    folder = Storage("runs").trial("e", trial_id)
    folder.open(origin_tags(None) | tags)
    folder.checkpoint.write(bytes(1000))
    return folder


def test_list_counts_trials_bytes_and_runs(lab):
    assert listed(lab, "--storage", "nowhere") == {}
    assert not Path("nowhere").exists()
    lab.run("seeds=[0,1]")
    lab.run("name=[b] 50%")
    interrupted_trial("a" * 16)
    (Location.of("runs/notes/artifacts") / "mine.txt").write(b"not an experiment")
    with lock_experiment(Location.of("runs/e"), "e"):
        found = listed(lab)
    size = sum(path.stat().st_size for path in Path("runs/e").rglob("*") if path.is_file())
    counts = {"finished": 2, "unfinished": 1, "bytes": size, "mlflow_runs": 2, "running": True}
    assert (list(found), found["e"]) == (["[b] 50%", "e"], {"name": "e", **counts})
    assert "[b] 50%" in lab.cli("list")[1]
    assert not listed(lab)["e"]["running"]


def test_delete_asks_and_then_frees_the_name(lab, answer):
    lab.run("name=kept")
    others = files()
    (old,) = lab.run()["runs"]
    before = files()
    answer("n\n")
    assert lab.json("delete", "e")["experiments"] == []
    assert "Delete e from" in lab.err
    answer("")
    code, _, err = lab.cli("delete", "e")
    assert (code, "Add --yes" in err, files()) == (2, True, before)

    answer("y\n")
    assert [it["name"] for it in lab.json("delete", "e")["experiments"]] == ["e"]
    assert (files(), list(listed(lab)), Path("runs/e").exists()) == (others, ["kept"], False)
    (new,) = lab.run("seeds=[1]")["runs"]
    assert [run.info.run_id for run in runs_of(lab.uri, "e")] == [new["run_id"]] != [old["run_id"]]


def test_a_running_experiment_is_never_touched(lab):
    lab.run()
    interrupted_trial("a" * 16, **{"kuaisim.code": "other"})
    (Location.of("runs/simulators") / ("b" * 16) / "being-written").write(b"")
    before = files()
    with lock_experiment(Location.of("runs/e"), "e"):
        code, _, err = lab.cli("delete", "e", "--yes")
        cleaned = lab.json("clean", "--yes", "--checkpoints")
    assert (code, "e is running" in err) == (2, True)
    assert cleaned["experiments"] == [{"name": "e", "bytes": 0, "running": True}]
    assert (files(), len(runs_of(lab.uri, "e"))) == (before, 1)


@pytest.mark.parametrize("name", ["..", ".", "", "e/trials", "mlflow.db", "simulators", "E", "x"])
def test_only_an_experiment_can_be_deleted(lab, name):
    (Location.of("runs/simulators/mine") / "manifest.json").write(b"{}")
    interrupted_trial("a" * 16)
    before = files(".")
    code, _, err = lab.cli("delete", name, "--yes")
    assert (code, "unknown experiment" in err, files(".")) == (2, True, before)


def test_delete_spares_a_users_files_and_other_peoples_runs(lab):
    lab.run()
    (theirs,) = lab.run("storage=theirs", f"tracking={lab.uri}")["runs"]
    Path("runs/e/trials/notes.txt").write_text("mine")
    notes = lab.json("delete", "e", "--yes")["notes"]
    assert {path.name for path in Path("runs/e").glob("*/*")} == {"notes.txt"}
    assert lab.json("report", "e")["rows"]
    assert [run.info.run_id for run in runs_of(lab.uri, "e")] == [theirs["run_id"]]
    assert ["not known to be from this storage" in notes[0], "They stay" in notes[1]] == [True] * 2


def test_deleting_from_a_copy_of_storage_leaves_the_original_whole(lab):
    lab.run()
    before = files()
    shutil.copytree("runs", "backup")
    lab.json("delete", "e", "--storage", "backup", "--yes")
    assert (files(), files("backup"), listed(lab, "--storage", "backup")) == (before, set(), {})


def test_a_mistyped_database_deletes_nothing(lab):
    lab.run()
    code, _, err = lab.cli("delete", "e", "--yes", "--tracking", "sqlite:///mlfow.db")
    assert (code, "holds no runs" in err, list(listed(lab))) == (2, True, ["e"])


def test_an_experiment_that_was_deleted_in_mlflow_is_logged_again_after_a_clean(lab):
    lab.run()
    client = MlflowClient(lab.uri)
    client.delete_experiment(client.get_experiment_by_name("e").experiment_id)
    assert lab.json("clean", "--yes")["bytes"] > 0
    assert lab.run()["runs"][0]["reused"]
    assert lab.json("report", "e")["rows"]


def test_delete_finds_the_runs_of_a_folder_that_was_removed_by_hand(lab):
    lab.run()
    shutil.rmtree("runs/e")
    assert listed(lab)["e"]["mlflow_runs"] == 1
    lab.json("delete", "e", "--yes")
    assert (listed(lab), Path("runs/e").exists()) == ({}, False)


def test_clean_removes_only_what_no_result_needs(lab, simulator, answer):
    first, second = lab.run("seeds=[0,1]")["runs"]
    storage, client = Storage("runs"), MlflowClient(lab.uri)
    simulator.save(storage.simulator(simulator.checksum[:16]))
    simulator.save("runs/simulators/mine")
    usable, unusable = (
        interrupted_trial("a" * 16),
        interrupted_trial("b" * 16, **{"kuaisim.code": "0"}),
    )
    needed = {name for name in files() if second["run_id"] not in name}
    needed.remove(f"e/trials/{'b' * 16}/checkpoint")
    client.delete_run(second["run_id"])
    client.update_run(first["run_id"], "RUNNING")
    for name in (f"simulators/{'c' * 16}/manifest.json", f"tables/{'d' * 16}/scores.csv"):
        (storage.root / name).write(b'{"checksum": "unused"}')
    (unusable.path / ".checkpoint.0a.partial").write(bytes(10))
    before = Location.of("runs").files()

    answer("\n")
    assert (lab.json("clean")["removed"], files() > needed) == ([], True)
    assert "e: half-written files (10 bytes)" in lab.err
    freed = sum(before[name] for name in files() - needed)
    cleaned = lab.json("clean", "--yes")
    assert (cleaned["bytes"], cleaned["killed_runs"], files()) == (freed, 1, needed)
    assert client.get_run(first["run_id"]).info.status == "KILLED"
    assert lab.json("clean", "--yes", "--checkpoints")["removed"] == [str(usable.checkpoint)]
    assert [run["reused"] for run in lab.run("seeds=[0,1]")["runs"]] == [True, True]


def test_a_rerun_leaves_no_artifacts_of_the_old_run(lab):
    lab.run()
    (run,) = lab.run("--rerun")["runs"]
    assert [path.name for path in Path("runs/e/artifacts").iterdir()] == [run["run_id"]]


@pytest.mark.parametrize("linked", ["runs/e", "runs/e/trials", "runs/e/artifacts"])
def test_delete_empties_a_folder_that_is_a_link_to_another_disk(lab, linked):
    Path("disk").mkdir()
    Path(linked).parent.mkdir(exist_ok=True)
    Path(linked).symlink_to(Path("disk").absolute())
    lab.run()
    Path("runs/latest").symlink_to("e")
    assert "is a link to the experiment e" in lab.cli("delete", "latest", "--yes")[2]
    Path("runs/latest").unlink()
    assert lab.json("report", "e")["rows"]
    assert lab.json("delete", "e", "--yes")["notes"] == []
    assert (list(Path("disk").iterdir()), files(), listed(lab)) == ([], set(), {})


def test_delete_and_clean_follow_no_link_among_the_results(lab):
    (run,) = lab.run()["runs"]
    size = listed(lab)["e"]["bytes"]
    (Location.of("mine") / "data.partial").write(bytes(1000))
    Path("runs/simulators").mkdir()
    for link in (f"runs/e/trials/{run['trial']}/extra", f"runs/simulators/{'a' * 16}"):
        Path(link).symlink_to(Path("mine").absolute())
    Path("runs/alias").symlink_to("e")
    assert "is a link to the experiment e" in lab.cli("delete", "alias", "--yes")[2]
    Path("runs/alias").unlink()
    assert lab.json("clean", "--yes")["removed"] == []
    done = lab.json("delete", "e", "--yes")
    assert done["notes"][0].endswith(f"was a link to {Path('mine').absolute()}, which stays.")
    assert (done["experiments"][0]["bytes"], files("mine")) == (size, {"data.partial"})
    assert not Path("runs/e").exists()


def test_delete_and_clean_work_on_a_full_disk(lab, small_disk):
    subprocess.run(["mount", "-o", "remount,size=3m", small_disk], check=True)
    shutil.copy("runs/mlflow.db", small_disk)
    first, *_ = lab.run(f"storage={small_disk}", "seeds=[0,1,2]")["runs"]
    uri, storage = Storage(str(small_disk)).database_uri, f"--storage={small_disk}"
    MlflowClient(uri).update_run(first["run_id"], "RUNNING")
    with suppress(OSError):
        (small_disk / "other").write_bytes(bytes(2**22))
    assert shutil.disk_usage(small_disk).free == 0

    assert lab.json("clean", "--yes", storage)["removed"] == []
    assert lab.json("delete", "e", "--yes", storage)["notes"] == []
    assert (files(small_disk), runs_of(uri, "e")) == ({"other"}, [])
