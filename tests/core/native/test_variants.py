"""Runs the tests of agreement with PyTorch on each library that this machine can run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kuaisim.core.native import build
from kuaisim.core.native.library import host_paths, target_of

pytestmark = pytest.mark.compiler

WIDTHS = {16: ["-D__AVX512F__", "-D__AVX2__"], 8: ["-D__AVX2__"], 4: []}
"""GCC makes a vector of any width from those that this machine has."""
SANITIZERS = ["-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
WITH_LIBRARY = """
import ctypes, sys, pytest
from kuaisim.core.native.library import using
with using(ctypes.CDLL(sys.argv[1])):
    sys.exit(pytest.main(sys.argv[2:]))
"""


def assert_agrees(library, **variables):
    tests = sorted(Path(__file__).parent.glob("test_agreement*.py"))
    assert tests
    # A sanitizer ends the process at once, and pytest's capture would lose its report.
    command = [sys.executable, "-c", WITH_LIBRARY, library, "-qx", "--capture=no", *tests]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout


@pytest.mark.parametrize("path", host_paths()[1:-1])
def test_the_libraries_of_older_cpus_agree_with_pytorch(path):
    build.build([target_of(path)])
    assert_agrees(build.BUILT / build.file_name(target_of(path)))


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="it needs GCC")
@pytest.mark.parametrize("width", WIDTHS)
def test_the_sanitizers_find_no_fault(width, tmp_path):
    library = tmp_path / f"{target_of(host_paths()[0])}-sanitized.so"
    flags = [*build.FLAGS, "-O1", *WIDTHS[width], *SANITIZERS, "-shared", "-fPIC"]
    subprocess.run(["gcc", *flags, *build.SOURCES.glob("*.c"), "-o", library], check=True)
    # Python was not linked with the sanitizer, which must find the C++ library as it starts.
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    assert_agrees(library, LD_PRELOAD=f"{runtime} libstdc++.so.6", ASAN_OPTIONS="detect_leaks=0")
