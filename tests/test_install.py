"""`make install` and cluster/install.sh, with the real pip and uv and a small index on disk."""

import os
import platform
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.specifiers import SpecifierSet

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[1]
BUILD = "kuaisim/core/native/build.py"
THIS_PYTHON = platform.python_version()
# A project that needs only torch, and whose editable wheel is already built.
PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
BACKEND = """
import glob, os, shutil
def build_editable(folder, *_, **__):
    return os.path.basename(shutil.copy(glob.glob("dist/*.whl")[0], folder))
"""


def write_wheel(folder, name, release, files, metadata=""):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{release}.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n{metadata}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{it},,\n" for it in [*files, f"{info}/RECORD"])
    with ZipFile(wheel := folder / f"{name}-{release}-py3-none-any.whl", "w") as archive:
        for path, content in files.items():
            if isinstance(content, Path):
                archive.write(content, path)
            else:
                archive.writestr(path, content)
    (folder / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')


def write_torch(folder, release):
    write_wheel(folder, "torch", release, {"torch.py": f"print('{release}')"})


def write_kuaisim(project, text):
    metadata = "Requires-Dist: torch\nProvides-Extra: dev\n"
    files = {
        "kuaisim.py": f"print('{text}')\ndef main(): import torch",
        "kuaisim-1.dist-info/entry_points.txt": "[console_scripts]\nkuaisim = kuaisim:main",
    }
    write_wheel(project / "dist", "kuaisim", "1", files, metadata)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    uv = pytest.importorskip("uv")
    folder = tmp_path_factory.mktemp("index")
    files = {f"uv/{it.name}": it for it in Path(uv.__file__).parent.glob("*.py")}
    files[f"uv-{version('uv')}.data/scripts/uv"] = Path(uv.find_uv_bin())
    write_wheel(folder / "uv", "uv", version("uv"), files)
    write_torch(folder / "torch", "2.0")
    return folder


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "a project"
    shutil.copytree(ROOT / "cluster", folder / "cluster")
    shutil.copy(ROOT / "Makefile", folder)
    (folder / BUILD).parent.mkdir(parents=True)
    (folder / BUILD).write_text("open('builds', 'a').write('.')")
    files = {"pyproject.toml": PYPROJECT, "backend.py": BACKEND, "setup.py": ""}
    for name, text in (files | {"constraints.txt": "torch==2.0"}).items():
        (folder / name).write_text(text)
    write_kuaisim(folder, "first")
    return folder


@pytest.fixture
def run(project, tmp_path):
    """Run a command in the project, with none of this machine's settings and no network."""
    environment = {
        "HOME": str(tmp_path),
        "PATH": os.environ["PATH"],
        "PYTHON": sys.executable,
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": (tmp_path / "no-index").as_uri(),
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "UV_NO_CONFIG": "1",
        "UV_OFFLINE": "1",
    }

    def run(*command, **variables):
        given = {key: str(it) for key, it in (environment | variables).items() if it is not None}
        return subprocess.run(command, cwd=project, env=given, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("minor", [10, 11, 14, 15])
def test_every_route_accepts_only_the_pythons_that_ray_has_wheels_for(minor, run, project):
    supported = 11 <= minor <= 14
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    assert (f"3.{minor}.1" in SpecifierSet(required)) == supported

    # Few machines have all four Pythons, so this one reports each version and stops at the venv.
    (project / "sitecustomize.py").write_text(
        f"import sys; sys.version_info = (3, {minor}, 1); sys.modules['venv'] = None"
    )
    for command in (["make", "install"], ["bash", "cluster/install.sh"]):
        done = run(*command, PYTHONPATH=project, KUAISIM_PYTHON=f"3.{minor}.1")
        assert ("kuaisim needs Python 3.11 to 3.14" not in done.stderr) == supported


def test_make_install_uses_uv_with_pips_settings(run, project, index, tmp_path):
    write_torch(tmp_path / "wheels", "2.0+cpu")
    (tmp_path / "empty").mkdir()
    (tmp_path / "pip.conf").write_text(
        f"[global]\nquiet = 1\nindex-url = {(tmp_path / 'empty').as_uri()}\nfind-links = absent\n"
        f"[install]\nindex-url = {index.as_uri()}\n"
    )
    settings = {"PIP_CONFIG_FILE": tmp_path / "pip.conf", "PIP_INDEX_URL": None}
    links = f"{tmp_path / 'empty'} {tmp_path / 'wheels'}"
    done = run("make", "install", PIP_FIND_LINKS=links, PYTHONDONTWRITEBYTECODE=1, **settings)
    assert done.returncode == 0, done.stderr
    (site,) = project.glob(".venv/lib/*/site-packages")
    assert (site / "torch-2.0+cpu.dist-info/INSTALLER").read_text().strip() == "uv"
    assert run(".venv/bin/pip", "--version").returncode == 0

    # Bytecode is written on first use, even where the environment turns that off.
    assert not list(site.glob("__pycache__/torch.*.pyc"))
    assert run("make", "-s", "demo", PYTHONDONTWRITEBYTECODE=1).stdout == "first\n2.0+cpu\n"
    assert list(site.glob("__pycache__/torch.*.pyc"))
    # Every target brings the native library up to date, and not only the first install.
    assert (project / "builds").read_text() == ".."


def test_make_install_obeys_pips_no_index_and_constraint(run, project, index, tmp_path):
    (project / "constraints.txt").write_text("")
    (tmp_path / "cap.txt").write_text("torch<2")
    write_torch(tmp_path / "wheels", "1.0")
    write_torch(tmp_path / "wheels", "2.0")
    write_torch(tmp_path / "ignored/torch", "1.5")
    done = run(
        *("make", "-s", "demo"),
        PIP_NO_INDEX="yes",
        PIP_INDEX_URL=(tmp_path / "ignored").as_uri(),
        PIP_FIND_LINKS=f"{index / 'uv'} {tmp_path / 'wheels'}",
        PIP_CONSTRAINT=tmp_path / "cap.txt",
    )
    assert done.stdout.endswith("first\n1.0\n"), done.stderr


def test_torch_cpu_asks_pytorchs_index_in_place_of_the_usual_one(run, index):
    """uv is offline, so it names the address that it wants and does not connect."""
    done = run("make", "install", "TORCH=cpu", PIP_INDEX_URL=index.as_uri(), RUST_LOG="uv=trace")
    assert done.returncode != 0
    assert "https://download.pytorch.org/whl/cpu/torch/" in done.stderr


def test_a_node_replaces_a_venv_of_another_python_and_takes_a_rebuilt_wheel(
    run, project, index, tmp_path
):
    (project / "venv/bin").mkdir(parents=True)
    (tmp_path / "other").write_text("#!/bin/sh\necho Python 3.10.0")
    (tmp_path / "other").chmod(0o755)
    (project / "venv/bin/python").symlink_to(tmp_path / "other")
    write_torch(tmp_path / "extra/torch", "1.0")  # pip looks past an index with the wrong version.
    settings = {
        "PIP_INDEX_URL": index.as_uri(),
        "PIP_EXTRA_INDEX_URL": (tmp_path / "extra").as_uri(),
        "PYTHONDONTWRITEBYTECODE": 1,
    }
    for text in ("first", "second"):
        write_kuaisim(project, text)
        done = run("bash", "cluster/install.sh", KUAISIM_PYTHON=THIS_PYTHON, **settings)
        assert done.returncode == 0, done.stderr
        assert run("venv/bin/python", "--version").stdout == f"Python {THIS_PYTHON}\n"
        assert list(project.glob("venv/lib/*/site-packages/__pycache__/torch.*.pyc"))
        assert run("venv/bin/kuaisim").stdout == f"{text}\n2.0\n"


def test_a_node_that_cannot_get_the_clusters_python_refuses(run, project, index):
    done = run("bash", "cluster/install.sh", KUAISIM_PYTHON="3.11.99", PIP_INDEX_URL=index.as_uri())
    assert done.returncode == 1
    assert f"3.11.99 on every node, but this node has Python {THIS_PYTHON}" in done.stderr
    assert not (project / "venv").exists()


def test_a_clusters_python_needs_its_patch_version(run):
    done = run("bash", "cluster/install.sh", KUAISIM_PYTHON="3.12")
    assert done.returncode == 1
    assert "must be a full version" in done.stderr
