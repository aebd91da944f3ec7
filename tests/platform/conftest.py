"""Real storage for the platform's tests: a local disk, and S3 and GCS servers on loopback."""

import json
import os
import shutil
import signal
import subprocess
import sysconfig
from contextlib import contextmanager
from urllib.parse import quote
from uuid import uuid4

import pytest
from pyarrow import fs

from kuaisim.core.paths import Location
from tests.platform.helpers import answers, free_port, wait_until

# They are set before any Ray starts, so that its workers have them too.
os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="the/S3+secret")
os.environ.pop("AWS_SESSION_TOKEN", None)


@pytest.fixture(params=["local", "s3", "gcs"])
def backend(request):
    """Override it with `pytest.mark.parametrize("backend", [...])` to test fewer kinds."""
    return request.param


@pytest.fixture
def bucket(backend, request, tmp_path):
    """`bucket("a/b")` is a path or URI inside an empty folder that only this test uses."""
    if backend == "local":
        return lambda path="": str(tmp_path / "bucket" / path)
    uri, folder = request.getfixturevalue(f"{backend}_server"), uuid4().hex[:8]
    return lambda path="": uri(quote(f"{folder}/{path}".rstrip("/")))


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """Runs SeaweedFS, and gives the URI of a path in its bucket."""
    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    keys = [{"accessKey": "test", "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}]
    identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = [
        f"-{part}.port{kind}={port if (part, kind) == ('s3', '') else free_port()}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    options = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -dir=. -master.telemetry=false -volume.max=20"
    options += " -master.volumeSizeLimitMB=64 -s3 -s3.config=s3.json -s3.port.iceberg=0"

    def uri(path):
        query = f"scheme=http&endpoint_override=127.0.0.1:{port}&region=us-east-1"
        return f"s3://lab/{path}?{query}"

    def created():
        try:
            fs.FileSystem.from_uri(f"{uri('')}&allow_bucket_creation=true")[0].create_dir("lab")
            Location.of(uri("ready")).write(b"yes")
        except OSError:
            return False
        return True

    with _serving(folder, "weed", "server", *options.split(), *ports):
        wait_until(created)
        yield uri


@pytest.fixture(scope="session")
def gcs_server(tmp_path_factory):
    """Runs gcp-storage-emulator, and gives the URI of a path in its bucket."""
    port = free_port()
    options = f"start --host 127.0.0.1 --port {port} --in-memory --default-bucket lab"
    query = f"scheme=http&endpoint_override=127.0.0.1:{port}"
    with _serving(tmp_path_factory.mktemp("gcs"), "gcp-storage-emulator", *options.split()):
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/storage/v1/b/lab"))
        yield lambda path: f"gs://anonymous@lab/{path}?{query}"


@pytest.fixture
def small_disk(tmp_path):
    """An empty folder on a file system of its own, which holds 1 MiB."""
    (folder := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def _serving(folder, name, *arguments):
    program = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if program is None:
        pytest.skip(f"the storage server {name} is not installed")
    server = subprocess.Popen(
        [program, *arguments],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
