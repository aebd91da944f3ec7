"""Experiments whose learners start from another label, or from a saved policy."""

import shutil
from pathlib import Path

import pytest
import yaml

import kuaisim
from kuaisim.platform.config.experiment import Experiment, load_experiment
from kuaisim.platform.execution.trial_spec import plan
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.sweeps.sweep import run_sweep
from tests.algorithms.test_start import saved
from tests.platform.helpers import ProgressReporter

SMALL = {"users": 16, "batch_size": 16}
TIGER = {**SMALL, "warmup": 0, "levels": 2, "encoder": {"name": "sasrec", "length": 5}}
ROWS = {"grpo": {**SMALL, "init": "tiger"}, "tiger": TIGER}
SHORT = ("user_steps=128", "evaluation.every=64")


def override(rows):
    return (
        f"algorithms={yaml.safe_dump(rows, default_flow_style=True, width=1000, sort_keys=False)}"
    )


def experiment(rows, **changes):
    values = {"name": "e", "simulator": "s", "task": "session", "algorithms": rows}
    return Experiment.parse(values | changes)


def curve(run, name="e"):
    points = Storage("runs").trial(name, run["trial"]).curve()
    return [point["values"]["session/total_reward"] for point in points]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"cf": {"init": "cf"}}, "cf starts from cf, so none"),
        ({"cf": {"init": "bc"}, "bc": {"init": "cf"}}, "cf starts from bc starts from cf"),
        ({"grpo": {"init": "tiger"}}, "'tiger' is neither a label of this experiment nor a folder"),
        ({"grpo": {"init": "no/such"}}, r"grpo\.init: .*is not a policy"),
        ({"grpo": {"init": "popular"}, "popular": {}}, "popular is not trained here"),
        ({"grpo": {"init": "bc"}, "bc": {"lr": {"grid": [1, 2]}}}, "it is not one policy"),
        ({"grpo": {"init": 3}}, r"grpo\.init: expected text"),
    ],
)
def test_a_start_that_cannot_be_had_is_refused(rows, message):
    with pytest.raises(kuaisim.InputError, match=message):
        experiment(rows)


def test_an_id_follows_the_start_and_not_its_label_or_folder(simulator, tmp_path):
    def ids(rows, **changes):
        trials = plan(experiment(rows, **changes), simulator)
        return [trial.spec.id for trial in trials if trial.label == "grpo"]

    assert ids(ROWS) == ids({"grpo": {**SMALL, "init": "x"}, "x": TIGER | {"algorithm": "tiger"}})
    assert ids(ROWS) != ids(ROWS | {"tiger": TIGER | {"lr": 1}})
    assert ids(ROWS) == ids(ROWS, seeds=[5, 0])[1:]

    for name in ("a", "b"):
        saved("sasrec", simulator).save(tmp_path / name)
    saved("sasrec", simulator, lr=1).save(tmp_path / "c")
    a, b, c = (ids({"grpo": {"init": str(tmp_path / name)}}) for name in "abc")
    assert a == b != c


def test_each_seed_and_grid_point_starts_from_its_own_trial(simulator):
    rows = {"grpo": {"init": {"grid": ["tiger", "sasrec"]}}, "tiger": TIGER, "sasrec": {}}
    trials = plan(experiment(rows, seeds=[0, 1], env={"rho": {"grid": [0, 1]}}), simulator)
    tuned = [trial.spec for trial in trials if trial.spec.start]
    assert {spec.start.id for spec in tuned} == {trial.spec.id for trial in trials[8:]}
    for spec in tuned:
        assert (spec.seed, spec.env) == (spec.start.seed, spec.start.env)
        assert spec.settings["levels"] == spec.start.settings.get("levels", 0)


