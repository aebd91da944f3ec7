import tarfile

import pytest

from kuaisim import InputError
from kuaisim.data.files.archive import unpack
from kuaisim.data.load import read_log
from tests.data.official import pack

LOG = "user_id,item_id,timestamp,click\n" + "".join(f"{n},{n},{n},1\n" for n in range(5000))


@pytest.mark.parametrize("suffix", ["zip", "tar.gz"])
@pytest.mark.parametrize("name", ["../out.csv", "a/../../out.csv", "{}/out.csv", "..\\out.csv"])
def test_an_archive_cannot_write_outside_its_folder(tmp_path, suffix, name):
    archive = pack(tmp_path / f"a.{suffix}", {name.format(tmp_path): LOG})
    with pytest.raises(InputError, match="lies outside its folder"):
        unpack(archive, tmp_path / "inside", lambda path: True)
    assert list(tmp_path.iterdir()) == [archive]


def test_a_link_leads_nowhere(tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside)
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("link/out.csv"))
    unpack(tmp_path / "a.tar", tmp_path / "inside", lambda path: True)
    assert (tmp_path / "inside/link/out.csv").is_file()
    assert not list(outside.iterdir())


@pytest.mark.parametrize("suffix", ["zip", "tar.gz"])
def test_a_bomb_is_refused_before_it_is_written(tmp_path, suffix):
    archive = pack(tmp_path / f"a.{suffix}", {"log.csv": bytes(101 * 10**6)})
    with pytest.raises(InputError, match=r"unpacks to over 0\.1 GB, and the limit is"):
        unpack(archive, tmp_path / "inside", lambda path: True)
    assert list(tmp_path.iterdir()) == [archive]


@pytest.mark.parametrize("suffix", ["zip", "tar.gz"])
@pytest.mark.parametrize("lost", [4, 10_000])
def test_a_cut_off_archive_is_refused(tmp_path, suffix, lost):
    archive = pack(tmp_path / f"a.{suffix}", {"log.csv": LOG})
    archive.write_bytes(archive.read_bytes()[:-lost])
    with pytest.raises(InputError, match=r"cannot be unpacked.*cut off"):
        read_log(archive)


def test_an_error_in_an_unpacked_file_names_the_archive(tmp_path):
    archive = pack(tmp_path / "a.zip", {"in/log.csv": LOG + ",1,1,1\n"})
    with pytest.raises(InputError, match=r"a\.zip/in/log\.csv, row 5001 below"):
        read_log(archive)
