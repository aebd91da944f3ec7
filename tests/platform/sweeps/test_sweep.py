"""Sweeps on a real Ray."""

import json
import shutil

import pytest

import kuaisim
from kuaisim.cli.run_output import search_results
from kuaisim.platform.config.experiment import Experiment, load_experiment
from kuaisim.platform.execution.run import run_experiment
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.sweeps.sweep import run_sweep
from tests.platform.helpers import ProgressReporter, runs_of

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("shared_ray")]

GOOD, DIVERGES, IDLE = 1e-3, 1e30, 1e-9


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return str(tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def sweep(simulator_folder, storage):
    def sweep(watch=None, rerun=False, **changes):
        values = {
            "name": "sweep",
            "simulator": str(simulator_folder),
            "task": "listwise",
            "algorithms": {"cf": {"lr": {"grid": [GOOD, DIVERGES, IDLE]}}, "random": None},
            "user_steps": 24_000,
            "evaluation": {"every": 6000, "users": 128},
            "resources": {"max_concurrent": 1, "checkpoint_seconds": 0},
            "storage": storage,
        }
        return run_sweep(Experiment.parse(values | changes), ProgressReporter(watch), rerun)

    return sweep


@pytest.fixture(scope="module")
def report(sweep):
    return sweep()


@pytest.mark.every_commit
def test_a_poor_trial_is_stopped_a_diverged_one_fails_and_the_best_is_retrained(report, storage):
    states = {trial.values["lr"]: trial.state for trial in report.trials}
    assert states == {GOOD: "finished", DIVERGES: "failed", IDLE: "stopped"}
    assert [trial.diverged for trial in report.trials] == [False, True, False]
    assert report.trials[2].user_steps <= 12_000
    assert [(it.name, "diverged" in it.error) for it in report.failures] == [("cf trial 2", True)]
    assert report.best == {"cf": report.trials[0]}
    assert [(run.label, run.seed) for run in report.runs] == [("cf", 0), ("random", 0)]
    assert "best.yaml" in list(search_results(report))[-1]
    assert json.loads(json.dumps(report.as_json()))["best"]["cf"]["values"] == {"lr": GOOD}

    runs = {run.info.run_name: run for run in runs_of(Storage(storage).database_uri, "sweep")}
    assert len(runs) == 5
    stopped, searched, final = runs["cf trial 3"], runs["cf trial 1"], runs["cf seed 0"]
    assert (stopped.info.status, stopped.data.tags["stopped_early"]) == ("FINISHED", "true")
    assert not any(name.startswith("final/") for name in stopped.data.metrics)
    assert runs["cf trial 2"].info.status == "FAILED"
    for seed in ("seed", "evaluation.seed"):
        assert searched.data.params[seed] != final.data.params[seed]
    assert not list(Storage(storage).root.local.rglob("checkpoint"))


@pytest.mark.every_commit
def test_the_written_file_is_ready_to_run(report):
    experiment = load_experiment(report.experiment_file)
    assert experiment.algorithms == {"cf": {"lr": GOOD}, "random": None}
    again = run_experiment(experiment, ProgressReporter()).runs
    assert [(run.reused, run.run_id) for run in again] == [(True, r.run_id) for r in report.runs]


def test_a_finished_sweep_only_prints(sweep, report):
    again = sweep(watch=lambda *_: pytest.fail("a trial ran"))
    assert (again.trials, again.best, again.failures) == (
        report.trials,
        report.best,
        report.failures,
    )


@pytest.mark.fault
def test_an_interrupted_sweep_continues_and_remembers_its_rungs(sweep, report, storage):
    def interrupt(name, spec, user_steps, points):
        if name == "cf trial 3":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(name="interrupted", watch=interrupt)
    ran = set()
    again = sweep(name="interrupted", watch=lambda name, *_: ran.add(name))
    assert ran == {"cf trial 3", "cf seed 0", "random seed 0"}
    assert again.trials == report.trials
    statuses = [run.info.status for run in runs_of(Storage(storage).database_uri, "interrupted")]
    assert sorted(statuses) == ["FAILED"] + 4 * ["FINISHED"]


def test_optuna_searches_the_env_too_and_a_raised_limit_continues(sweep):
    given = {
        "name": "optuna",
        "task": "retention",
        "algorithms": {"cem": {"elite": {"uniform": [0.1, 0.5]}}},
        "env": {"sessions": 1, "lambda_": {"choice": [0, 5]}},
        "user_steps": 2000,
    }
    first = sweep(**given, sweep={"search": "optuna", "trials": 2})
    more = sweep(**given, sweep={"search": "optuna", "trials": 4})
    assert (len(more.trials), more.trials[:2]) == (4, first.trials)
    assert more.best["cem"].score == min(trial.score for trial in more.trials)
    written = load_experiment(more.experiment_file)
    assert written.env["lambda_"] == more.best["cem"].values["env.lambda_"]


def test_the_limit_on_time_pauses_the_search_until_it_is_raised(sweep):
    given = {"name": "timed", "algorithms": {"cf": {"lr": {"grid": [GOOD, IDLE]}}}}
    report = sweep(**given, sweep={"minutes": 1e-3})
    assert {trial.state for trial in report.trials} == {"paused"}
    assert (report.best, report.runs) == ({}, [])
    assert "raise sweep.minutes" in report.failures[0].error
    more = sweep(**given, sweep={"minutes": 60})
    assert ([trial.state for trial in more.trials], more.failures) == (["finished", "stopped"], [])


def test_a_refused_rerun_clears_nothing(sweep, report, storage):
    before = sorted(Storage(storage).root.local.glob("sweep/*/**/*.json"))
    with pytest.raises(kuaisim.InputError, match="needs 64 CPUs"):
        sweep(rerun=True, resources={"env_runners": 64})
    assert sorted(Storage(storage).root.local.glob("sweep/*/**/*.json")) == before


def test_what_a_later_command_takes_up(sweep, report, storage):
    """A failure that may pass, and a trial that ASHA let through before a better one came."""
    own = Storage(storage).root.local / "later"
    shutil.copytree(own.with_name("sweep") / "trials", own / "trials")
    (journal,) = shutil.copytree(own.with_name("sweep") / "sweeps", own / "sweeps").iterdir()
    document = json.loads(journal.read_text())
    document["trials"][1] |= {"error": "MemoryError", "diverged": False}
    document["trials"][2]["state"] = "running"
    journal.write_text(json.dumps(document))
    ran = set()
    sweep(name="later", watch=lambda name, *_: ran.add(name))
    assert ran == {"cf trial 2", "cf trial 3"}


def test_a_sweep_scores_in_the_evaluations_simulator(sweep, truth, tmp_path):
    truth.save(tmp_path / "truth")
    evaluation = {"every": 500, "users": 16, "simulator": str(tmp_path / "truth")}
    algorithms = {"cf": {"lr": {"grid": [GOOD]}}}
    result = sweep(name="elsewhere", algorithms=algorithms, user_steps=500, evaluation=evaluation)
    assert not result.failures
    assert result.scored_in == truth.name
    assert len(result.runs) == 1
