"""A write that fails leaves the old content, and nothing else."""

import shutil

import pytest

from kuaisim import location
from kuaisim.location import Location, StorageError

TOO_MUCH = bytes(2**21)


def test_a_write_to_a_full_disk_gives_its_space_back(small_disk):
    file = Location.of(small_disk / "checkpoint")
    file.write(b"old")
    free = shutil.disk_usage(small_disk).free
    with pytest.raises(StorageError):
        file.write(TOO_MUCH)
    assert (Location.of(small_disk).names(), file.read()) == (["checkpoint"], b"old")
    assert shutil.disk_usage(small_disk).free == free


def test_a_full_disk_is_named_and_the_hint_is_to_free_space(small_disk):
    (small_disk / "other").write_bytes(bytes(shutil.disk_usage(small_disk).free))
    with pytest.raises(StorageError, match="Free some space") as raised:
        Location.of(small_disk / "a").write(b"x")
    assert raised.type is location.DiskFullError
    assert str(raised.value) == (
        f"cannot write {small_disk}/a (No space left on device). Free some space there."
    )


def test_a_write_that_fails_for_another_reason_leaves_no_file(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(StorageError, match="Check the path"):
        Location.of(tmp_path / "folder").write(b"x")
    assert list(tmp_path.rglob("*")) == [tmp_path / "folder"]


def test_files_are_listed_and_downloaded_at_any_depth(tmp_path):
    folder = Location.of(tmp_path / "from")
    assert folder.files() == {}
    (folder / "a").write(b"")
    (folder / "b/c/.d").write(b"123")
    folder.download(tmp_path / "to")
    assert folder.files() == Location.of(tmp_path / "to").files() == {"a": 0, "b/c/.d": 3}
