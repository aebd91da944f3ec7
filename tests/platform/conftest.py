"""Real storage for the platform's tests."""

import shutil
import subprocess

import pytest


@pytest.fixture
def small_disk(tmp_path):
    """An empty folder on a file system of its own, which holds 1 MiB."""
    (folder := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)
