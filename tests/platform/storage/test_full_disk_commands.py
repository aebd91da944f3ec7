"""A full disk ends any command with one message that names it, and leaves no partial file."""

import os
import shutil
import subprocess
import tempfile

import pytest

from tests.helpers import command

pytestmark = pytest.mark.fault


def assert_refused(result, cause):
    code, _, message = result
    assert (code, message.count("\n")) == (2, 1), message
    assert cause in message


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        (("--users", 20_000), "the log needs about 23 MB"),
        (("--users", 10, "--items", 50_000), "No space left on device"),
    ],
)
def test_synthesize(cli, small_disk, size, cause):
    assert_refused(cli("synthesize", small_disk / "log", *size), cause)
    assert not list(small_disk.iterdir())


# The copy of the text does not fit in the smallest, and DuckDB's table does not fit in the others.
@pytest.mark.parametrize("room", [0.5, 1.2, 1.6])
def test_reading_a_log_with_a_full_tmpdir(cli, log_folder, small_disk, monkeypatch, room):
    size = int(room * (log_folder / "data/log_standard_synthetic.csv").stat().st_size)
    subprocess.run(["mount", "-o", f"remount,size={size}", small_disk], check=True)
    monkeypatch.setattr(tempfile, "tempdir", str(small_disk))
    assert_refused(cli("inspect", log_folder), "Free some space there, or set TMPDIR")
    assert not list(small_disk.iterdir())


def test_unpacking_an_archive_with_a_full_tmpdir(cli, log_folder, small_disk, monkeypatch):
    archive = shutil.make_archive("log", "zip", log_folder)
    monkeypatch.setattr(tempfile, "tempdir", str(small_disk))
    assert_refused(cli("inspect", archive), "Free some space there, or set TMPDIR")
    assert not list(small_disk.iterdir())


def test_output_that_is_redirected_to_a_full_disk(small_disk, tmp_path):
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free))
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    with (small_disk / "out.json").open("w") as out:
        options = {"stdout": out, "stderr": subprocess.PIPE, "text": True, "env": environment}
        done = subprocess.run(command("init", tmp_path / "new", "--json"), **options)
    assert_refused((done.returncode, None, done.stderr), "No space left on device")