def test_an_experiment_pretrains_and_then_tunes(lab):
    given = (*SHORT, override(ROWS), "resources.backend=local", "seeds=[0,1]")
    runs = lab.run(*given)["runs"]
    for tuned, first in zip(runs[:2], runs[2:], strict=True):
        # A trial's first evaluation comes before its first update.
        assert curve(tuned)[0] == curve(first)[-1]
    assert all(run["reused"] for run in lab.run(*given)["runs"])
    assert {row["seeds"] for row in lab.json("report", "e")["rows"] if row["label"] == "grpo"} == {
        2
    }

    # The same trial may get another policy, as it does from other code or an edited data file.
    shutil.rmtree(runs[2]["policy"])
    shutil.copytree(runs[3]["policy"], runs[2]["policy"])
    assert [trial["finished"] for trial in lab.run(*given, "--dry-run")["trials"]].count(False) == 1
    again = lab.run(*given)
    assert [run["reused"] for run in again["runs"]] == [False, True, True, True]
    assert any("tiger has a new policy" in note for note in again["notes"])

    shutil.copytree(runs[0]["policy"], "kept")
    (further,) = lab.run(*SHORT, override({"grpo": {**SMALL, "init": "kept"}}), given[-2])["runs"]
    assert curve(further)[0] == curve(again["runs"][0])[-1]
    shutil.rmtree("kept")
    assert len(kuaisim.load_policy(further["policy"]).recommend("new", k=9)) == 9


def test_a_mismatch_or_a_leak_is_refused_before_anything_trains(lab, simulator):
    saved("cf", simulator).save("kept")
    for changes, message in {
        ("algorithms={ddpg: {init: cf}, cf: {}}",): "algorithms.ddpg: init: the policy of cf gives",
        ("algorithms={tiger: {init: kept}}",): "has other networks than this learner",
        ("algorithms={cf: {init: kept}}", "env.held_out_users=0.2"): "keeps for evaluation",
    }.items():
        code, _, error = lab.cli("run", "e.yaml", *changes)
        assert code == 2
        assert message in " ".join(error.split())
    assert not Path("runs/e/trials").exists()


def test_a_trial_whose_start_failed_says_so(lab):
    rows = ROWS | {"tiger": TIGER | {"lr": 1e30}}
    failures = lab.run(*SHORT, override(rows), "resources.backend=local", code=1)["failures"]
    assert failures[0]["error"] == "it starts from tiger, which did not finish"


@pytest.mark.integration
def test_ray_tunes_to_the_same_numbers_and_a_separate_runner_gets_the_start(shared_ray, lab):
    here, there = (
        lab.run(*SHORT, override(ROWS), f"name={name}", f"resources.backend={name}")["runs"][0]
        for name in ("local", "ray")
    )
    assert (here["trial"], curve(here, "local")) == (there["trial"], curve(there, "ray"))
    apart = lab.run(*SHORT, override(ROWS), "resources.env_runners=1")["runs"]
    assert curve(apart[0])[0] == curve(apart[1])[-1]


@pytest.mark.integration
def test_a_sweep_trains_the_start_once_for_all_its_trials(shared_ray, lab):
    searched = [*SHORT, override(ROWS), "algorithms.grpo.lr={grid: [0.001, 0.01]}", "name=sweep"]
    result = run_sweep(load_experiment("e.yaml", searched), ProgressReporter())
    assert not result.failures
    assert {run.label for run in result.runs} == {"grpo", "tiger"}
    stored = [trial["algorithm"] for trial in Storage("runs").finished_trials("sweep")]
    assert stored.count("tiger") == 2  # One is for the search, and one for the final run.
    assert len({row["board"] for row in lab.json("report", "sweep")["rows"]}) == 1


@pytest.mark.integration
def test_one_of_rllibs_algorithms_starts_from_a_policy(shared_ray, lab):
    appo = {"algorithm": "rllib:APPO", "users": 8, "batch_size": 64}
    rows = {"first": appo, "then": appo | {"init": "first", "config": {"lr": 1e-12}}}
    first, then = lab.run(*SHORT, override(rows))["runs"]
    assert curve(then)[0] == curve(first)[-1] == pytest.approx(curve(then)[-1], rel=1e-3)
