"""Temporary folders. They may hold a log's rows, so they must not outlive the process."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kuaisim.core.paths import NO_SPACE, DiskFullError

_GUARD = 'trap "" HUP INT TERM; read -r line; rm -rf -- "$1"'
"""A script that deletes a folder when its input closes, as it does however this process ends."""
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
    """Raise `DiskFullError` if the block fails and `folder`, or else `TMPDIR`, has no space."""
    try:
        yield
    except DiskFullError:
        raise
    except Exception as error:
        place = folder or Path(tempfile.gettempdir())
        reason = _reason_from_probe(place) or _reason_in_duckdb_message(error, place)
        if reason is None:
            raise
        other = "" if folder else ", or set TMPDIR to a larger disk"
        raise DiskFullError(
            f"cannot write in {place} ({reason}). Free some space there{other}."
        ) from None


def _reason_from_probe(folder: Path) -> str | None:
    """Try a write in the folder, because most errors do not say which disk was full."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(os.urandom(_PROBE_BYTES))  # Zeros need no space on some file systems.
    except OSError as error:
        return error.strerror if error.errno in NO_SPACE else None
    return None


def _reason_in_duckdb_message(error: BaseException | None, folder: Path) -> str | None:
    """Find a full disk that the probe misses, because DuckDB frees the space of a failed write.

    DuckDB's error has no field for the system's error or for the file, so we must read its text.
    """
    while error is not None:
        for reason in map(os.strerror, NO_SPACE):
            if reason in str(error) and f'"{folder}{os.sep}' in str(error):
                return reason
        error = error.__context__
    return None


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
