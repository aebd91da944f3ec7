"""`kuaisim init` finds the experiment files however kuaisim was installed. Nothing is fetched."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from zipfile import ZipFile

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")


def git(folder, *arguments):
    return subprocess.check_output(["git", "-C", folder, *arguments], text=True)


def contents(folder):
    return {it.name: it.read_text() for it in folder.glob("*.yaml")}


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
    build = "from setuptools.build_meta import build_sdist; build_sdist('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=checkout, check=True)
    return list(checkout.glob("dist/*.tar.gz"))


def wheel(checkout):
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=checkout, check=True)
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
def test_init_works_after_an_install(route, checkout, tmp_path):
    # The new venv borrows this one's libraries. It does not read their .pth files, so it does not
    # see this one's kuaisim.
    venv.create(tmp_path / "venv", symlinks=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": ""}, "check": True}
    pip = [tmp_path / "venv/bin/python", "-m", "pip", "install", "--ignore-installed"]
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    subprocess.run([*pip, *offline, *route(checkout)], **options)
    if route is not editable:
        for name in ("*.py", "*.html", "py.typed"):
            shipped, written = (
                {it.relative_to(root) for it in (root / "kuaisim").rglob(name)}
                for root in (site, checkout)
            )
            assert shipped == written
        shutil.rmtree(checkout)
    subprocess.run([tmp_path / "venv/bin/kuaisim", "init", "mine"], **options)
    assert contents(tmp_path / "mine") == contents(ROOT / "experiments") != {}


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
