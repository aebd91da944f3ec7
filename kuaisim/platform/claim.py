"""One driver at a time for an experiment. A killed one never blocks the next for long."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from threading import Event, Thread
from uuid import uuid4

from filelock import FileLock, Timeout

from kuaisim.errors import InputError
from kuaisim.location import Location, StorageError

_BEAT_SECONDS = 1
_SILENT_BEATS = 10
"""A lease that stays the same for this long has lost its driver."""


@contextmanager
def claim(folder: Location, name: str) -> Iterator[None]:
    """Hold the experiment's folder for the block, or refuse if another driver does."""
    busy = InputError(f"{name} is being run by another process. Wait for it, or change `name`.")
    with _lock(folder.local, busy) if folder.local else _lease(folder / ".lease", busy):
        yield


def turn(folder: Location) -> AbstractContextManager[None]:
    """For a brief job, which waits for others. Two must not make one database at once."""
    return _lock(folder.local, busy=None) if folder.local else nullcontext()


@contextmanager
def _lock(folder: Path, busy: InputError | None) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(blocking=busy is None)
    except Timeout as error:
        raise busy or error from None
    except OSError as error:
        raise InputError(
            f"storage: cannot write to {folder} ({error.strerror}). Choose another."
        ) from None
    with lock:
        yield


@contextmanager
def _lease(file: Location, busy: InputError) -> Iterator[None]:
    """An object store has no locks, so the holder keeps changing a file. No clocks are compared."""
    if held := file.read():
        for _ in range(_SILENT_BEATS):
            time.sleep(_BEAT_SECONDS)
            if (now := file.read()) is None:
                break
            if now != held:
                raise busy
    file.write(mine := uuid4().hex.encode())
    time.sleep(_BEAT_SECONDS)
    if file.read() != mine:  # Of two that start together, the later write wins.
        raise busy

    released = Event()

    def beat() -> None:
        while True:
            with suppress(StorageError):
                file.write(uuid4().hex.encode())
            if released.wait(_BEAT_SECONDS):
                return

    heart = Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        with suppress(StorageError):
            file.delete()
