"""A disk that fills while a trial trains."""

import shutil
import subprocess

import pytest

from tests.helpers import command

pytestmark = pytest.mark.fault


@pytest.mark.parametrize("kind", ["local", "ray"])
def test_a_full_disk_gives_one_message_and_leaves_a_clean_folder(lab, small_disk, kind):
    subprocess.run(["mount", "-o", "remount,size=6m", small_disk], check=True)
    shutil.copy("runs/mlflow.db", small_disk)
    given = "algorithms={ddpg: }", "user_steps=20000", "evaluation.every=10000"
    where = f"storage={small_disk}", "resources.checkpoint_seconds=0", f"resources.backend={kind}"
    done = subprocess.run(command("run", "e.yaml", *given, *where), capture_output=True, text=True)
    # Ray itself logs one line when it makes its authentication token.
    (message,) = (line for line in done.stderr.splitlines() if not line.startswith(("  ddpg", "[")))
    assert done.returncode == 2
    assert "checkpoint (No space left on device). Free some space" in message
    assert not list(small_disk.rglob("*.partial"))
    assert shutil.disk_usage(small_disk).free > 2**20
