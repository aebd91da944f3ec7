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
from kuaisim.platform.storage.layout import SCORING_TAG, SIMULATOR_TAG, Storage, ids_in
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
    """Find the leftovers, ask the user, and remove them. Running experiments are skipped.

    With `checkpoints`, also remove those from which an interrupted trial could continue.
    """
    found = experiments_in(storage, reader)
    idle = [experiment for experiment in found if not is_locked(experiment.folder)]
    offered = _leftovers(storage, idle, len(idle) == len(found), checkpoints)
    removed = []
    killed = 0
    if not offered or confirm(offered):
        with ExitStack() as locks:
            # The user may have taken long to answer, so look again while holding the locks.
            found = experiments_in(storage, reader)
            idle = []
            for experiment in found:
                with suppress(LockedError):
                    locks.enter_context(lock_experiment(experiment.folder, experiment.name))
                    idle.append(StoredExperiment(experiment.name, storage, reader))
            present = _leftovers(storage, idle, len(idle) == len(found), checkpoints)
            confirmed = set(offered)
            removed = [leftover for leftover in present if leftover in confirmed]
            for leftover in removed:
                leftover.place.delete()
            killed = sum(map(_end_abandoned_runs, idle))
    names = [experiment.name for experiment in found]
    cleaned = {experiment.name for experiment in idle}
    return CleanResult(removed, names, [name for name in names if name not in cleaned], killed)


def _leftovers(
    storage: Storage, idle: Sequence[StoredExperiment], all_idle: bool, checkpoints: bool
) -> list[Leftover]:
    found: list[Leftover] = []
    for experiment in idle:
        found += _experiment_leftovers(experiment, checkpoints)
    if all_idle:
        found += _shared_leftovers(storage, idle)
    # Removing a link would free nothing, and what it leads to may be shared.
    return [leftover for leftover in found if not leftover.place.is_link]


def _experiment_leftovers(experiment: StoredExperiment, checkpoints: bool) -> Iterator[Leftover]:
    name = experiment.name
    folder = experiment.folder
    for path, size in experiment.files.items():
        match = re.fullmatch(r"trials/(\w+)/checkpoint", path)
        if path.endswith(".partial") or path.startswith(".probe-"):
            yield Leftover(name, "half-written files", folder / path, size)
        elif match:
            trial = experiment.storage.trial(name, match[1])
            if f"trials/{match[1]}/result.json" in experiment.files or is_other_code(trial.tags()):
                yield Leftover(name, "checkpoints that this code cannot use", folder / path, size)
            elif checkpoints:
                yield Leftover(name, "checkpoints of interrupted trials", folder / path, size)
    for run in experiment.runs:
        artifacts = experiment.storage.artifacts(name) / run.info.run_id
        sizes = {} if is_active(run) else artifacts.files()
        if sizes:
            yield Leftover(name, "artifacts of deleted runs", artifacts, sum(sizes.values()))


def _shared_leftovers(
    storage: Storage, experiments: Sequence[StoredExperiment]
) -> Iterator[Leftover]:
    """Find unused simulators and tables. A folder that no id names may be a user's, and stays."""
    used = set()
    for name in (experiment.name for experiment in experiments):
        used |= {trial["simulator_checksum"] for trial in storage.finished_trials(name)}
        for trial_id in storage.trial_ids(name):
            tags = storage.trial(name, trial_id).tags()
            used |= {tags.get(SIMULATOR_TAG), tags.get(SCORING_TAG)}
    for key in ids_in(storage.root / "simulators"):
        folder = storage.simulator(key)
        origin = storage.fit_origin(key).file
        if _checksum(folder) not in used - {None}:
            kind = "simulators that no trial uses"
            yield Leftover(None, kind, folder, sum(folder.files().values()))
            content = origin.read()
            if content:
                yield Leftover(None, kind, origin, len(content))
    tables = storage.root / "tables"  # Release 0.1.0 made these copies.
    for key in ids_in(tables):
        size = sum((tables / key).files().values())
        yield Leftover(None, "copies of tables of scores", tables / key, size)


def _checksum(simulator: Location) -> str | None:
    with suppress(ValueError, KeyError):
        return str(json.loads((simulator / MANIFEST).read() or b"")["checksum"])
    return None


def _end_abandoned_runs(experiment: StoredExperiment) -> int:
    """Mark as killed the runs that a killed driver left as running, and return how many."""
    runs = [run for run in experiment.runs if is_active(run) and run.info.status == "RUNNING"]
    ended = 0
    with suppress(MlflowException):  # If the disk is still full, the next `clean` marks the rest.
        for run in runs:
            assert experiment.reader is not None
            experiment.reader.client.set_terminated(run.info.run_id, "KILLED")
            ended += 1
    return ended
