"""Freeing the space that no result needs."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from mlflow.exceptions import MlflowException

from kuaisim.core.paths import Location
from kuaisim.core.serialization import MANIFEST
from kuaisim.platform.execution.reuse import is_other_code
from kuaisim.platform.housekeeping.inventory import StoredExperiment, experiments_in
from kuaisim.platform.storage.layout import SIMULATOR_TAG, Storage, ids_in
from kuaisim.platform.storage.lock import LockedError, is_locked, lock_experiment
from kuaisim.platform.tracking.mlflow_reader import MlflowReader, is_active


@dataclass(frozen=True)
class Leftover:
    experiment: str | None
    """None if the experiments share the file."""
    kind: str
    place: Location
    bytes: int


@dataclass(frozen=True)
class CleanResult:
    removed: list[Leftover]
    experiments: list[str]
    running: list[str]
    """The experiments that were skipped because they are running."""
    killed_runs: int
    """How many MLflow runs of a driver that is gone were marked as killed."""


def clean(
    storage: Storage,
    reader: MlflowReader | None,
    checkpoints: bool,
    confirm: Callable[[Sequence[Leftover]], bool],
) -> CleanResult:
    """With `checkpoints`, also remove those from which an interrupted trial could continue."""
    found = experiments_in(storage, reader)
    idle = [it for it in found if not is_locked(it.folder)]
    confirmed = _leftovers(storage, idle, len(idle) == len(found), checkpoints)
    removed, killed = [], 0
    if not confirmed or confirm(confirmed):
        with ExitStack() as locks:
            # The user may have taken long to answer, so look again while holding the locks.
            found, idle = experiments_in(storage, reader), []
            for experiment in found:
                with suppress(LockedError):
                    locks.enter_context(lock_experiment(experiment.folder, experiment.name))
                    idle.append(StoredExperiment(experiment.name, storage, reader))
            present = _leftovers(storage, idle, len(idle) == len(found), checkpoints)
            removed = list(filter({*confirmed}.__contains__, present))
            for leftover in removed:
                leftover.place.delete()
            killed = sum(map(_end_abandoned_runs, idle))
    names, cleaned = [it.name for it in found], {it.name for it in idle}
    return CleanResult(removed, names, [name for name in names if name not in cleaned], killed)


def _leftovers(
    storage: Storage, idle: Sequence[StoredExperiment], all_idle: bool, checkpoints: bool
) -> list[Leftover]:
    found = [leftover for it in idle for leftover in _experiment_leftovers(it, checkpoints)]
    if all_idle:
        found += _shared_leftovers(storage, idle)
    # Removing a link would free nothing, and what it leads to may be shared.
    return [leftover for leftover in found if not leftover.place.is_link]


def _experiment_leftovers(experiment: StoredExperiment, checkpoints: bool) -> Iterator[Leftover]:
    name, folder = experiment.name, experiment.folder
    for path, size in experiment.files.items():
        if path.endswith(".partial") or path.startswith(".probe-"):
            yield Leftover(name, "half-written files", folder / path, size)
        elif match := re.fullmatch(r"trials/(\w+)/checkpoint", path):
            trial = experiment.storage.trial(name, match[1])
            if f"trials/{match[1]}/result.json" in experiment.files or is_other_code(trial.tags()):
                yield Leftover(name, "checkpoints that this code cannot use", folder / path, size)
            elif checkpoints:
                yield Leftover(name, "checkpoints of interrupted trials", folder / path, size)
    for run in experiment.runs:
        artifacts = experiment.storage.artifacts(name) / run.info.run_id
        if not is_active(run) and (sizes := artifacts.files()):
            yield Leftover(name, "artifacts of deleted runs", artifacts, sum(sizes.values()))


def _shared_leftovers(
    storage: Storage, experiments: Sequence[StoredExperiment]
) -> Iterator[Leftover]:
    """Look only at folders that are named by an id. A user may keep other simulators there."""
    used = set()
    for name in (experiment.name for experiment in experiments):
        used |= {trial["simulator_checksum"] for trial in storage.finished_trials(name)}
        used |= {
            storage.trial(name, it).tags().get(SIMULATOR_TAG) for it in storage.trial_ids(name)
        }
    for key in ids_in(storage.root / "simulators"):
        folder, origin = storage.simulator(key), storage.fit_origin(key).file
        if _checksum(folder) not in used - {None}:
            kind = "simulators that no trial uses"
            yield Leftover(None, kind, folder, sum(folder.files().values()))
            if content := origin.read():
                yield Leftover(None, kind, origin, len(content))
    for key in ids_in(tables := storage.root / "tables"):  # Release 0.1.0 made these copies.
        size = sum((tables / key).files().values())
        yield Leftover(None, "copies of tables of scores", tables / key, size)


def _checksum(simulator: Location) -> str | None:
    with suppress(ValueError, KeyError):
        return str(json.loads((simulator / MANIFEST).read() or b"")["checksum"])
    return None


def _end_abandoned_runs(experiment: StoredExperiment) -> int:
    """A driver that was killed leaves its runs marked as running. Return how many there were."""
    runs = [run for run in experiment.runs if is_active(run) and run.info.status == "RUNNING"]
    ended = 0
    with suppress(MlflowException):  # If the disk is still full, the next `clean` marks the rest.
        for run in runs:
            assert experiment.reader is not None
            experiment.reader.client.set_terminated(run.info.run_id, "KILLED")
            ended += 1
    return ended
