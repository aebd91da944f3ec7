"""The two parts of the build that pyproject.toml cannot describe.

One compiles the native library. The other ships experiments/ as kuaisim/ready, for `kuaisim init`.
"""

import runpy
import shutil
from pathlib import Path

from setuptools import find_namespace_packages, setup
from setuptools.command.build_py import build_py

NATIVE = Path("kuaisim/core/native")


class BuildWithLibraries(build_py):
    def run(self) -> None:
        super().run()
        runpy.run_path(str(NATIVE / "build.py"))["build"]()
        if not self.editable_mode:
            shipped = Path(self.build_lib, NATIVE, "built")
            shutil.rmtree(shipped, ignore_errors=True)  # An earlier build's are outdated.
            shutil.copytree(NATIVE / "built", shipped, ignore=shutil.ignore_patterns(".*"))


setup(
    packages=[*find_namespace_packages(include=["kuaisim*"]), "kuaisim.ready"],
    package_dir={"kuaisim.ready": "experiments"},
    cmdclass={"build_py": BuildWithLibraries},
)
