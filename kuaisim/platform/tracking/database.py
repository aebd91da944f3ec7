"""MLflow's SQLite database: creating it safely, and keeping its paths true when storage moves.

MLflow builds a database in many steps. If it is interrupted, or two processes build at once, it
leaves a file that it can never open again.

The database records the absolute path of each run's artifacts, and MLflow has no call that changes
one. So this module changes them in SQL. A server keeps its own artifacts, and needs none of this.
"""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from socket import gethostname
from urllib.parse import quote, unquote

import mlflow
import sqlalchemy
from mlflow import MlflowClient
from sqlalchemy import Connection, NullPool, create_engine, text
from sqlalchemy.exc import DBAPIError

from kuaisim.core.errors import InputError, first_line
from kuaisim.core.paths import Location
from kuaisim.core.seeding import digest
from kuaisim.core.temporary import temporary_folder
from kuaisim.platform.storage.cache import CacheEntry
from kuaisim.platform.storage.layout import ATTEMPT_TAG, Storage
from kuaisim.platform.storage.lock import wait_for_lock

TRIAL_TAG = "kuaisim.trial"
FOLDER_TAG = "kuaisim.folder"
"""Distinguishes the runs of people who share MLflow and an experiment's name, but not storage."""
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
    """Whether the database is whole, which it is once MLflow has added its default experiment.

    A file that has only tables of another program's is not ours to replace, so it counts too.
    """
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
        _write_empty_database(new)
        if file.exists():
            file.replace(file.with_name(f"{file.name}.unfinished"))
        Location(str(file)).write(new.read_bytes())


def _write_empty_database(file: Path) -> None:
    """MLflow makes one by replaying all its migrations, which takes seconds. So we keep a copy."""
    versions = [mlflow.__version__, sqlalchemy.__version__, sqlite3.sqlite_version]
    entry = CacheEntry("mlflow", versions)
    content = entry.read()
    if content is None:
        MlflowClient(sqlite_uri(file)).search_experiments()
        entry.write(file.read_bytes())
        return
    file.write_bytes(content)
    # MLflow's default experiment, the only row, says where and when its database was created.
    with _transaction(sqlite_uri(file)) as database:
        database.execute(
            text(
                "UPDATE experiments "
                "SET artifact_location = :path, creation_time = :now, last_update_time = :now"
            ),
            {"path": str(Path.cwd() / "mlruns" / "0"), "now": int(time.time() * 1000)},
        )


def is_database_full(error: BaseException | None) -> bool:
    """Whether SQLite's lack of space caused the error. MLflow and SQLAlchemy each wrap that."""
    while error is not None:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            return True
        error = error.__cause__
    return False


def folder_key(trial_folder: Location) -> str:
    """The value of `FOLDER_TAG`. A local path names a folder only together with its host."""
    return digest([gethostname() if trial_folder.local else None, trial_folder.path])[:16]


def run_folder(artifact_uri: str) -> Path | None:
    """Return `<storage>/<name>/artifacts/<run id>`, or None if the artifacts are in no storage."""
    if not artifact_uri.startswith("file:///"):
        return None
    folder = Path(Location.of(artifact_uri).path).parent
    return folder if folder.parent.name == "artifacts" and len(folder.parents) > 2 else None


def place_run(uri: str, run_id: str, artifacts: Path) -> None:
    """Put a new run's artifacts in this folder, whichever storage created its experiment."""
    with _transaction(uri) as database:
        _place(database, run_id, artifacts / run_id)


def follow_storage(uri: str, storage: Storage) -> None:
    """Point the runs that were moved or copied with this storage at their files in it.

    A database that cannot be written is left as it is. It can still be read.
    """
    with suppress(DBAPIError), _transaction(uri) as database:
        runs = database.execute(text("SELECT run_uuid, artifact_uri FROM runs")).all()
        for run_id, artifact_uri in runs:
            old = run_folder(artifact_uri)
            if old is not None and old.parents[2] != storage.root.local:
                _follow_run(database, uri, storage, run_id, artifact_uri, old)


def _follow_run(
    database: Connection, uri: str, storage: Storage, run_id: str, artifact_uri: str, old: Path
) -> None:
    """Point one run at this storage, if its files or its trial have come here from `old`."""
    old_root = old.parents[2]
    name = old.parents[1].name
    new = Path(storage.artifacts(name).path, run_id)
    found = database.execute(text("SELECT * FROM tags WHERE run_uuid = :id"), {"id": run_id})
    tags = {row.key: row.value for row in found}
    trial = storage.trial(name, tags.get(TRIAL_TAG, ""))
    is_our_attempt = trial.is_attempt(tags.get(ATTEMPT_TAG))
    is_alias = _exists(old) and new.exists() and old.samefile(new)  # A link, or another mount.
    if _exists(old) and not is_alias:  # An original that still uses this database keeps its runs.
        has_followed = new.exists() and _is_copied_too(sqlite_file(uri), old_root, storage)
    else:  # An unfinished run has no files yet.
        has_followed = new.exists() or is_our_attempt
    if not has_followed:
        return
    _place(database, run_id, new)
    values = {"id": run_id, "old": artifact_uri, "new": (new / "artifacts").as_uri()}
    database.execute(
        text(
            "UPDATE model_versions SET source = REPLACE(source, :old, :new), "
            "storage_location = REPLACE(storage_location, :old, :new)"
        ),
        values,
    )
    old_key = folder_key(Location(str(old.parents[1] / "trials" / tags.get(TRIAL_TAG, ""))))
    if is_our_attempt or tags.get(FOLDER_TAG) == old_key:
        database.execute(
            text("UPDATE tags SET value = :new WHERE run_uuid = :id AND tags.key = :key"),
            {"id": run_id, "key": FOLDER_TAG, "new": folder_key(trial.path)},
        )


def _is_copied_too(database: Path | None, old_root: Path, storage: Storage) -> bool:
    """Whether the database is in storage, or is beside it as another is beside the original."""
    if database is None:
        return False
    database = database.resolve()
    twin = Path(os.path.normpath(old_root / os.path.relpath(database, storage.root.path)))
    return database.is_relative_to(storage.root.path) or (twin != database and _exists(twin))


def _place(database: Connection, run_id: str, folder: Path) -> None:
    """Set a run's artifact folder, and its experiment's, for the runs that a user logs there."""
    database.execute(
        text("UPDATE runs SET artifact_uri = :path WHERE run_uuid = :id"),
        {"id": run_id, "path": (folder / "artifacts").as_uri()},
    )
    database.execute(
        text(
            "UPDATE experiments SET artifact_location = :path "
            "WHERE experiment_id = (SELECT experiment_id FROM runs WHERE run_uuid = :id)"
        ),
        {"id": run_id, "path": folder.parent.as_uri()},
    )


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - Path.exists raises in another user's home.


@contextmanager
def _transaction(uri: str) -> Iterator[Connection]:
    with create_engine(uri, poolclass=NullPool).begin() as connection:
        yield connection
