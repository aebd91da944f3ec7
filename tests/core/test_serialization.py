import json

import pandas as pd
import pytest
import torch

from kuaisim import InputError
from kuaisim.core.paths import Location
from kuaisim.core.serialization import Format

THING = Format("thing", version=2, remake="kuaisim make-thing")


def packed(value):
    parts = {"weights": {"w": torch.full((3,), value)}, "table": pd.DataFrame({"id": [value]})}
    return THING.pack({"value": value}, parts)


@pytest.fixture
def folder(tmp_path):
    THING.write(tmp_path / "thing", packed(1))
    return tmp_path / "thing"


def test_what_is_written_is_read(folder):
    read = THING.read(folder)
    assert read == packed(1)
    assert read.tensors("weights")["w"].tolist() == [1, 1, 1]
    assert read.table("table")["id"].tolist() == [1]


@pytest.mark.parametrize("writes_done", [0, 1, 2])
def test_an_interrupted_write_leaves_the_old_content(folder, monkeypatch, writes_done):
    write, calls = Location.write, iter(range(10))

    def interrupted(file, content):
        if next(calls) == writes_done:
            file.local.with_name(f".{file.local.name}.0a1b.partial").write_bytes(content[:5])
            raise KeyboardInterrupt
        write(file, content)

    with monkeypatch.context() as patch:
        patch.setattr(Location, "write", interrupted)
        with pytest.raises(KeyboardInterrupt):
            THING.write(folder, packed(2))
    assert THING.read(folder) == packed(1)

    THING.write(folder, packed(3))
    assert THING.read(folder) == packed(3)
    assert len(list(folder.iterdir())) == 3


def test_writing_again_keeps_a_users_own_files(folder):
    (folder / "notes.txt").write_text("mine")
    THING.write(folder, packed(2))
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "text"), [("a.tex", ""), ("manifest.json", "{}"), ("manifest.json", "x")]
)
def test_a_folder_of_other_things_is_not_written_to(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="something other than a thing"):
        THING.write(tmp_path, packed(1))
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("weights-*", lambda path: path.unlink(), "is missing"),
        ("table-*", lambda path: path.write_bytes(path.read_bytes()[:-1]), "checksum"),
        ("manifest.json", lambda path: path.write_text("{"), "not valid JSON"),
        (
            "manifest.json",
            lambda p: p.write_text(p.read_text().replace('e": 1', 'e": 9')),
            "checksum",
        ),
    ],
)
def test_damage_is_named_and_can_be_written_over(folder, pattern, damage, cause):
    damage(next(folder.glob(pattern)))
    with pytest.raises(InputError, match=f"damaged: .*{cause}.*kuaisim make-thing"):
        THING.read(folder)
    THING.write(folder, packed(1))
    assert THING.read(folder) == packed(1)


def test_a_newer_format_is_refused_by_name(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps({**manifest, "version": 3}))
    with pytest.raises(InputError, match=r"kuaisim-thing version 3.*Upgrade"):
        THING.read(folder)


def test_another_kind_is_refused(folder):
    with pytest.raises(InputError, match="is not a policy: its format is 'kuaisim-thing'"):
        Format("policy", 1, "x").read(folder)
