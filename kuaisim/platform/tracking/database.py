"""Creating MLflow's SQLite database so that it is either whole or absent.

MLflow builds one in many steps. If it is interrupted, or two processes build at once, it leaves a
file that it can never open again.
"""

import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import quote, unquote

from mlflow import MlflowClient

from kuaisim.core.errors import InputError, first_line
from kuaisim.core.paths import Location
from kuaisim.core.temporary import temporary_folder
from kuaisim.platform.storage.lock import wait_for_lock

_PREFIX = "sqlite:///"


def sqlite_file(uri: str) -> Path | None:
    name = unquote(uri.removeprefix(_PREFIX).partition("?")[0])
    return Path(name) if uri.startswith(_PREFIX) and name != ":memory:" else None


def sqlite_uri(file: Path) -> str:
    return f"{_PREFIX}{quote(str(file))}"


def ensure_database(file: Path) -> None:
    """Create the database if it is missing. A half-created one is renamed and replaced."""
    try:
        if _is_ready(file):
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        with wait_for_lock(Location.of(file.parent), f".{file.name}"):
            if not _is_ready(file):
                _create(file)
    except InputError:
        raise
    except (OSError, sqlite3.Error) as error:  # MLflow would go on trying for minutes.
        cause = "it is a folder" if file.is_dir() else first_line(error)
        raise InputError(
            f"{file} cannot be MLflow's database ({cause}). Move it aside, or set `tracking`."
        ) from None


def _is_ready(file: Path) -> bool:
    """MLflow adds the default experiment last. A file with only other tables is left to MLflow."""
    if not file.exists():
        return False
    with closing(sqlite3.connect(file, timeout=60)) as database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        if "experiments" not in tables:
            return bool(tables)
        return database.execute("SELECT artifact_location FROM experiments").fetchone() is not None


def _create(file: Path) -> None:
    with temporary_folder() as scratch:
        new = scratch / "mlflow.db"
        MlflowClient(sqlite_uri(new)).search_experiments()
        if file.exists():
            file.replace(file.with_name(f"{file.name}.unfinished"))
        Location(str(file)).write(new.read_bytes())
