"""Deleting an experiment from storage and from MLflow."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath

from kuaisim.core.errors import InputError, unknown
from kuaisim.platform.housekeeping.inventory import StoredExperiment, Summary, experiments_in
from kuaisim.platform.storage.layout import Storage, is_name
from kuaisim.platform.storage.lock import lock_experiment
from kuaisim.platform.tracking.mlflow_reader import MlflowReader, is_active
from kuaisim.platform.tracking.mlflow_writer import discard, retire
from kuaisim.platform.tracking.tracker import artifacts_folder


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
        raise unknown("experiment", name, [it.name for it in experiments_in(storage, reader)])
    running = InputError(f"{name} is running, so nothing was deleted. Stop it, or wait for it.")
    if (summary := stored.summary()).running:
        raise running
    if not confirm(summary):
        return Deletion([], ["Nothing was deleted."])
    with lock_experiment(stored.folder, name, running):
        stored = StoredExperiment(name, storage, reader)  # It may have changed meanwhile.
        # MLflow comes first, since the files tell which runs are this storage's.
        notes = _delete_runs(stored) + _delete_files(stored)
    return Deletion([summary], notes)


def _delete_runs(stored: StoredExperiment) -> list[str]:
    if stored.reader is None or stored.experiment is None:
        return [
            f"No MLflow runs of {stored.name} were found. If it used a server, give --tracking."
        ]
    client, experiment = stored.reader.client, stored.experiment
    for run in stored.runs:
        discard(client, run, artifacts_folder(stored.reader.uri, stored.storage, stored.name))
    ours = {run.info.run_id for run in stored.runs}
    if others := sum(is_active(run) and run.info.run_id not in ours for run in stored.all_runs):
        return [
            f"{others} MLflow run(s) of that name are not known to be from this storage, and stay."
        ]
    retire(client, experiment)
    return []


def _delete_files(stored: StoredExperiment) -> list[str]:
    if any(path.startswith("cells/") for path in stored.files):
        (stored.storage.root / f"{stored.name}.html").delete()
    if not (user_files := stored.user_files):
        stored.folder.delete()
        return []
    # Delete the topmost folders that hold no user files, so that no empty folder remains.
    kept = {parent for path in user_files for parent in PurePosixPath(path).parents}
    paths = map(PurePosixPath, stored.files)
    for part in {
        next(it for it in (*path.parents[::-1], path) if it not in kept) for path in paths
    }:
        (stored.folder / str(part)).delete()
    return [
        f"{stored.folder} also holds {len(user_files)} file(s) that are not results, such as "
        f"{user_files[0]}. They stay."
    ]
