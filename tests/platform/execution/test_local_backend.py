"""A trial in the command's own process is the same trial as on Ray, and leaves the caller alone."""

import json
import os
import pty
import random
import select
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mlflow import MlflowClient

import kuaisim
from kuaisim.core.seeding import GlobalGenerators
from kuaisim.platform.cluster.presence import address_file
from kuaisim.platform.config.experiment import load_experiment
from kuaisim.platform.config.run_config import Resources
from kuaisim.platform.execution.local_backend import suits
from kuaisim.platform.execution.run import run_experiment
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.storage.provenance import JOB_VARIABLE
from tests.helpers import command
from tests.platform.helpers import ProgressReporter, assert_whole, runs_of

PLUGIN = """
import os, random, sys
import numpy as np, torch
from kuaisim.algorithms.ddpg import DDPG
from kuaisim.core.paths import StorageError

class Mine(DDPG):
    def update(self, batch):
        {line}
        return super().update(batch)
"""
DRAWING = "batch.reward.add_(torch.rand(()) + np.random.rand() + random.random())"
DRAWING_AT_BUILD = """
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.offset = np.random.rand()
"""
SMALL = "users: 16, batch_size: 16, warmup: 0"
MINE = f"mine: {{algorithm: 'local_learner:Mine', {SMALL}}}"
LOCAL = "resources.backend=local"
SHORT = ("user_steps=192", "evaluation.every=64", "resources.checkpoint_seconds=0")


