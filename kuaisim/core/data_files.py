"""The data files that a user's modules have read, and whether those have changed since.

Python reports each file that it opens, which includes those of pandas, NumPy, pickle and torch.
It does not report a file that a library opens in C, as DuckDB does.
"""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from stat import S_ISREG
from types import FrameType
from typing import Any

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"

Stamp = tuple[int, int, int]
"""A file's size and its two times of change."""
_read_by: dict[str, dict[str, Stamp]] = {}
"""For each watched module, the files that it has read, with their stamps at the first read."""


def watch_reads(module: str, afresh: bool = False) -> None:
    """Record from now on which files the module reads. With `afresh`, forget the earlier ones."""
    if not _read_by:
        sys.addaudithook(_record_read)
    if afresh or module not in _read_by:
        _read_by[module] = {}


def has_read_changed_file(module: str) -> bool:
    reads = _read_by.get(module, {}).copy()
    return any(_stamp(file) not in (stamp, None) for file, stamp in reads.items())


def files_read(modules: Iterable[str]) -> dict[str, str]:
    """Return a digest of each file that these modules have read.

    The digest is empty if the file has changed since. A path inside the working directory is
    relative, so that it still holds in a moved project or in a Ray job's copy of it.
    """
    digests = {}
    for module in modules:
        for file, stamp in _read_by.get(module, {}).copy().items():
            present = _stamp(file)
            if present is not None:
                name = file.removeprefix(f"{Path.cwd()}{os.sep}")
                digests[name] = _digest(file, present) if present == stamp else ""
    return digests


def changed_files(digests: Mapping[str, str]) -> Iterator[str]:
    """Yield the files that now have other content. A file that is gone is not among them."""
    for file, digest in digests.items():
        stamp = _stamp(file)
        if stamp is not None and _digest(str(Path(file).absolute()), stamp) != digest:
            yield file


def _record_read(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open":
        return
    given, _, flags = arguments
    if isinstance(given, int) or flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
        return
    module = _reading_module(sys._getframe().f_back)
    stamp = _stamp(given) if module else None
    if module and stamp:
        file = os.path.abspath(os.fsdecode(given))  # noqa: PTH100 - it also resolves `..`.
        if not (file.startswith(("/proc/", "/sys/")) or file.endswith(".py")):
            _read_by[module].setdefault(file, stamp)


def _reading_module(frame: FrameType | None) -> str | None:
    """Return the user's module that is opening a file, or None if kuaisim or an import is."""
    while frame is not None:
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        if file.startswith((_PACKAGE, "<frozen importlib")):
            return None
        if module in _read_by:
            # A script also reads files for itself, outside any plug-in.
            return str(module) if module != "__main__" or _is_called_by_kuaisim(frame) else None
        frame = frame.f_back
    return None


def _is_called_by_kuaisim(frame: FrameType | None) -> bool:
    while frame is not None and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame is not None


def _stamp(file: str) -> Stamp | None:
    """Return None unless it is an ordinary file."""
    try:
        status = os.stat(file)  # noqa: PTH116 - the name may also be bytes.
    except (OSError, ValueError):
        return None
    if not S_ISREG(status.st_mode):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=1024)
def _digest(file: str, stamp: Stamp) -> str:
    with Path(file).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]
