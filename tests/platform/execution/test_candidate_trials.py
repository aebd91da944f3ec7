"""Experiments under `env.candidates`."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import kuaisim
from kuaisim.platform.execution.driver import copy_candidates
from kuaisim.platform.storage.layout import Storage

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")


def write(simulator, name, count):
    pd.DataFrame({"item_id": simulator.item_ids[:count]}).to_csv(name, index=False)


def test_an_edited_file_reruns_and_a_moved_one_does_not(lab, simulator):
    write(simulator, "a.csv", 20)
    (first,) = lab.run("env.candidates=a.csv")["runs"]
    shutil.move("a.csv", "b.csv")
    (moved,) = lab.run("env.candidates=b.csv")["runs"]
    assert (moved["trial"], moved["reused"]) == (first["trial"], True)
    write(simulator, "b.csv", 30)
    (edited,) = lab.run("env.candidates=b.csv")["runs"]
    assert (edited["trial"] != first["trial"], edited["reused"]) == (True, False)


def test_each_set_has_its_own_board_and_delete_removes_the_copies(lab, simulator):
    write(simulator, "a.csv", 20)
    write(simulator, "b.csv", 30)
    lab.run("env.candidates={grid: [a.csv, b.csv, null]}")
    names = sorted({row["board"].partition(" (")[0] for row in lab.json("report", "e")["rows"]})
    assert names == ["synthetic", *(f"synthetic env.candidates={it}.csv" for it in "ab")]
    lab.json("delete", "e", "--yes")
    assert not Path("runs/e").exists()


@pytest.mark.parametrize("text", [None, "item_id\ngone"])
def test_a_bad_file_is_refused_before_any_trial(lab, text):
    if text:
        Path("a.csv").write_text(text)
    code, _, err = lab.cli("run", "e.yaml", "env.candidates=a.csv", "algorithms={ddpg: {}}")
    assert (code, "a.csv" in err, Path("runs/e").exists()) == (2, True, False)


def test_a_file_that_changes_during_the_command_is_not_copied(simulator, tmp_path):
    write(simulator, tmp_path / "a.csv", 20)
    with pytest.raises(kuaisim.InputError, match="has changed since"):
        copy_candidates(str(tmp_path / "a.csv"), "0" * 16, Storage(str(tmp_path)), "e")


@pytest.mark.integration
def test_the_workers_and_the_saved_policy_use_the_copy(shared_ray, lab, simulator, monkeypatch):
    def copy_then_remove(name, *arguments):
        copy = copy_candidates(name, *arguments)
        Path(name).unlink()
        return copy

    monkeypatch.setattr("kuaisim.platform.execution.driver.copy_candidates", copy_then_remove)
    write(simulator, "a.csv", 20)
    options = "algorithms={a2c: {}}", "user_steps=1024", "resources.env_runners=1"
    (run,) = lab.run("env.candidates=a.csv", *options)["runs"]
    assert run["metrics"]["request/catalogue_coverage"]["mean"] <= 20 / simulator.n_items
    again = kuaisim.evaluate(run["policy"], simulator, "session")
    assert (again.metrics, len(again.notes)) == (run["metrics"], 1)
