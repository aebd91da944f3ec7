"""build.py [TARGET...]: compile the native library for every kind of host, or for those named.

The compiler is Clang as the `ziglang` package ships it, which builds for any host from any other.
So one wheel serves them all, and a checkout on a Mac can submit jobs to Linux. setup.py runs this
file before anything else is installed, so it imports only the standard library.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

SOURCES = Path(__file__).absolute().parent
BUILT = SOURCES / "built"
FLAGS = ("-std=c11", "-O3", "-ffp-contract=on", "-fno-math-errno", "-fvisibility=hidden")
"""The compiler may fuse a product and a sum within one expression, and change no other rounding."""
# The kernels need only memcpy and memset, which Python's process has. Linking no C library makes
# one file work with any of them, and spares Zig from building its own for each target.
_LINKING = ("-shared", "-fPIC", "-s", "-nostdlib", "-ffreestanding", "-fbuiltin")
# PyTorch's test of the CPU, which chooses among the targets, does not look for these.
_UNCHECKED = "-bmi-bmi2-lzcnt-movbe"
TARGETS = {
    "linux-sse2": ("x86_64-linux-gnu", "x86_64"),
    "linux-avx2": ("x86_64-linux-gnu", f"x86_64_v3{_UNCHECKED}"),
    "linux-avx512": ("x86_64-linux-gnu", f"x86_64_v4{_UNCHECKED}-prefer_256_bit"),
    "linux-neon": ("aarch64-linux-gnu", "generic"),
    "darwin-neon": ("aarch64-macos.11.0", "apple_m1"),
}
"""Zig's names for the system and the CPU of each host that PyTorch and Ray have wheels for."""


class BuildError(RuntimeError):
    """The compiler is missing, or it refused the sources."""


def file_name(target: str) -> str:
    """Name a library by all that it is built from, so that an outdated one is never loaded."""
    digest = hashlib.sha256(repr((FLAGS, _LINKING, TARGETS[target])).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes().replace(b"\r\n", b"\n"))  # Git may change line ends.
    return f"{target}-{digest.hexdigest()[:16]}.so"


def build(targets: Iterable[str] = TARGETS) -> None:
    """Compile the libraries that are missing or outdated."""
    missing = [target for target in targets if not (BUILT / file_name(target)).exists()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_compile, missing))


def _compile(target: str) -> None:
    package = find_spec("ziglang")
    if package is None or package.origin is None:
        raise BuildError("the package ziglang, which compiles it, is not installed")
    system, cpu = TARGETS[target]
    name = file_name(target)
    BUILT.mkdir(exist_ok=True)
    with TemporaryDirectory() as scratch:
        compiler = [str(Path(package.origin).with_name("zig")), "cc", "-target", system]
        sources = sorted(source.name for source in SOURCES.glob("*.c"))
        done = subprocess.run(
            [*compiler, f"-mcpu={cpu}", *FLAGS, *_LINKING, *sources, "-o", Path(scratch, name)],
            cwd=SOURCES,
            env=os.environ | {"ZIG_GLOBAL_CACHE_DIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise BuildError(f"it could not be compiled for {target}:\n{done.stderr}")
        # Other processes may build or load it meanwhile, so it gets its name only when whole.
        unfinished = BUILT / f".{Path(scratch).name}"
        shutil.copy(Path(scratch, name), unfinished)
        unfinished.replace(BUILT / name)
    for outdated in set(BUILT.glob(f"{target}-*")) - {BUILT / name}:
        outdated.unlink(missing_ok=True)


if __name__ == "__main__":
    if not TARGETS.keys() >= set(sys.argv[1:]):
        sys.exit(f"Choose the targets from: {', '.join(TARGETS)}.")
    try:
        build(sys.argv[1:] or TARGETS)
    except BuildError as error:
        sys.exit(f"kuaisim's native library was not built, because {error}")
