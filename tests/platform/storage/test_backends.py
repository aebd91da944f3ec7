"""Storage behaves the same on a local disk, S3 and GCS."""

import json
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import mkdtemp

import pandas as pd
import pytest
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from pyarrow import fs

import kuaisim
from kuaisim.core.paths import Location
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.run import run_experiment
from kuaisim.platform.storage.layout import Storage, TrialResult
from kuaisim.platform.storage.lock import lock_experiment
from tests.platform.helpers import MlflowServer, ProgressReporter, assert_whole

remote = pytest.mark.parametrize("backend", ["s3", "gcs"])
TREE = {"a/one": b"1", "a/b/c/two": b"22", "a/b/.empty": b"", "ab/three": b"333"}


@pytest.fixture
def root(bucket):
    return Location.of(bucket())


@pytest.fixture
def tree(root):
    """On S3 and GCS, its folders have no marker objects."""
    for name, content in TREE.items():
        (root / name).write(content)
    return root


@pytest.fixture(scope="module")
def tracking(tmp_path_factory):
    server = MlflowServer(tmp_path_factory.mktemp("mlflow"))
    try:
        server.start()
        yield server.uri
    finally:
        server.kill()


def test_a_location_survives_printing_and_pickling(root):
    file = root / "b c%20?#é+" / "e.gz"
    file.write(b"plain")
    assert Location.of(str(file)).read() == pickle.loads(pickle.dumps(file)).read() == b"plain"
    assert file.read(2) == b"pl"


def test_a_missing_path_is_empty_and_can_be_deleted(tree):
    missing = tree / "a" / "on"
    missing.delete()
    assert (missing.exists(), missing.read(), missing.names()) == (False, None, [])
    assert (tree / "a" / "one").read() == b"1"


def test_a_folder_lists_its_files_and_folders(tree):
    assert sorted(tree.names()) == ["a", "ab"]
    assert sorted((tree / "a").names()) == ["b", "one"]


def test_files_are_listed_with_their_sizes(tree):
    assert (tree / "a").files() == {"one": 1, "b/c/two": 2, "b/.empty": 0}
    assert (tree / "none").files() == {}


def test_a_folder_exists_and_is_not_a_file(tree):
    folder = tree / "a" / "b"
    assert (folder.exists(), folder.is_file(), folder.read()) == (True, False, None)


def test_deleting_a_folder_spares_one_whose_name_starts_the_same(backend, tree):
    (tree / "a").delete()
    assert not any((tree / name).is_file() for name in TREE if name.startswith("a/"))
    if backend != "s3":  # SeaweedFS lists emptied folders until its own cleaner removes them.
        assert (tree.names(), (tree / "a").exists()) == (["ab"], False)
    assert (tree / "ab" / "three").read() == b"333"


def test_folders_that_another_tool_made_are_listed_and_deleted(bucket, root):
    filesystem, path = fs.FileSystem.from_uri(bucket("made/empty"))
    filesystem.create_dir(path)
    (root / "made" / "file").write(b"1")
    assert sorted((root / "made").names()) == ["empty", "file"]
    (root / "made").delete()
    assert not (root / "made").exists()


@remote
def test_the_top_of_a_bucket_is_a_folder(backend, request):
    top = Location.of(request.getfixturevalue(f"{backend}_server")(""))
    (top / "top" / "file").write(b"1")
    assert "top" in top.names()
    assert Location.of(str(top / "top" / "file")).read() == b"1"


def test_an_interrupted_write_leaves_a_whole_file_and_no_other(root):
    file = root / "file"
    file.write(b"whole")

    def write_until_interrupted(seconds):
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while True:
            file.write(b"whole")

    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for moment in range(1, 30):
            with pytest.raises(KeyboardInterrupt):
                write_until_interrupted(moment / 2000)
            assert (root.names(), file.read()) == (["file"], b"whole")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_a_reader_finds_a_whole_file_or_none_while_it_is_rewritten(root):
    file, versions = root / "file", [b"[" + b"." * size + b"]" for size in range(60)]

    def rewrite():
        for number, content in enumerate(versions):
            file.write(content)
            if number % 3 == 0:
                file.delete()

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(rewrite)
        while not writing.done():
            assert file.read() in (None, *versions)
        writing.result()
    assert file.read() == versions[-1]


def test_a_simulator_is_saved_over_another_and_loaded(bucket, root, simulator, truth):
    truth.save(bucket())
    simulator.save(bucket())
    assert kuaisim.load_simulator(bucket()).checksum == simulator.checksum != truth.checksum
    simulator.save(fresh := root / "fresh")
    assert sorted(root.names()) == sorted([*fresh.names(), "fresh"])


def test_a_simulator_is_not_saved_among_other_folders(bucket, tree, simulator):
    with pytest.raises(kuaisim.InputError, match="something other than a simulator"):
        simulator.save(bucket())


