"""A temporary folder never outlives its process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

from kuaisim.core.paths import DiskFullError
from kuaisim.core.temporary import reporting_full_disk, temporary_folder

HOLD = """
import sys
from pathlib import Path
from kuaisim.core.temporary import temporary_folder

with temporary_folder(Path(sys.argv[1])) as folder:
    (folder / "rows.csv").write_text("private")
    print(folder, flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_it_is_deleted_when_the_whole_process_group_is_killed(tmp_path, number):
    parent = tmp_path / "a b; $c"
    parent.mkdir()
    (parent / "mine").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    arguments = [sys.executable, "-c", HOLD, parent]
    with subprocess.Popen(arguments, start_new_session=True, **pipes) as process:
        process.stdout.readline()
        assert list(parent.glob("*/rows.csv"))
        os.killpg(process.pid, number)
        process.stdout.read()  # The process that deletes the folder holds this pipe too.
    assert [path.name for path in parent.iterdir()] == ["mine"]


def test_it_is_private_and_an_error_passes_through(tmp_path):
    with temporary_folder(tmp_path) as folder:
        assert folder.stat().st_mode & 0o077 == 0
    with pytest.raises(KeyError), temporary_folder(tmp_path):
        raise KeyError
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
def test_a_full_disk_is_recognised_in_duckdbs_message(tmp_path):
    """The folder has space, as it has once DuckDB has deleted what it could not finish."""

    def write():
        file = tmp_path / "rows.csv"
        file.unlink(missing_ok=True)
        file.symlink_to("/dev/full")
        duckdb.connect().execute(f"COPY (SELECT 1) TO '{file}' (USE_TMP_FILE false)")

    with pytest.raises(DiskFullError, match="No space left"), reporting_full_disk(tmp_path):
        write()
    (tmp_path / "other").mkdir()
    with pytest.raises(duckdb.IOException), reporting_full_disk(tmp_path / "other"):
        write()
