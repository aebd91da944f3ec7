"""Deleting an experiment from storage and from MLflow."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from kuaisim.core.errors import InputError, unknown
from kuaisim.platform.housekeeping.inventory import StoredExperiment, Summary, experiments_in
from kuaisim.platform.storage.layout import Storage, is_name
from kuaisim.platform.storage.lock import lock_experiment
from kuaisim.platform.tracking.database import run_folder
from kuaisim.platform.tracking.mlflow_reader import MlflowReader, is_active
from kuaisim.platform.tracking.mlflow_writer import discard, retire
from kuaisim.platform.tracking.tracker import artifacts_folder, reporting_mlflow_errors


@dataclass(frozen=True)
class Deletion:
    experiments: list[Summary]
    """The deleted experiment. The list is empty if the user declined."""
    notes: list[str]


def delete_experiment(
    name: str, storage: Storage, reader: MlflowReader | None, confirm: Callable[[Summary], bool]
) -> Deletion:
    stored = StoredExperiment(name, storage, reader)
    # On a disk that ignores case, another spelling would find the folder and miss the runs.
    if not (is_name(name) and stored.exists and (stored.runs or name in storage.root.names())):
        names = [experiment.name for experiment in experiments_in(storage, reader)]
        raise unknown("experiment", name, names)
    owner = _linked_experiment(stored.folder.local) if stored.folder.local else None
    if owner:
        raise InputError(
            f"{stored.folder} is a link to the experiment {owner}. "
            f"Remove the link, or delete {owner}."
        )
    running = InputError(f"{name} is running, so nothing was deleted. Stop it, or wait for it.")
    summary = stored.summary()
    if summary.running:
        raise running
    if not confirm(summary):
        return Deletion([], ["Nothing was deleted."])
    with lock_experiment(stored.folder, name, running):
        stored = StoredExperiment(name, storage, reader)  # It may have changed meanwhile.
        notes = _what_stays(stored)
        if any(path.startswith("cells/") for path in stored.files):
            (storage.root / f"{name}.html").delete()
        if stored.folder.local:
            _free_space(stored)
        notes = _delete_runs(stored) + notes
        _delete_folders(stored)
    if stored.folder.local:  # The folder held the lock's lease until now, so it is not yet gone.
        with suppress(OSError):
            stored.folder.local.rmdir()
    return Deletion([summary], notes)


def _linked_experiment(folder: Path) -> str | None:
    """If the folder is a link that ends at another experiment's results, return its name."""
    if not folder.is_symlink():
        return None
    for name in {folder.readlink().name, folder.resolve().name} - {folder.name}:
        if (folder.parent / name).resolve() == folder.resolve():
            return name
    return None


@reporting_mlflow_errors()
def _delete_runs(stored: StoredExperiment) -> list[str]:
    if stored.reader is None or stored.experiment is None:
        return [
            f"No MLflow runs of {stored.name} were found. If it used a server, give --tracking."
        ]
    client = stored.reader.client
    for run in stored.runs:
        discard(client, run, artifacts_folder(stored.reader.uri, stored.storage, stored.name))
    ours = {run.info.run_id for run in stored.runs}
    others = sum(is_active(run) and run.info.run_id not in ours for run in stored.all_runs)
    if others:
        return [
            f"{others} MLflow run(s) of that name are not known to be from this storage, and stay."
        ]
    retire(client, stored.experiment)
    return []


def _free_space(stored: StoredExperiment) -> None:
    """Delete the results' files. On a full disk, MLflow needs their space to delete the runs.

    Each trial's origin stays, since it tells which runs are this storage's. Its result goes first,
    so that a trial that is half deleted is not finished.
    """
    paths = [path for path in stored.files if "/" in path and not path.endswith("/origin.json")]
    for path in sorted(paths, key=lambda path: not path.endswith("/result.json")):
        (stored.folder / path).delete()


def _delete_folders(stored: StoredExperiment) -> None:
    """Delete the topmost folders that hold no user files, so that no empty folder remains.

    A link that puts a folder on another disk stays, and so does that folder, emptied.
    """
    paths = [
        PurePosixPath(path) for path in stored.files if not path.startswith((".lease", "..lease"))
    ]
    kept = {parent for path in stored.user_files for parent in PurePosixPath(path).parents}
    kept.add(PurePosixPath())
    parents = {parent for path in paths for parent in path.parents}
    kept |= {parent for parent in parents if (stored.folder / str(parent)).is_link}
    tops = set()
    for path in paths:
        from_top = [*reversed(path.parents), path]
        tops.add(next(step for step in from_top if step not in kept))
    for top in tops:
        (stored.folder / str(top)).delete()
    if stored.folder.local:
        for name in stored.folder.names():
            with suppress(OSError):  # Only an empty folder is removed.
                (stored.folder.local / name).rmdir()


def _what_stays(stored: StoredExperiment) -> list[str]:
    notes = []
    if stored.user_files:
        notes.append(
            f"{stored.folder} also holds {len(stored.user_files)} file(s) that are not results, "
            f"such as {stored.user_files[0]}. They stay."
        )
    for link in stored.links_among(stored.files):
        place = stored.folder / link
        notes.append(f"{place} was a link to {place.resolve()}, which stays.")
    folders = filter(None, (run_folder(run.info.artifact_uri) for run in stored.runs))
    ours = stored.storage.artifacts(stored.name).local
    for folder in sorted({folder.parent for folder in folders} - {ours}):
        if os.path.exists(folder):  # noqa: PTH110 - Path.exists raises in another user's home.
            notes.append(f"Some of its artifacts are outside this storage, in {folder}. They stay.")
    return notes