@pytest.mark.parametrize("backend", ["s3"])  # The GCS emulator checks no credentials.
def test_wrong_credentials_are_named(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    wrong = Location.of(bucket("sim"))
    for use in (lambda: kuaisim.load_simulator(wrong), lambda: wrong.write(b""), wrong.delete):
        with pytest.raises(kuaisim.InputError, match="Check the address and the credentials"):
            use()


def test_the_lock_refuses_a_second_driver_until_it_is_released(root):
    refused = pytest.raises(kuaisim.InputError, match="another process")
    with lock_experiment(root, "x"), refused, lock_experiment(root, "x"):
        pass
    assert not (root / ".lease").exists()


@remote
def test_the_lease_of_a_killed_driver_is_taken_over(root, monkeypatch):
    monkeypatch.setattr("kuaisim.platform.storage.lock._HEARTBEAT_SECONDS", 0.05)
    (root / ".lease").write(b"of a driver that was killed")
    with lock_experiment(root, "x"):
        assert (root / ".lease").read() not in (None, b"of a driver that was killed")
    assert not root.names()


def test_a_trial_folder_is_opened_finished_and_cleared(bucket):
    folder = Storage(bucket()).trial("e", "t")
    curve, per_user = [{"user_steps": 0, "values": {}}], pd.DataFrame({"reward": [1.0]})
    folder.open({"kuaisim.code": "1"})
    folder.record(curve, per_user, "torch")
    folder.checkpoint.write(b"state")
    assert (folder.curve(), folder.result()) == (curve, None)

    folder.finish(result := TrialResult({}, curve, {}, 1.0, []))
    assert folder.result() == result
    assert folder.read_per_user(0).equals(per_user)
    assert sorted(folder.path.names()) == ["evaluations", "origin.json", "result.json"]

    folder.clear()
    assert (folder.path.files(), folder.result()) == ({}, None)


@remote
def test_remote_storage_needs_an_mlflow_server(bucket, simulator_folder):
    values = {"name": "x", "simulator": str(simulator_folder), "storage": bucket()}
    experiment = Experiment.parse(values | {"task": "session", "algorithms": {"ddpg": {}}})
    with pytest.raises(kuaisim.InputError, match=r"storage is remote .* an MLflow server"):
        run_experiment(experiment, ProgressReporter())


@pytest.mark.storage
def test_an_experiment_reaches_mlflow_and_is_reused_and_rerun(
    backend, bucket, shared_ray, tracking, simulator, tmp_path, monkeypatch, cli
):
    simulator.save(bucket("sim"))
    monkeypatch.setenv("KUAISIM_STORAGE", bucket())
    name, steps = f"on {backend}", [0, 2000, 4000]
    values = {
        "name": name,
        "simulator": bucket("sim"),
        "task": "session",
        "algorithms": {"ddpg": {"replay_size": 5000}},
        "user_steps": steps[-1],
        "evaluation": {"every": steps[1], "users": 32},
        "resources": {"checkpoint_seconds": 0},
        "tracking": tracking,
    }
    experiment = Experiment.parse(values)

    def run_and_check(rerun=False):
        copy = mkdtemp(dir=tmp_path)
        (run,) = run_experiment(experiment, ProgressReporter(), rerun).runs
        assert_whole(tracking, name, [run.trial], steps)
        folder = Storage("runs").trial(name, run.trial)
        assert run.policy == bucket(f"runs/{name}/trials/{run.trial}/policy")
        assert not folder.checkpoint.exists()
        logged = Path(download_artifacts(run_id=run.run_id, tracking_uri=tracking, dst_path=copy))
        assert kuaisim.evaluate(str(logged / "policy"), simulator, "session").metrics == run.metrics
        per_user = pd.read_parquet(logged / "evaluations" / f"{steps[-1]}.parquet")
        assert per_user.equals(folder.read_per_user(steps[-1]))
        return run

    first, second, third = run_and_check(), run_and_check(), run_and_check(rerun=True)
    assert (first.reused, second.reused, third.reused) == (False, True, False)
    assert first.run_id == second.run_id != third.run_id
    assert kuaisim.evaluate(third.policy, bucket("sim"), "session").metrics == first.metrics
    assert not MlflowClient(tracking).list_artifacts(first.run_id)

    def housekeeping(*arguments):
        code, out, err = cli(*arguments, "--tracking", tracking, "--json")
        assert code == 0, err
        return json.loads(out)["experiments"]

    (listed,) = housekeeping("list")
    assert (listed["name"], listed["finished"], listed["mlflow_runs"]) == (name, 1, 1)
    assert housekeeping("delete", name, "--yes") == [listed]
    assert housekeeping("list") == housekeeping("clean", "--yes") == []
    assert Storage("runs").root.files().keys() <= {".lock"}
