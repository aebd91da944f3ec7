"""The data files that a user's modules have read, and whether those have changed since.

Python tells an audit hook of each file that it opens, which includes those of NumPy, pickle and
torch. It does not tell of one that a library opens in C. Of those, we watch only Arrow's reading of
Parquet, by wrapping the class that does it.
"""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, wraps
from pathlib import Path
from types import FrameType
from typing import Any

_CHANGED = ""
"""It stands for the digest of a file that changed after it was read, and matches no content."""

_read_by: dict[str, dict[str, str]] = {}
"""For each watched module, the files that it has read, with their digests at the first read."""


def watch_reads(module: str) -> None:
    """Record from now on which files the module reads."""
    is_first = not _read_by
    _read_by.setdefault(module, {})
    if is_first:
        sys.addaudithook(_record_open)
        _watch_parquet()


def forget_reads(module: str) -> None:
    """Start the module's record anew, as when it is about to run again."""
    watch_reads(module)
    _read_by[module] = {}


def assume_read(module: str, files: Iterable[str], before: float) -> None:
    """Record files that the module read unwatched, some time before the Unix time `before`."""
    for file in files:
        with suppress(OSError, ValueError):
            has_changed = any(part.stat().st_ctime > before for part in _parts(Path(file)))
            _record(module, file, has_changed)


def has_read_changed_file(module: str) -> bool:
    return any(changed_files(_read_by.get(module, {}).copy()))


def files_read(modules: Iterable[str]) -> dict[str, str]:
    """Return a digest of each file that these modules have read.

    A path inside the working directory is relative, so that it still holds in a moved project or
    in a Ray job's copy of it.
    """
    digests = {}
    for module in modules:
        for file, digest in _read_by.get(module, {}).copy().items():
            present = _digest(file)
            if present is not None:
                name = file.removeprefix(f"{Path.cwd()}{os.sep}")
                digests[name] = digest if present == digest else _CHANGED
    return digests


def changed_files(digests: Mapping[str, str]) -> Iterator[str]:
    """Yield the files that now have other content. A file that is gone is not among them."""
    return (file for file, digest in digests.items() if _digest(file) not in (digest, None))


def _record_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open":
        return
    given, _, flags = arguments
    if isinstance(given, int) or flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
        return
    module = _reading_module(sys._getframe().f_back)
    if module and os.path.isfile(given):  # noqa: PTH113 - the name may also be bytes.
        _record(module, os.fsdecode(given))


def _watch_parquet() -> None:
    """`pandas.read_parquet` and Arrow's `read_table` give this class their file or folder."""
    from pyarrow.parquet import ParquetDataset

    create = ParquetDataset.__init__

    @wraps(create)
    def record_and_create(self: Any, path_or_paths: Any, *args: Any, **kwargs: Any) -> None:
        module = _reading_module(sys._getframe().f_back)
        paths = path_or_paths if isinstance(path_or_paths, list) else [path_or_paths]
        for path in paths:
            if module and isinstance(path, str | Path):
                _record(module, str(path))
        create(self, path_or_paths, *args, **kwargs)

    ParquetDataset.__init__ = record_and_create


def _record(module: str, name: str, has_changed: bool = False) -> None:
    file = os.path.abspath(name)  # noqa: PTH100 - it also resolves `..`.
    if file in _read_by[module] or file.startswith(("/proc/", "/sys/")) or file.endswith(".py"):
        return
    digest = _digest(file)
    if digest is not None:
        _read_by[module][file] = _CHANGED if has_changed else digest


def _reading_module(frame: FrameType | None) -> str | None:
    """Return the user's module that is opening a file, or None if kuaisim or an import is."""
    while frame is not None:
        if _is_kuaisims(frame) or frame.f_code.co_filename.startswith("<frozen importlib"):
            return None
        module: str = frame.f_globals.get("__name__", "")
        if module in _read_by:
            if module == "__main__" and not _is_called_by_kuaisim(frame):
                return None  # A script also reads files for itself, outside any plug-in.
            return module
        frame = frame.f_back
    return None


def _is_called_by_kuaisim(frame: FrameType | None) -> bool:
    while frame is not None and not _is_kuaisims(frame):
        frame = frame.f_back
    return frame is not None


def _is_kuaisims(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "kuaisim"


def _parts(path: Path) -> list[Path]:
    """Return a file, or the files of a folder without the hidden ones, which Arrow skips."""
    paths = sorted(path.rglob("[!._]*")) if path.is_dir() else [path]
    return [part for part in paths if part.is_file()]


def _digest(name: str) -> str | None:
    """Digest the content of a file or a folder. Return None if there is nothing to read."""
    path = Path(name).absolute()
    digests = {}
    try:
        for part in _parts(path):
            status = part.stat()
            stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
            digests[str(part.relative_to(path))] = _file_digest(part, stamp)
    except OSError:
        return None
    if not digests:
        return None
    if "." in digests:  # The path is a single file.
        return digests["."]
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:16]


@lru_cache(maxsize=65536)
def _file_digest(file: Path, stamp: tuple[int, int, int]) -> str:
    """`stamp` is the file's size and times of change, so that it is read again only if touched."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]
