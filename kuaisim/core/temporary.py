"""Temporary folders. They may hold a log's rows, so they must not outlive the process."""

import errno
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kuaisim.core.paths import DiskFullError

_GUARD = 'trap "" HUP INT TERM; read -r line; rm -rf -- "$1"'
"""A script that waits for its input to close, which it does however this process ends."""
_PROBE_BYTES = 2**20


@contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private folder that is deleted after the block, or when this process is killed.

    It is in `TMPDIR`, or hidden in `parent`. If the block fails because the folder's disk is full,
    the error is a `DiskFullError`.
    """
    with reporting_full_disk(parent):
        prefix = ".kuaisim-" if parent else "kuaisim-"
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).absolute()
    with _deleted_afterwards(folder), reporting_full_disk(parent):
        yield folder


@contextmanager
def reporting_full_disk(folder: Path | None = None) -> Iterator[None]:
    """Raise `DiskFullError` if the block fails while `folder`, or else `TMPDIR`, has no space.

    The disk itself is asked, because DuckDB's and SQLite's errors do not carry the system's code.
    """
    try:
        yield
    except DiskFullError:
        raise
    except Exception:
        place = folder or Path(tempfile.gettempdir())
        try:
            with tempfile.TemporaryFile(dir=place) as probe:
                probe.write(os.urandom(_PROBE_BYTES))  # Zeros need no space on some file systems.
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                other = "" if folder else ", or set TMPDIR to a larger disk"
                raise DiskFullError(
                    f"cannot write in {place} ({error.strerror}). Free some space there{other}."
                ) from None
        raise


@contextmanager
def _deleted_afterwards(folder: Path) -> Iterator[None]:
    guard = None
    try:
        if os.name == "posix":  # In its own session, a signal to this process's group misses it.
            command = ["/bin/sh", "-c", _GUARD, "kuaisim-cleanup", str(folder)]
            guard = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if guard:
            guard.kill()
            guard.communicate()
