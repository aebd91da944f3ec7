"""Storage that is moved, renamed or copied."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient

import kuaisim
from kuaisim.core.paths import Location
from tests.platform.helpers import runs_of

NAME = "[é] 50%20"


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in Location.of(folder).files()}


def artifact_folders(database):
    runs = runs_of(f"sqlite:///{Path(database).absolute()}", NAME)
    return [Path(Location.of(run.info.artifact_uri).path) for run in runs]


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("database", ["runs/mlflow.db", "mlflow.db"])
def test_a_project_works_in_its_new_place_and_leaves_the_old_alone(lab, move, database):
    def options(project):
        return (
            f"--storage={project}/runs",
            f"--tracking=sqlite:///{Path.cwd()}/{project}/{database}",
        )

    def run(project, *overrides):
        keys = (option.removeprefix("--") for option in options(project))
        return lab.run(f"name={NAME}", *keys, *overrides)["runs"]

    Path("old/runs").mkdir(parents=True)
    shutil.copy("runs/mlflow.db", f"old/{database}")
    (first,) = run("old")
    rows = lab.json("report", NAME, *options("old"))["rows"]
    move("old", "new place")
    for file in Path("old").rglob("*.parquet"):
        file.write_bytes(b"A copy must not read this.")
    original = contents("old")

    assert lab.json("report", NAME, *options("new place"))["rows"] == rows
    assert run("new place", "seeds=[0,1]")[0]["run_id"] == first["run_id"]
    folders = artifact_folders(f"new place/{database}")
    assert [(folder / "references.json").is_file() for folder in folders] == [True, True]
    assert {folder.parents[3] for folder in folders} == {Path.cwd() / "new place/runs"}
    assert lab.json("delete", NAME, "--yes", *options("new place"))["notes"] == []
    assert not Path("new place/runs", NAME).exists()
    assert (contents("old"), Path("old").exists()) == (original, move is shutil.copytree)


def test_a_rerun_after_a_rename_replaces_the_run_and_the_old_name_starts_afresh(lab):
    lab.run(f"name={NAME}")
    Path("runs").rename("renamed")
    lab.run(f"name={NAME}", "storage=renamed", "--rerun")
    assert not Path("runs").exists()
    assert not lab.run(f"name={NAME}")["runs"][0]["reused"]
    for storage in ("runs", "renamed"):
        (folder,) = artifact_folders(f"{storage}/mlflow.db")
        assert list(Path.cwd().glob(f"{storage}/*/artifacts/*")) == [folder.parent]


def test_a_copy_that_shares_the_database_takes_nothing_from_the_original(lab, empty_database):
    tracking = f"tracking=sqlite:///{shutil.copy(empty_database, Path.cwd())}"
    lab.run(f"name={NAME}", tracking)
    original, folders = contents("runs"), artifact_folders("mlflow.db")
    shutil.copytree("runs", "copy")
    lab.run(f"name={NAME}", tracking, "storage=copy", "seeds=[0,1]")
    lab.json("delete", NAME, "--yes", "--storage=copy", f"--{tracking}")
    assert (contents("runs"), artifact_folders("mlflow.db")) == (original, folders)


def test_a_link_in_the_old_place_is_not_taken_for_an_original(lab, empty_database):
    tracking = f"tracking=sqlite:///{shutil.copy(empty_database, Path.cwd())}"
    (before,) = lab.run(tracking)["runs"]
    Path("runs").rename("big disk")
    Path("runs").symlink_to("big disk")
    assert lab.run(tracking)["runs"][0]["run_id"] == before["run_id"]


def test_a_database_that_cannot_be_changed_is_reported_after_a_move(lab):
    lab.run()
    rows = lab.json("report", "e")["rows"]
    with closing(sqlite3.connect("runs/mlflow.db")) as database:
        database.execute(
            "CREATE TRIGGER read_only BEFORE UPDATE ON runs BEGIN SELECT RAISE(FAIL, 'no'); END"
        )
    Path("runs").rename("archive")
    assert lab.json("report", "e", "--storage=archive")["rows"] == rows


def test_a_registered_model_follows_its_run(lab):
    (run,) = lab.run()["runs"]
    client = MlflowClient(lab.uri, lab.uri)
    client.create_registered_model("m")
    client.create_model_version("m", f"{client.get_run(run['run_id']).info.artifact_uri}/policy")
    Path("runs").rename("moved")
    lab.json("list", "--storage=moved")
    uri = lab.uri.replace("/runs/", "/moved/")
    source = MlflowClient(uri, uri).get_model_version_download_uri("m", "1")
    assert (
        source == (Path.cwd() / "moved/e/artifacts" / run["run_id"] / "artifacts/policy").as_uri()
    )


@pytest.mark.parametrize("below", ["trials/0a/policy", "artifacts/0b/artifacts/policy"])
@pytest.mark.parametrize("old", ["{}/old", "s3://key:secret@lab/old"])
def test_a_policy_finds_the_candidates_that_moved_with_it(truth, tmp_path, below, old):
    name, folder = "e/candidates/0123456789abcdef/items.csv", tmp_path / "new/e" / below
    Location.of(tmp_path / "new" / name).write(f"item_id\n{truth.item_ids[0]}\n".encode())
    policy = kuaisim.export("popular", truth)
    policy.origin["env"]["candidates"] = f"{old.format(tmp_path)}/{name}"
    policy.save(folder)
    assert kuaisim.load_policy(folder).origin["env"]["candidates"] == str(tmp_path / "new" / name)
