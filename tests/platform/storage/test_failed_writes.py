"""A write that fails leaves the old content, and nothing else."""

import shutil

import pytest
import torch

from kuaisim.core import paths
from kuaisim.core.paths import Location, StorageError
from kuaisim.core.serialization import Format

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
    assert raised.type is paths.DiskFullError
    assert str(raised.value) == (
        f"cannot write {small_disk}/a (No space left on device). Free some space there."
    )


def test_a_save_to_a_full_disk_removes_the_parts_that_it_added(small_disk):
    thing, kept = Format("thing", 1, "make"), {"w": torch.zeros(1)}
    thing.write(small_disk, old := thing.pack({}, {"kept": kept}))
    before = sorted(small_disk.iterdir())
    parts = {"kept": kept, "fits": {"w": torch.ones(1000)}, "large": {"w": torch.ones(2**19)}}
    with pytest.raises(StorageError):
        thing.write(small_disk, thing.pack({}, parts))
    assert (sorted(small_disk.iterdir()), thing.read(small_disk)) == (before, old)


def test_a_write_that_fails_for_another_reason_leaves_no_file(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(StorageError, match="Check the path"):
        Location.of(tmp_path / "folder").write(b"x")
    assert list(tmp_path.rglob("*")) == [tmp_path / "folder"]