@pytest.fixture
def write_plugin(lab, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    return lambda line: lab.write("local_learner", PLUGIN.format(line=line))


def run(*overrides, show=None):
    return run_experiment(load_experiment("e.yaml", [*SHORT, *overrides]), ProgressReporter(show))


def stop_half_way(name, spec, user_steps, points):
    if 64 <= user_steps < spec.user_steps:
        raise KeyboardInterrupt


def stored(finished):
    """All that a trial stores, but for how long it took, where it ran and who began it."""
    folder = Path(finished.policy).parent
    files = {
        str(file.relative_to(folder)): file.read_bytes()
        for file in folder.rglob("*")
        if file.is_file()
    }
    result = json.loads(files["result.json"]) | {"seconds": None, "runners": None}
    return files | {"result.json": result, "origin.json": None}


def logged(uri, finished):
    client = MlflowClient(uri)
    found = client.get_run(finished.run_id)
    varying = {"kuaisim.attempt", "kuaisim.folder", "kuaisim.requested_at"}
    curves = {
        name: [
            (point.step, point.value) for point in client.get_metric_history(finished.run_id, name)
        ]
        for name in found.data.metrics.keys() - {"train/seconds"}
    }
    tags = {name: value for name, value in found.data.tags.items() if name not in varying}
    artifacts = sorted(file.path for file in client.list_artifacts(finished.run_id))
    return found.info.status, found.data.params, tags, curves, artifacts


@pytest.mark.integration
@pytest.mark.every_commit
def test_both_backends_store_and_log_the_same_and_continue_each_other(no_ray, lab, write_plugin):
    import ray

    write_plugin(DRAWING)
    others = "a2c: {users: 16, batch_size: 16}, bc: {data: log, users: 16, batch_size: 16}"
    wild = f"wild: {{algorithm: ddpg, critic_lr: 1e30, {SMALL}}}"
    every = f"algorithms={{{MINE}, {others}, {wild}}}"
    ray.init(num_cpus=1, include_dashboard=False, log_to_driver=False)
    try:
        here, there = run(every, "name=here", LOCAL), run(every, "name=there")
        assert (here.backend, there.backend) == ("local", "ray")
        assert [finished.label for finished in here.runs] == ["mine", "a2c", "bc"]
        for ours, theirs in zip(here.runs, there.runs, strict=True):
            assert ours.trial == theirs.trial
            assert stored(ours) == stored(theirs)
            assert logged(lab.uri, ours) == logged(lab.uri, theirs)
        (ours,), (theirs,) = here.failures, there.failures
        assert (ours.trial, ours.error) == (theirs.trial, theirs.error)

        for first, second in (("local", "ray"), ("ray", "local")):
            given = f"algorithms={{{MINE}}}", f"name={first} first"
            with pytest.raises(KeyboardInterrupt):
                run(*given, f"resources.backend={first}", show=stop_half_way)
            steps = []
            show = lambda name, spec, done, points, steps=steps: steps.append(done)  # noqa: E731
            (continued,) = run(*given, f"resources.backend={second}", show=show).runs
            assert steps[0] > 64
            assert stored(continued) == stored(here.runs[0])
    finally:
        ray.shutdown()


def test_an_interrupted_trial_continues_to_the_same_numbers(lab, write_plugin):
    write_plugin(DRAWING)
    given = f"algorithms={{{MINE}}}", LOCAL
    (unbroken,) = run(*given, "name=unbroken").runs
    with pytest.raises(KeyboardInterrupt):
        run(*given, show=stop_half_way)
    assert [found.info.status for found in runs_of(lab.uri, "e")] == ["KILLED"]
    steps = []
    (continued,) = run(*given, show=lambda name, spec, done, points: steps.append(done)).runs
    assert steps == [128, 192]
    assert stored(continued) == stored(unbroken)
    assert_whole(lab.uri, "e", [continued.trial], [0, 64, 128, 192])
    assert run(*given).backend is None


@pytest.mark.parametrize(
    ("line", "error", "restarts"),
    [
        ("raise ValueError('my bug')", "ValueError: my bug", 0),
        ("sys.exit(3)", "SystemExit: 3", 0),
        ("raise StorageError('no answer')", "StorageError: no answer", 5),
    ],
)
def test_a_failed_trial_is_reported_and_the_next_one_runs(lab, write_plugin, line, error, restarts):
    write_plugin(line)
    result = lab.run(*SHORT, LOCAL, f"algorithms={{{MINE}, ddpg: {{{SMALL}}}}}", code=1)
    (failure,) = result["failures"]
    assert (failure["error"], result["backend"]) == (error, "local")
    assert 'local_learner.py", line' in Path(failure["traceback"]).read_text()
    assert lab.err.count("Restarting local_learner:Mine seed 0 from its checkpoint") == restarts
    assert sorted(found.info.status for found in runs_of(lab.uri, "e")) == ["FAILED", "FINISHED"]


def process_state():
    return {
        "generators": (random.getstate(), np.random.get_state()[1].tolist()),  # noqa: NPY002
        "torch's generator": torch.get_rng_state().tolist(),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "process": (Path.cwd(), dict(os.environ), list(sys.path), sys.stdout, sys.stderr),
        "warnings": list(warnings.filters),
    }


def test_the_caller_and_the_trial_do_not_affect_each_other(lab, write_plugin):
    meddling = "os.chdir('/'); torch.set_default_dtype(torch.float32)"
    write_plugin(f"assert torch.get_num_threads() == 1; {DRAWING}; {meddling}")
    small = {"algorithm": "local_learner:Mine", "users": 16, "batch_size": 16, "warmup": 0}
    given = {"algorithms": {"mine": small}, "user_steps": 64, "resources": {"backend": "local"}}
    plain = kuaisim.run("e.yaml", name="plain", **given)
    torch.set_num_threads(2)
    torch.manual_seed(1)
    try:
        with torch.no_grad():
            before = process_state()
            results = kuaisim.run("e.yaml", **given)
            assert process_state() == before
    finally:
        torch.set_num_threads(1)
    assert results.backend == "local"
    assert results.leaderboard.equals(plain.leaderboard)
    manifests = {Path(each.runs["policy"][0], "manifest.json") for each in (plain, results)}
    assert len({manifest.read_text() for manifest in manifests}) == 1


def test_a_learner_that_draws_as_it_is_built_repeats(lab, write_plugin):
    source = PLUGIN.format(line="batch.reward.add_(self.offset)")
    lab.write("local_learner", source + DRAWING_AT_BUILD)
    weights = []
    for name in ("first", "second"):
        GlobalGenerators.seed(len(name))
        (finished,) = run(f"name={name}", f"algorithms={{{MINE}}}", LOCAL).runs[-1:]
        weights.append(Path(finished.policy, "manifest.json").read_text())
    assert weights[0] == weights[1]


def test_an_edit_to_a_learner_is_followed_in_the_same_process(lab, write_plugin):
    write_plugin("return {'version': 1}")
    trials = []
    for version in (1, 22):
        Path("local_learner.py").write_text(PLUGIN.format(line=f"return {{'version': {version}}}"))
        (finished,) = run(f"algorithms={{{MINE}}}", LOCAL).runs
        assert stored(finished)["result.json"]["curve"][-1]["values"]["train/version"] == version
        trials.append(finished.trial)
    assert trials[0] != trials[1]


def test_a_breakpoint_in_a_plug_in_gets_the_terminal(lab, write_plugin):
    """The baseline comes first, so that a bar is being drawn when the learner begins."""
    write_plugin("secret = 6 * 7; breakpoint()")
    ours, theirs = pty.openpty()
    arguments = command("run", "e.yaml", *SHORT, f"algorithms={{popular: , {MINE}}}")
    variables = os.environ | {"TERM": "xterm", "PYTHONBREAKPOINT": ""}
    process = subprocess.Popen(arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=variables)

    def read_until(ending):
        text, deadline = b"", time.monotonic() + 120
        while ending not in text:
            assert time.monotonic() < deadline, text
            if select.select([ours], [], [], 1)[0]:
                text += os.read(ours, 4096)
        return text

    try:
        before = read_until(b"(Pdb) ")
        assert b"100%" in before
        assert before.rfind(b"\x1b[?25h") > before.rfind(b"\x1b[?25l")  # The cursor is shown.
        assert not select.select([ours], [], [], 0.3)[0]  # Nothing draws over the prompt.
        os.write(ours, b"p secret\n")
        assert b"42" in read_until(b"(Pdb) ")
        os.write(ours, b"quit\ny\n")  # Python 3.14 asks whether to quit.
        read_until(b"Interrupted. The same command continues.")
        assert process.wait() == 130
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


@pytest.fixture
def laptop(no_ray, monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_ADDRESS")
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr(os, "cpu_count", lambda: 4)


def is_local(*algorithms, **resources):
    return suits(Resources(**resources), [SimpleNamespace(algorithm=name) for name in algorithms])


def test_auto_is_local_only_where_ray_adds_nothing(laptop, monkeypatch):
    assert is_local("ddpg")
    assert is_local("ddpg", "a2c", max_concurrent=1)
    assert is_local("ddpg", "a2c", backend="local")
    assert not is_local("ddpg", "a2c")
    assert not is_local("ddpg", backend="ray")
    assert not is_local("rllib:PPO")
    for name in ("workers", "env_runners", "learners", "gpus_per_learner", "max_concurrent"):
        assert not is_local("ddpg", **{name: 2})
    for variable in ("RAY_ADDRESS", JOB_VARIABLE):
        with monkeypatch.context() as changed:
            changed.setenv(variable, "auto")
            assert not is_local("ddpg")

    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    assert is_local("ddpg", "a2c")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert is_local("ddpg")


@pytest.mark.parametrize("variables", [(), ("TMPDIR",), ("RAY_TMPDIR", "TMPDIR")])
def test_we_look_for_a_cluster_where_ray_leaves_its_address(monkeypatch, tmp_path, variables):
    from ray._common.utils import get_ray_address_file

    for name in ("RAY_TMPDIR", "TMPDIR"):
        monkeypatch.delenv(name, raising=False)
    for name in variables:
        monkeypatch.setenv(name, str(tmp_path / name))
    assert str(address_file()) == get_ray_address_file(None)


@pytest.mark.parametrize(
    ("arguments", "variable", "message"),
    [
        (("run", "e.yaml", "resources.workers=2"), None, "`workers` needs Ray"),
        (("run", "e.yaml", "resources.max_concurrent=2"), None, "`max_concurrent` needs Ray"),
        (("run", "e.yaml", "algorithms={'rllib:PPO': }", "--dry-run"), None, "rllib:PPO needs Ray"),
        (("sweep", "e.yaml", "algorithms={ddpg: {gamma: {grid: [0]}}}"), None, "a sweep needs Ray"),
        (("run", "e.yaml"), "RAY_ADDRESS", "RAY_ADDRESS names a cluster"),
        (("run", "e.yaml"), JOB_VARIABLE, "`ray job submit` needs Ray"),
    ],
)
def test_what_needs_ray_is_refused(lab, monkeypatch, arguments, variable, message):
    if variable:
        monkeypatch.setenv(variable, "{}")
        monkeypatch.setenv("KUAISIM_STORAGE", str(Path.cwd()))
    code, _, err = lab.cli(*arguments, LOCAL)
    assert (code, message in err) == (2, True), err
    assert not Storage("runs").experiment("e").exists()
