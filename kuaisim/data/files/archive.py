"""Unpacking an untrusted archive safely."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from kuaisim.core.errors import InputError, first_line

MAX_BYTES = 100 * 10**9
MAX_RATIO = 100
"""Genuine logs compress by a factor of at most 20."""
_ANY_RATIO_BYTES = 100 * 10**6
"""A file may unpack to this size however small it is."""
MAX_MEMBERS = 100_000


class UnpackLimit:
    """Counts the bytes unpacked from a compressed file, and refuses a decompression bomb."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unpacked = 0
        self._max_bytes = min(MAX_BYTES, max(_ANY_RATIO_BYTES, MAX_RATIO * path.stat().st_size))

    def add(self, size: int) -> None:
        self._unpacked += size
        if self._unpacked > self._max_bytes:
            raise InputError(
                f"{self._path} unpacks to over {self._max_bytes / 1e9:.1f} GB, and the limit is "
                f"{MAX_RATIO} times a file's own size, up to {MAX_BYTES // 10**9} GB. "
                "If you trust it, unpack it yourself."
            )


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None
    """This is None for anything but a regular file."""


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz"))


def unpack(archive: Path, folder: Path, wanted: Callable[[Path], bool]) -> None:
    """Extract the regular files, and never a link. Files that are not `wanted` are left empty."""
    limit = UnpackLimit(archive)
    try:
        for count, member in enumerate(_members(archive), 1):
            limit.add(member.size)
            inside = PureWindowsPath(member.name)  # It parses both slashes, and drive letters.
            if inside.anchor or ".." in inside.parts:
                raise InputError(
                    f"{archive} holds {member.name!r}, which lies outside its folder. "
                    "Get the archive from a source that you trust."
                )
            if count > MAX_MEMBERS:
                raise InputError(f"{archive} holds over {MAX_MEMBERS:,} files. Unpack it yourself.")
            path = Path(*inside.parts)
            content = member.open() if member.open else None
            if content:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                with content, (folder / path).open("wb") as file:
                    if wanted(path):
                        shutil.copyfileobj(content, file)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as e:
        raise InputError(
            f"{archive} cannot be unpacked ({first_line(e)}). If it was cut off, download it again."
        ) from None


def _members(archive: Path) -> Iterator[_Member]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                opener = None if info.is_dir() else partial(zipped.open, info)
                yield _Member(info.filename, info.file_size, opener)
    else:
        with tarfile.open(archive) as tar:
            for entry in tar:
                extract = partial(tar.extractfile, entry) if entry.isfile() else None
                yield _Member(entry.name, entry.size, extract)
            # tarfile misses a truncation at a header. Reading to the end makes gzip report it.
            assert tar.fileobj is not None
            for rest in iter(partial(tar.fileobj.read, 2**20), b""):
                yield _Member("", len(rest), None)
