"""Every way to install kuaisim brings its experiment files and its library. Nothing is fetched."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from zipfile import ZipFile

import pytest

from kuaisim.core.native import build

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")

BUILT = "kuaisim/core/native/built"
PRINT_LIBRARY = """
import sys
sys.modules["ziglang"] = None  # So nothing can be compiled now.
from kuaisim.core.native.library import library
print(library()._name)
"""


def git(folder, *arguments):
    return subprocess.check_output(["git", "-C", folder, *arguments], text=True)


def contents(folder):
    files = [*folder.rglob("*.yaml"), *folder.rglob("*.json")]
    return {file.relative_to(folder): file.read_text() for file in files}


def folder_of_library(python, cwd):
    """Return the folder from which a process without any compiler loads the native library."""
    command = [python, "-c", PRINT_LIBRARY]
    return Path(subprocess.check_output(command, cwd=cwd, env={"PATH": ""}, text=True)).parent


def copy_libraries(checkout):
    """Leave the checkout as `make install` would, without the time that compiling takes."""
    build.build()
    shutil.copytree(build.BUILT, checkout / BUILT)


@pytest.fixture
def checkout(tmp_path):
    """The working tree as git writes it on Windows, where a symlink becomes a text file."""
    for name in git(ROOT, "ls-files", "-z", "-co", "--exclude-standard").split("\0"):
        source, target = ROOT / name, tmp_path / "checkout" / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink():
            target.write_text(str(source.readlink()))
        elif source.is_file():
            shutil.copy(source, target)
    return tmp_path / "checkout"


def editable(checkout):
    return ["--editable", checkout]


def sdist(checkout):
    command = "from setuptools.build_meta import build_sdist; build_sdist('dist')"
    subprocess.run([sys.executable, "-c", command], cwd=checkout, check=True)
    return list(checkout.glob("dist/*.tar.gz"))


def wheel(checkout):
    copy_libraries(checkout)
    command = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", command], cwd=checkout, check=True)
    return list(checkout.glob("dist/*.whl"))


def git_url(checkout):
    git(checkout, "init", "--quiet")
    git(checkout, "add", ".")
    git(checkout, "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-qm", "a")
    return [f"git+{checkout.as_uri()}"]


def test_no_symlink_is_tracked():
    assert [it for it in git(ROOT, "ls-files", "--stage").splitlines() if it[:6] == "120000"] == []


@pytest.mark.parametrize("route", [editable, wheel, sdist, git_url])
@pytest.mark.integration
def test_init_and_the_library_work_after_an_install_without_a_compiler(route, checkout, tmp_path):
    # The new venv borrows this one's libraries. It does not read their .pth files, so it does not
    # see this one's kuaisim.
    venv.create(tmp_path / "venv", symlinks=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/git").symlink_to(shutil.which("git"))
    environment = os.environ | {"PYTHONPATH": "", "PATH": str(tmp_path / "bin")}
    options = {"cwd": tmp_path, "env": environment, "check": True}
    shutil.copytree(checkout / "kuaisim", tmp_path / "clone/kuaisim")
    python = tmp_path / "venv/bin/python"
    pip = [python, "-m", "pip", "install", "--ignore-installed"]
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    subprocess.run([*pip, *offline, *route(checkout)], **options)
    if route is not editable:
        for name in ("*.py", "*.html", "*.[ch]", "py.typed"):
            shipped, written = (
                {it.relative_to(root) for it in (root / "kuaisim").rglob(name)}
                for root in (site, checkout)
            )
            assert shipped == written
        shutil.rmtree(checkout)
    subprocess.run([tmp_path / "venv/bin/kuaisim", "init", "mine"], **options)
    assert contents(tmp_path / "mine") == contents(ROOT / "experiments") != {}

    built = (checkout if route is editable else site) / BUILT
    assert {file.name for file in built.glob("*.so")} == set(map(build.file_name, build.TARGETS))
    assert folder_of_library(python, tmp_path) == built
    # A job that was submitted from a fresh clone hides the installed package, and has no library.
    assert folder_of_library(python, tmp_path / "clone") == built


@pytest.mark.parametrize("uploaded", [".", "kuaisim"], ids=["working_dir", "py_modules"])
def test_ray_uploads_the_libraries_that_git_ignores(uploaded, checkout, tmp_path):
    from ray._private.runtime_env.packaging import create_package

    copy_libraries(checkout)
    git(checkout, "init", "--quiet")
    assert ".so" not in git(checkout, "ls-files", "--others", "--exclude-standard", BUILT)
    create_package(str(checkout / uploaded), tmp_path / "job.zip", include_gitignore=True)
    names = {Path(name).name for name in ZipFile(tmp_path / "job.zip").namelist()}
    assert names >= set(map(build.file_name, build.TARGETS))


def test_init_works_in_a_jobs_upload_and_writes_only_experiment_files(checkout, tmp_path):
    # This private function is what `ray job submit --working-dir` packs the folder with.
    from ray._private.runtime_env.packaging import create_package

    (checkout / "experiments/notes").mkdir()
    (checkout / "experiments/notes/a.txt").write_text("a")
    create_package(str(checkout), tmp_path / "job.zip", include_gitignore=True)
    ZipFile(tmp_path / "job.zip").extractall(tmp_path / "job")
    init = [sys.executable, "-m", "kuaisim", "init", tmp_path / "mine"]
    subprocess.run(init, cwd=tmp_path / "job", check=True)
    assert contents(tmp_path / "mine") == contents(ROOT / "experiments") != {}
    assert not (tmp_path / "mine/notes").exists()
