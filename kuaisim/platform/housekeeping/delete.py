"""Deleting an experiment from storage and from MLflow."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath

from kuaisim.core.errors import InputError, unknown
from kuaisim.platform.housekeeping.inventory import (
    StoredExperiment,
    Summary,
    experiments_in,
    is_active,
    is_name,
)
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.storage.lock import lock_experiment
from kuaisim.platform.tracking.mlflow_reader import MlflowReader
from kuaisim.platform.tracking.mlflow_writer import discard


@dataclass(frozen=True)
class Deletion:
    experiments: list[Summary]
    """What was deleted: nothing, if the user declined."""
    notes: list[str]


def delete_experiment(
    name: str, storage: Storage, reader: MlflowReader | None, confirm: Callable[[Summary], bool]
) -> Deletion:
    found = StoredExperiment(name, storage, reader)
    # On a disk that ignores case, another spelling would find the folder and miss the runs.
    if not (is_name(name) and found.exists and (found.runs or name in storage.root.names())):
        raise unknown("experiment", name, [it.name for it in experiments_in(storage, reader)])
    running = InputError(f"{name} is running, so nothing was deleted. Stop it, or wait for it.")
    if (summary := found.summary()).running:
        raise running
    if not confirm(summary):
        return Deletion([], ["Nothing was deleted."])
    with lock_experiment(found.folder, name, running):
        found = StoredExperiment(name, storage, reader)  # It may have changed meanwhile.
        # MLflow comes first, since the files tell which runs are this storage's.
        notes = _delete_runs(found) + _delete_files(found)
    return Deletion([summary], notes)


def _delete_runs(found: StoredExperiment) -> list[str]:
    if found.reader is None or found.experiment is None:
        return [f"No MLflow runs of {found.name} were found. If it used a server, give --tracking."]
    client, experiment = found.reader.client, found.experiment
    for run in found.runs:
        discard(client, run)
    ours = {run.info.run_id for run in found.runs}
    if others := sum(is_active(run) and run.info.run_id not in ours for run in found.all_runs):
        return [f"{others} MLflow run(s) of that name did not come from this storage, and stay."]
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)  # Only then can it be renamed.
    # MLflow keeps a deleted experiment's name taken, and restoring it would revive its runs.
    retired = f"{experiment.name} (deleted {experiment.experiment_id})"
    client.rename_experiment(experiment.experiment_id, retired)
    client.delete_experiment(experiment.experiment_id)
    return []


def _delete_files(found: StoredExperiment) -> list[str]:
    if any(path.startswith("cells/") for path in found.files):
        (found.storage.root / f"{found.name}.html").delete()
    if not (foreign := found.foreign_files):
        found.folder.delete()
        return []
    # Each file goes with the highest folder that holds nothing else, so none is left empty.
    kept = {parent for path in foreign for parent in PurePosixPath(path).parents}
    paths = map(PurePosixPath, found.files)
    for part in {
        next(it for it in (*path.parents[::-1], path) if it not in kept) for path in paths
    }:
        (found.folder / str(part)).delete()
    return [
        f"{found.folder} also holds {len(foreign)} file(s) that are not results, such as "
        f"{foreign[0]}. They stay."
    ]
