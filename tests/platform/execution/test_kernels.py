"""Every result records its kernels, and a mix of them is never silent."""

import json
from pathlib import Path

import pytest

from kuaisim.core.native import library as native
from kuaisim.core.native.library import host_paths, path_name
from kuaisim.platform.config.experiment import load_experiment
from kuaisim.platform.execution.cached_tasks import CachedTask, run_cached
from kuaisim.platform.execution.driver import open_driver
from kuaisim.platform.execution.run import run_experiment
from tests.platform.helpers import ProgressReporter, runs_of

NATIVE = host_paths()[0]
LEARNER = (
    "algorithms={popular: null, ddpg: {users: 16, batch_size: 16, warmup: 0}}",
    "user_steps=192",
    "evaluation.every=64",
    "resources={backend: local, checkpoint_seconds: 0}",
)


@pytest.fixture
def choose(monkeypatch):
    """Set the variable, as for a new command."""

    def choose(path):
        monkeypatch.setenv("KUAISIM_KERNELS", path)
        monkeypatch.setattr(native, "_chosen", [])

    choose("auto")
    return choose


def kernel_notes(document):
    return [note for note in document["notes"] if "different kernels" in note]


def logged(lab):
    return {
        run.data.tags["label"]: run.data.tags["kuaisim.kernels"] for run in runs_of(lab.uri, "e")
    }


@pytest.mark.parametrize("path", [NATIVE, "torch"])
def test_evaluate_and_compare_record_their_kernels(path, lab, choose, simulator_folder):
    choose(path)
    given = ("--simulator", simulator_folder, "--task", "listwise", "--users", 8)
    assert lab.json("evaluate", "popular", *given)["kernels"] == path
    assert lab.json("compare", "random", "popular", "--refits", 0, *given)["kernels"] == path


def test_a_wrong_choice_ends_a_command_with_one_message(lab, choose):
    choose("tourch")
    code, _, err = lab.cli("run", "e.yaml")
    assert (code, "Did you mean 'torch'?" in " ".join(err.split())) == (2, True)


def test_a_reused_result_of_other_kernels_is_noted_until_it_is_redone(lab, choose):
    choose("torch")
    first = lab.run()
    assert {row["kernels"] for row in first["leaderboard"]} == {"torch"}
    assert kernel_notes(first) == kernel_notes(lab.json("report", "e")) == []

    choose("auto")
    mixed = lab.run()
    (run,) = mixed["runs"]
    assert (run["trial"], run["reused"], run["kernels"]) == (
        first["runs"][0]["trial"],
        True,
        "torch",
    )
    (note,) = kernel_notes(mixed)
    assert f"with {NATIVE}, 1 with torch" in note
    assert kernel_notes(lab.json("report", "e")) == [note]
    assert logged(lab) == {"popular": "torch"}

    redone = lab.run("--rerun")
    assert kernel_notes(redone) == kernel_notes(lab.json("report", "e")) == []
    assert logged(lab) == {"popular": NATIVE}


@pytest.mark.parametrize(
    ("first", "second", "recorded"),
    [("torch", "auto", "torch"), ("auto", "torch", f"{NATIVE}+torch")],
)
def test_a_resumed_trial_keeps_its_kernels_or_records_both(first, second, recorded, lab, choose):
    def interrupt(name, spec, user_steps, points):
        if 64 <= user_steps < spec.user_steps:
            raise KeyboardInterrupt

    choose(first)
    with pytest.raises(KeyboardInterrupt):
        run_experiment(load_experiment("e.yaml", LEARNER), ProgressReporter(interrupt))
    choose(second)
    before = path_name()
    resumed = lab.run(*LEARNER)
    (run,) = (run for run in resumed["runs"] if run["label"] == "ddpg")
    stored = json.loads(Path(run["policy"]).with_name("result.json").read_text())
    assert run["kernels"] == stored["kernels"] == logged(lab)["ddpg"] == recorded
    assert len(kernel_notes(resumed)) == 1
    assert path_name() == before


@pytest.mark.integration
def test_a_study_notes_a_stored_task_of_other_kernels(shared_ray, lab, choose):
    tasks = [CachedTask(name, {"name": name}, path_name) for name in ("first", "second")]
    experiment = load_experiment("e.yaml", [])
    choose("torch")
    with open_driver(experiment, ProgressReporter()) as driver:
        assert run_cached(driver, "tasks", tasks[:1], rerun=False).results == ["torch"]
    assert driver.notes == []
    choose("auto")
    with open_driver(experiment, ProgressReporter()) as driver:
        assert run_cached(driver, "tasks", tasks, rerun=False).results == ["torch", NATIVE]
    (note,) = driver.notes
    assert f"1 with {NATIVE}, 1 with torch" in note
