"""Choosing between the native library and PyTorch, and loading the library."""

import json
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CDLL
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import unquote, urlsplit

import torch

from kuaisim.core.errors import ResultWarning, first_line, unknown
from kuaisim.core.native import build

VARIABLE = "KUAISIM_KERNELS"
TORCH = "torch"

_chosen: list[CDLL | None] = []
"""The last one is in use. It is empty until the first call of `library`."""


def library() -> CDLL | None:
    """Return the native library, or None if PyTorch is to do its work."""
    if not _chosen:
        _chosen.append(_choose())
    return _chosen[-1]


def path_name() -> str:
    """Return which kernels compute on the CPU, such as `native-avx2`, or `torch`."""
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


def host_targets() -> list[str]:
    """List the targets that this machine can run, from the fastest to the slowest."""
    machine = platform.machine()
    sets = ["neon"] if machine in ("aarch64", "arm64") else []
    if machine == "x86_64":
        faster = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}
        sets = [*faster.get(torch.backends.cpu.get_cpu_capability(), []), "sse2"]
    targets = [f"{sys.platform}-{name}" for name in sets]
    return [target for target in targets if target in build.TARGETS]


def load(target: str) -> CDLL:
    """Load a target's library. If it was never built from these sources, build it first."""
    name = build.file_name(target)
    for folder in _folders():
        if (folder / name).exists():
            return CDLL(str(folder / name))
    build.build([target])
    return CDLL(str(build.BUILT / name))


def _folders() -> Iterator[Path]:
    """A job's upload hides the installed kuaisim, whose libraries serve it if the sources match."""
    yield build.BUILT
    inside = "kuaisim/core/native/built"
    for installed in distributions(name="kuaisim"):
        yield Path(str(installed.locate_file(inside)))
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            yield Path(unquote(urlsplit(origin["url"]).path), inside)


def _choose() -> CDLL | None:
    wanted = os.environ.get(VARIABLE) or "auto"
    if wanted not in ("auto", TORCH):
        raise unknown(VARIABLE, wanted, ["auto", TORCH])
    targets = host_targets()
    if wanted == TORCH or not targets:
        return None
    try:
        return load(targets[0])
    except (build.BuildError, OSError) as error:
        warnings.warn(
            f"the native library cannot be used ({first_line(error)}), so PyTorch does its work, "
            "several times more slowly. Install kuaisim again.",
            ResultWarning,
            stacklevel=1,
        )
        return None
