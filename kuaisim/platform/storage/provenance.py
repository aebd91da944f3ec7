"""Who ran a trial, and with what code."""

import getpass
import hashlib
import json
import os
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path

import kuaisim
from kuaisim.core.native.library import path_name
from kuaisim.core.plugins.reloading import IMPORTED_AT
from kuaisim.core.seeding import digest

CODE_TAG = "kuaisim.code"
KERNELS_TAG = "kuaisim.kernels"
VERSION_TAG = "kuaisim.version"
JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""Ray sets it for a command that `ray job submit` started."""
_PACKAGE = Path(kuaisim.__file__).parent


def origin_tags(user: str | None) -> dict[str, str]:
    """The user, commit, code version, kernels and Ray job of this command, as MLflow tags."""
    job = json.loads(os.environ.get(JOB_VARIABLE, "{}")).get("metadata", {})
    tags = {
        "mlflow.user": user or _login(),
        "mlflow.source.git.commit": _commit(),
        VERSION_TAG: kuaisim.__version__,
        CODE_TAG: code_version(),
        KERNELS_TAG: path_name(),
        "ray.job": job.get("job_submission_id"),
    }
    return {name: value for name, value in tags.items() if value}


@cache
def code_version() -> str:
    """A checksum of the source. Unlike a commit, it shows edits and exists in a Ray job."""
    files = {
        path.relative_to(_PACKAGE).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in _source_files()
    }
    libraries = (f"{name} {version(name).partition('+')[0]}" for name in ("ray", "torch"))
    return f"source {digest(files)[:16]}, {', '.join(libraries)}"


def is_edited_since_import() -> bool:
    """Return whether the files may differ from what runs, as in a notebook after a `git pull`."""
    return any(path.stat().st_mtime > IMPORTED_AT for path in _source_files())


def _source_files() -> list[Path]:
    return [path for pattern in ("*.py", "*.[ch]") for path in _PACKAGE.rglob(pattern)]


def _login() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return None


def _commit() -> str | None:
    """The commit of the working directory, which holds the experiment file and any plug-ins."""
    try:
        done = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True)
    except FileNotFoundError:
        return None
    return None if done.returncode else done.stdout.strip()
