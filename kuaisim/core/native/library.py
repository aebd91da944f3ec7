"""Choosing between the native library and PyTorch, and loading the library.

Each choice is a path, such as `native-avx2` or `torch`. All paths draw the same random numbers, and
agree up to the rounding of floats. A GPU always uses PyTorch.
"""

import json
import logging
import os
import platform
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import CDLL
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kuaisim.core.errors import first_line, unknown
from kuaisim.core.native import build

VARIABLE = "KUAISIM_KERNELS"
TORCH = "torch"
GPU = "torch-gpu"
"""A result records this beside its CPU's path, if a GPU did some of the work."""
PATHS = ("native-avx512", "native-avx2", "native-neon", "native-sse2", TORCH)
"""Every path of a CPU, from the fastest to the slowest."""

_chosen: list[CDLL | None] = []
"""The last one is in use. It is empty until the first call of `library`."""


def library() -> CDLL | None:
    """Return the native library, or None if PyTorch is to do its work."""
    if not _chosen:
        _chosen.append(_load(_allowed_paths()[0]))
    return _chosen[-1]


def path_name() -> str:
    """Return the path that this process takes on its CPU."""
    chosen = library()
    return TORCH if chosen is None else "native-" + Path(chosen._name).stem.split("-")[1]


@contextmanager
def using(chosen: CDLL | None) -> Iterator[None]:
    """Use this library inside the block, or PyTorch for None."""
    _chosen.append(chosen)
    try:
        yield
    finally:
        _chosen.pop()


def follow(path: str) -> None:
    """Take another process's path from now on. If this one cannot, take the next slower path."""
    if not _chosen or path_name() != path:
        slower = PATHS[PATHS.index(path) :]
        _chosen[-1:] = [_load(next(name for name in _allowed_paths() if name in slower))]


def slowest(paths: Iterable[str]) -> str:
    return max(paths, key=PATHS.index)


def joined(records: Iterable[str]) -> str:
    """Make one record of the paths that shared some work, such as `native-avx2+torch`."""
    return "+".join(sorted({path for record in records for path in record.split("+")}))


def mixed_notes(what: str, records: Iterable[str]) -> list[str]:
    """Return a note if the results with these records did not all take one path on the CPU."""
    counts = Counter(records)
    if len(set(joined(counts).split("+")) - {GPU}) < 2:
        return []
    listed = ", ".join(f"{count} with {record}" for record, count in sorted(counts.items()))
    return [
        f"The {what} were computed with different kernels ({listed}). Kernels differ only in "
        "rounding, but training can make that as large as a change of seed. For one kind "
        f"throughout, compute them again, with {VARIABLE} set to a kind that every node has."
    ]


def host_paths() -> list[str]:
    """List the paths that this machine's CPU can take, from the fastest to the slowest."""
    import torch  # Commands that compute nothing import this module too.

    machine = platform.machine()
    paths = ["native-neon"] if machine in ("aarch64", "arm64") else []
    if machine == "x86_64":
        wider = {"AVX512": ["native-avx512", "native-avx2"], "AVX2": ["native-avx2"]}
        paths = [*wider.get(torch.backends.cpu.get_cpu_capability(), []), "native-sse2"]
    return [*(path for path in paths if target_of(path) in build.TARGETS), TORCH]


def target_of(path: str) -> str:
    return path.replace("native", sys.platform)


def _allowed_paths() -> list[str]:
    paths = host_paths()
    wanted = os.environ.get(VARIABLE) or "auto"
    if wanted == "auto":
        return paths
    if wanted not in paths:
        raise unknown(VARIABLE, wanted, ["auto", *paths])
    return paths[paths.index(wanted) :]


@cache
def _load(path: str) -> CDLL | None:
    """Load a path's library, after building it if these sources have none. Else say why not."""
    if path == TORCH:
        return None
    target = target_of(path)
    name = build.file_name(target)
    try:
        file = next((folder / name for folder in _folders() if (folder / name).exists()), None)
        if file is None:
            build.build([target])
        return CDLL(str(file or build.BUILT / name))
    except (build.BuildError, OSError) as error:
        logging.getLogger(__name__).warning(
            f"kuaisim has no native library that it can load ({first_line(error)}), so PyTorch "
            "does that work, several times more slowly. To build the library, run `make install` "
            f"in a checkout, or else install kuaisim again. {VARIABLE}=torch hides this message."
        )
        return None


def _folders() -> Iterator[Path]:
    """A job's upload hides the installed kuaisim, whose libraries serve it if the sources match."""
    yield build.BUILT
    inside = "kuaisim/core/native/built"
    for installed in distributions(name="kuaisim"):
        yield Path(str(installed.locate_file(inside)))
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            yield Path(unquote(urlsplit(origin["url"]).path), inside)
