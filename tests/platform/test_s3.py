"""Storage on a real S3 server: SeaweedFS, if its `weed` is on the PATH."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from pyarrow import fs

import kuaisim
from kuaisim.location import Location
from kuaisim.platform.claim import claim
from kuaisim.platform.experiment import Experiment
from kuaisim.platform.run import run_experiment
from kuaisim.platform.storage import Storage
from tests.platform.helpers import MlflowServer, Watcher, assert_whole, free_port, wait_until

pytestmark = [
    pytest.mark.ray,
    pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS's weed is not on the PATH"),
]


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """Gives a URI for a path. All its options are in it, so Ray's workers need no variables."""
    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    keys = [{"accessKey": "test", "secretKey": "test"}]
    identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = [
        f"-{part}.port{kind}={port if (part, kind) == ('s3', '') else free_port()}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    options = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -dir=. -master.telemetry=false -volume.max=20"
    options += " -master.volumeSizeLimitMB=64 -s3 -s3.config=s3.json -s3.port.iceberg=0"
    server = subprocess.Popen(
        ["weed", "server", *options.split(), *ports],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )

    def uri(path):
        query = f"scheme=http&endpoint_override=127.0.0.1:{port}&region=us-east-1"
        return f"s3://test:test@lab/{path}?{query}"

    def created():
        try:
            fs.FileSystem.from_uri(f"{uri('')}&allow_bucket_creation=true")[0].create_dir("lab")
            Location.of(uri("ready")).write(b"yes")
        except OSError:
            return False
        return True

    try:
        wait_until(created)
        yield uri
    finally:
        os.killpg(server.pid, signal.SIGKILL)


def test_a_location_names_itself_and_holds_files(bucket):
    folder = Location.of(bucket("a")) / "b c%20?#é"
    (folder / "d" / "e.gz").write(b"plain")
    assert (Location.of(str(folder)) / "d" / "e.gz").read() == b"plain"
    assert (folder.names(), (folder / "none").read()) == (["d"], None)
    folder.delete()
    assert (folder / "d" / "e.gz").read() is None


def test_wrong_credentials_are_named(bucket):
    with pytest.raises(kuaisim.InputError, match="Check the address and the credentials"):
        kuaisim.load_simulator(bucket("sim").replace("test:test", "test:wrong"))


def test_a_live_lease_refuses_a_second_driver_and_a_dead_one_does_not(bucket):
    folder = Location.of(bucket("leased"))
    (folder / ".lease").write(b"of a driver that was killed")
    refused = pytest.raises(kuaisim.InputError, match="another process")
    with claim(folder, "x"), refused, claim(folder, "x"):
        pass
    assert not folder.names()


def test_a_run_keeps_all_on_s3(bucket, ray_running, simulator, tmp_path, monkeypatch):
    simulator.save(bucket("sims/a"))
    monkeypatch.setenv("KUAISIM_STORAGE", bucket("lab"))
    values = {
        "name": "on s3",
        "simulator": bucket("sims/a"),
        "task": "session",
        "algorithms": {"ddpg": {"replay_size": 5000}},
        "user_steps": 20_000,
        "evaluation": {"every": 10_000, "users": 128},
        "resources": {"checkpoint_seconds": 0},
    }
    with pytest.raises(kuaisim.InputError, match=r"storage is remote .* an MLflow server"):
        run_experiment(Experiment.parse(values), Watcher())

    server = MlflowServer(tmp_path)
    try:
        server.start()
        experiment = Experiment.parse(values | {"tracking": server.uri})
        (run,) = run_experiment(experiment, Watcher()).runs
        assert_whole(server.uri, "on s3", [run.trial], [0, 10_000, 20_000])
        assert run_experiment(experiment, Watcher()).runs[0].reused
    finally:
        server.kill()
    assert run.policy.startswith("s3://test:test@lab/lab/runs/on%20s3/trials/")
    assert kuaisim.evaluate(run.policy, bucket("sims/a"), "session").metrics == run.metrics
    assert not Storage("runs").trial("on s3", run.trial).checkpoint.exists()
    assert len(list(tmp_path.rglob("policy/manifest.json"))) == 1  # Among the run's artifacts.
