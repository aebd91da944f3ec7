"""A lock that allows one driver for each experiment. It is freed soon after a driver is killed."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from threading import Event, Thread
from uuid import uuid4

from filelock import FileLock, Timeout

from kuaisim.core.errors import InputError
from kuaisim.core.paths import Location, StorageError

_HEARTBEAT_SECONDS = 2
"""The time between a lease's heartbeats. GCS allows about one write a second to an object."""
_MISSED_HEARTBEATS = 5
"""A lease that is unchanged for this many heartbeats has expired."""
_ACQUIRE_SECONDS = 0.2
"""How long to wait for a lock, since `is_locked` holds it for a moment."""


class LockedError(InputError):
    """Another process has locked the experiment's folder."""


@contextmanager
def lock_experiment(folder: Location, name: str, busy: InputError | None = None) -> Iterator[None]:
    """Lock the experiment's folder for the block. Raise `busy` if another driver has it."""
    busy = busy or LockedError(
        f"{name} is being run by another process. Wait for it, or change `name`."
    )
    with _lock(folder.local, busy) if folder.local else _lease(folder / ".lease", busy):
        yield


def is_locked(folder: Location) -> bool:
    """Whether a driver holds the folder now. This writes nothing."""
    if folder.local is None:
        return _is_renewed(folder / ".lease")
    file = folder.local / ".lock"
    if not (file.exists() and os.access(file, os.W_OK)):
        return False
    try:
        with FileLock(file, timeout=_ACQUIRE_SECONDS):
            return False
    except Timeout:
        return True


def wait_for_lock(folder: Location) -> AbstractContextManager[None]:
    """Wait for a local folder's lock, as a brief job should. Buckets are not locked."""
    return _lock(folder.local, busy=None) if folder.local else nullcontext()


@contextmanager
def _lock(folder: Path, busy: InputError | None) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(timeout=_ACQUIRE_SECONDS if busy else -1)
    except Timeout as error:
        raise busy or error from None
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        hint = "Free some space there" if is_full else "Choose another"
        raise InputError(f"storage: cannot write to {folder} ({error.strerror}). {hint}.") from None
    with lock:
        yield


@contextmanager
def _lease(file: Location, busy: InputError) -> Iterator[None]:
    """An object store has no locks, so the holder keeps changing a file. No clocks are compared."""
    if _is_renewed(file):
        raise busy
    file.write(token := uuid4().hex.encode())
    time.sleep(_HEARTBEAT_SECONDS)
    if file.read() != token:  # Of two that start together, the later write wins.
        raise busy

    released = Event()

    def renew() -> None:
        while True:
            with suppress(StorageError):
                file.write(uuid4().hex.encode())
            if released.wait(_HEARTBEAT_SECONDS):
                return

    heartbeat = Thread(target=renew, daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        released.set()
        heartbeat.join()
        with suppress(StorageError):
            file.delete()


def _is_renewed(lease: Location) -> bool:
    if held := lease.read():
        for _ in range(_MISSED_HEARTBEATS):
            time.sleep(_HEARTBEAT_SECONDS)
            if (now := lease.read()) != held:
                return now is not None
    return False
