"""What `run` and `report` say of results that other code, or other defaults, produced."""

import json
import sqlite3
from pathlib import Path

import pytest

from kuaisim.data.synthetic import SyntheticLog
from kuaisim.envs.session import SessionEnv, SessionSettings
from kuaisim.policies import baselines
from tests.platform.lab import RULE


def make_other_code(files):
    for file in files:
        file.write_text(file.read_text().replace('"source ', '"source 0'))


def rows_of(report, algorithm="popular"):
    return [row for row in report["rows"] if row["algorithm"] == algorithm]


def test_a_result_from_other_code_is_reused_and_said_to_be(lab):
    lab.run()
    same = lab.run()
    assert (same["notes"], same["runs"][0]["other_code"]) == ([], False)
    make_other_code(Path("runs").rglob("origin.json"))
    other = lab.run()
    assert (other["runs"][0]["reused"], other["runs"][0]["other_code"]) == (True, True)
    assert "1 of the 1 reused trials came from other code" in other["notes"][0]
    assert other["notes"][0] in lab.err
    assert "1 came from other code" in lab.cli("run", "e.yaml")[1]


def test_a_fit_from_other_code_is_reused_and_said_to_be(lab):
    SyntheticLog(users=60, items=120).write(Path("log"))
    given = "data=log", "fit.settings={epochs: 1}", "fit.min_interactions=1", "env.repeats=allowed"
    planned = lab.run(*given, "--dry-run")
    assert planned["trials"] == [{"label": "popular", "seed": 0, "finished": False, "trial": None}]
    assert not Path("runs/simulators").exists()
    assert lab.run(*given)["notes"] == []
    make_other_code(Path("runs/simulators").glob("*.json"))
    assert "reused fits came from other code" in lab.run(*given)["notes"][0]
    assert "Fitting" not in lab.err


@pytest.mark.parametrize(
    ("owner", "attribute", "value", "subject"),
    [
        (baselines, "REVISIONS", {"popular": 2}, "popular"),
        (SessionEnv, "revision", 2, "the session task"),
    ],
)
def test_a_raised_revision_is_announced_and_the_old_result_kept(
    lab, monkeypatch, owner, attribute, value, subject
):
    monkeypatch.setattr(SessionEnv, "revision", 1)
    lab.run()
    monkeypatch.setattr(owner, attribute, value)
    assert f"results from revision 1 of {subject}" in lab.json("report", "e")["notes"][0]
    for mode in (["--dry-run"], []):
        document = lab.run(*mode)
        assert f"The revision of {subject} has gone from 1 to 2" in document["notes"][0]
    assert not document["runs"][0]["reused"]
    assert lab.run()["notes"] == []

    report = lab.json("report", "e")
    assert (len(rows_of(report)), len(report["notes"])) == (1, 1)
    assert "--all shows them" in report["notes"][0]
    every = rows_of(lab.json("report", "e", "--all"))
    assert sorted(row["current"] for row in every) == [False, True]


def test_results_stay_reportable_after_a_default_changes(lab, monkeypatch):
    class Later(SessionSettings):
        initial_temper: float = 4

    (before,) = lab.run()["runs"]
    monkeypatch.setattr(SessionEnv, "settings_type", Later)
    assert not lab.run()["runs"][0]["reused"]
    assert lab.run("env.initial_temper=20")["runs"][0]["reused"]
    old, new = rows_of(lab.json("report", "e"))
    assert old["metrics"] == before["metrics"] != new["metrics"]


def test_runs_logged_before_a_setting_existed_share_a_board_with_later_ones(lab, monkeypatch):
    monkeypatch.setattr(SessionEnv, "revision", 1)
    lab.run()
    with sqlite3.connect("runs/mlflow.db") as database:  # As release 0.1.0 logged it.
        of_env = (f"env.{it}" for it in SessionSettings.neutral_values())
        of_evaluation = (f"evaluation.{name}" for name in ("metrics", "worlds", "simulator"))
        for added in ("revisions.%", *of_evaluation, *of_env):
            database.execute("DELETE FROM params WHERE key LIKE ?", [added])
        database.execute("DELETE FROM tags WHERE key IN ('kuaisim.identity', 'kuaisim.revisions')")
    lab.run("algorithms={best_rate: }")
    report = lab.json("report", "e")
    assert ({row["board"] for row in report["rows"]}, report["notes"]) == ({"synthetic"}, [])


def test_after_an_edit_is_undone_the_report_shows_the_current_board(lab):
    def depths(*options):
        rows = rows_of(lab.json("report", "e", *options))
        return {row["metrics"]["session/depth"]["mean"]: row["board"] for row in rows}

    for depth in (3, 4):
        lab.write("my_rule", RULE.format(depth=depth))
        notes = lab.run("env.leave=my_rule:Rule")["notes"]
    assert "my_rule:Rule has changed, so its earlier results" in notes[0]
    assert depths() == {4: "synthetic"}
    lab.write("my_rule", RULE.format(depth=3))
    assert depths() == {3: "synthetic"}
    every = depths("--all")
    assert (every[3].endswith("(current)"), every[4].endswith("(earlier code)")) == (True, True)

    lab.write("my_rule", RULE.format(depth=5))
    assert "my_rule:Rule has been edited since" in lab.cli("report", "e")[1]
    Path("my_rule.py").unlink()  # On another machine, what was run last is current.
    assert depths() == {4: "synthetic"}


def test_a_row_that_is_current_in_one_experiment_is_not_marked_as_earlier(lab):
    def mine(name, ranker):
        lab.run(f"name={name}", f"algorithms={{mine: {{algorithm: {ranker}}}}}")

    mine("b", "popular")
    mine("a", "popular")
    mine("a", "random")
    rows = lab.json("report", "b", "a", "--all")["rows"]
    assert {row["label"]: row["current"] for row in rows if "mine" in row["label"]} == {
        "mine (a)": True,
        "mine (b)": True,
    }


def test_a_dry_run_lists_the_trials_and_writes_nothing(lab):
    def files():
        return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}

    (done,) = lab.run()["runs"]
    before = files()
    trials = lab.run("seeds=[0,1]", "algorithms={popular: , ddpg: }", "--dry-run")["trials"]
    assert [(it["label"], it["seed"], it["finished"]) for it in trials] == [
        ("popular", 0, True),
        ("popular", 1, False),
        ("ddpg", 0, False),
        ("ddpg", 1, False),
    ]
    assert trials[0]["trial"] == done["trial"]
    assert "0 of 1 trials are finished" in lab.cli("run", "e.yaml", "storage=new", "--dry-run")[1]
    code, _, err = lab.cli("run", "e.yaml", "env.reward_weights={clik: 1}", "--dry-run")
    assert (code, "unknown behaviour 'clik'" in err, files()) == (2, True, before)


def test_a_stored_result_describes_every_setting(lab):
    lab.run()
    trial = json.loads(next(Path("runs").rglob("result.json")).read_text())["trial"]
    assert (trial["env"]["held_out_users"], trial["revisions"]["task"]) == (0, SessionEnv.revision)
