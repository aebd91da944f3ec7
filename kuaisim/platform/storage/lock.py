"""A lock that allows one driver for each experiment. It is freed soon after a driver is killed.

It is the operating system's flock where that exists, and a lease everywhere else: in a bucket, on
Windows, and on some Lustre and NFS mounts.
"""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from uuid import uuid4

from kuaisim.core.errors import InputError
from kuaisim.core.paths import NO_SPACE, DiskFullError, Location, StorageError

_HEARTBEAT_SECONDS = 2
"""The time between a lease's heartbeats. GCS allows about one write a second to an object."""
_MISSED_HEARTBEATS = 5
"""A lease that is unchanged for this many heartbeats has expired."""
_ACQUIRE_SECONDS = 0.2
"""How long to wait for a lock, since `is_locked` holds it for a moment."""
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


class LockedError(InputError):
    """Another process has locked the experiment's folder."""


@contextmanager
def lock_experiment(folder: Location, name: str, busy: InputError | None = None) -> Iterator[None]:
    """Lock the experiment's folder for the block. Raise `busy` if another driver has it."""
    with ExitStack() as held:
        if not _acquire(folder, "", held):
            raise busy or LockedError(
                f"{name} is being run by another process. Wait for it, or change `name`."
            )
        yield


@contextmanager
def wait_for_lock(folder: Location, prefix: str = "") -> Iterator[None]:
    """Wait for a local folder's lock, for work that holds it briefly. Buckets are not locked.

    `prefix` begins the names of the lock's files, so that a folder can have several locks.
    """
    with ExitStack() as held:
        while folder.local and not _acquire(folder, prefix, held):
            held.close()
            time.sleep(_ACQUIRE_SECONDS)
        yield


def is_locked(folder: Location) -> bool:
    """Whether a driver holds the folder now. This writes nothing."""
    if folder.local and os.access(folder.local / ".lock", os.W_OK):
        with ExitStack() as held:
            if _flock(folder.local / ".lock", held) is False:
                return True
    return _is_renewed(folder / ".lease")


def _acquire(folder: Location, prefix: str, held: ExitStack) -> bool:
    """Take the lock until `held` closes. Return False if another process has it."""
    acquired = _flock(folder.local / f"{prefix}.lock", held) if folder.local else None
    lease = folder / f"{prefix}.lease"
    if acquired is None:
        return _lease(lease, held)
    if acquired and lease.exists():  # Another node has mounted the folder without flock.
        if _is_renewed(lease):
            return False
        lease.delete()
    return acquired


def _flock(file: Path, held: ExitStack) -> bool | None:
    """Return whether the lock was taken, or None if there is no flock here."""
    try:
        import fcntl
    except ImportError:  # Windows has no such module.
        return None
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as attempt:
            stream = attempt.enter_context(file.open("ab"))
            for is_last in (False, True):
                with suppress(BlockingIOError):
                    fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    held.push(attempt.pop_all())
                    # Closing is not enough, since a forked child shares the open file.
                    held.callback(fcntl.flock, stream, fcntl.LOCK_UN)
                    return True
                if not is_last:
                    time.sleep(_ACQUIRE_SECONDS)
    except OSError as error:
        if error.errno in _NO_FLOCK:
            return None
        is_full = error.errno in NO_SPACE
        hint = "Free some space there" if is_full else "Choose another"
        raise InputError(
            f"storage: cannot write to {file.parent} ({error.strerror}). {hint}."
        ) from None
    return False


def _lease(file: Location, held: ExitStack) -> bool:
    """Take a lease: a file that its holder keeps changing, and that expires if it stays the same.

    This works between machines, because it compares no clocks and looks up no process.
    """
    if _is_renewed(file):
        return False
    token = uuid4().hex.encode()
    # `kuaisim delete` has to work on a full disk, where no other driver can write either.
    with suppress(DiskFullError):
        file.write(token)
        time.sleep(_HEARTBEAT_SECONDS)
        if file.read() != token:  # Of two that start together, the later write wins.
            return False

    released = Event()

    def renew() -> None:
        while True:
            with suppress(StorageError):
                file.write(uuid4().hex.encode())
            if released.wait(_HEARTBEAT_SECONDS):
                break
        with suppress(StorageError):
            file.delete()

    heartbeat = Thread(target=renew, daemon=True)
    heartbeat.start()
    # If storage does not answer, the lease is left to expire.
    held.callback(heartbeat.join, _HEARTBEAT_SECONDS * _MISSED_HEARTBEATS)
    held.callback(released.set)
    return True


def _is_renewed(lease: Location) -> bool:
    """Watch the lease for a few heartbeats, and return whether its holder is still changing it."""
    before = lease.read()
    if not before:
        return False
    for _ in range(_MISSED_HEARTBEATS):
        time.sleep(_HEARTBEAT_SECONDS)
        now = lease.read()
        if now != before:
            return now is not None
    return False
