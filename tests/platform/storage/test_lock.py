"""The lock on a file system that has no flock."""

import errno
import fcntl
import os

import pytest

from kuaisim.core.paths import Location
from kuaisim.platform.storage.lock import LockedError, is_locked, lock_experiment, wait_for_lock
from tests.platform.helpers import wait_until

FLOCK = fcntl.flock


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK], autouse=True)
def _no_flock(request, monkeypatch):
    def flock(*arguments):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr("kuaisim.platform.storage.lock._HEARTBEAT_SECONDS", 0.1)


def test_a_second_driver_is_refused_until_the_first_ends(tmp_path):
    folder = Location.of(tmp_path)
    with lock_experiment(folder, "e"):
        assert is_locked(folder)
        with pytest.raises(LockedError), lock_experiment(folder, "e"):
            pass
    assert (is_locked(folder), folder.names()) == (False, [".lock"])


def test_what_a_driver_that_was_killed_on_another_node_left_locks_nothing(tmp_path):
    folder = Location.of(tmp_path)
    (folder / ".lock").write(b"4242\nanother-node\n")  # As release 0.2.0 left it.
    (folder / ".lease").write(b"its last heartbeat")
    assert not is_locked(folder)
    with lock_experiment(folder, "e"):
        assert is_locked(folder)
    (folder / ".lease").write(b"its last heartbeat")
    with wait_for_lock(folder):
        assert is_locked(folder)


def test_a_full_disk_can_be_locked_so_that_space_can_be_freed(small_disk):
    (small_disk / "other").write_bytes(bytes(2**20))
    with lock_experiment(Location.of(small_disk), "e"):
        (small_disk / "other").unlink()
        assert wait_until(lambda: is_locked(Location.of(small_disk)))


def test_an_experiment_is_run_and_deleted(lab):
    lab.run()
    assert lab.json("delete", "e", "--yes")["notes"] == []
    assert Location.of("runs").names() == ["mlflow.db"]


def test_a_node_that_has_flock_respects_the_lease_of_one_that_does_not(tmp_path, monkeypatch):
    folder = Location.of(tmp_path)
    with lock_experiment(folder, "e"):
        monkeypatch.setattr("fcntl.flock", FLOCK)
        with pytest.raises(LockedError), lock_experiment(folder, "e"):
            pass
