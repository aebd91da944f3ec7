"""Checking an experiment and listing its trials, without starting or writing anything."""

from dataclasses import dataclass
from typing import Any

from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.checks import check_against
from kuaisim.platform.execution.first_update import try_plugin_algorithms
from kuaisim.platform.execution.reuse import (
    changed_file_notes,
    files_changed_since,
    is_reusable,
    other_code_notes,
    superseded_notes,
)
from kuaisim.platform.execution.simulator_cache import source_of
from kuaisim.platform.execution.trial_spec import grids, label_of, plan
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.tracking.tracker import tracking_uri


@dataclass(frozen=True)
class TrialStatus:
    label: str
    seed: int
    finished: bool
    trial: str | None
    """The trial's id, or None if the simulator has not been fitted yet."""


@dataclass(frozen=True)
class DryRun:
    name: str
    trials: list[TrialStatus]
    notes: list[str]


class _NotFittedError(Exception):
    pass


def dry_run(experiment: Experiment, rerun: bool) -> DryRun:
    parts = [_of_one_fit(single, point, rerun) for point, single in experiment.by_fit()]
    notes = dict.fromkeys(note for part in parts for note in part.notes)
    return DryRun(experiment.name, [it for part in parts for it in part.trials], list(notes))


def _of_one_fit(experiment: Experiment, fit_point: dict[str, Any], rerun: bool) -> DryRun:
    name, storage, points = experiment.name, Storage(experiment.storage), grids(experiment)
    tracking_uri(experiment.tracking, storage)
    try:
        source = source_of(experiment, storage, _do_not_fit)
    except _NotFittedError:
        labels = [
            label_of(label, point, fit_point) for label, grid in points.items() for point in grid
        ]
        trials = [TrialStatus(it, seed, False, None) for it in labels for seed in experiment.seeds]
        note = (
            f"{experiment.data} would be fitted first. What depends on the simulator, such as the "
            "behaviours' names, has not been checked."
        )
        return DryRun(name, trials, [note])

    notes = source.notes + check_against(source.simulator, experiment)
    notes += try_plugin_algorithms(source.simulator, experiment)
    planned = plan(experiment, source.simulator, fit_point)
    folders = {it.spec.id: storage.trial(name, it.spec.id) for it in planned}
    finished = {spec.id for _, spec, _ in planned if is_reusable(spec, folders[spec.id])}
    if rerun:
        notes.append(f"--rerun would redo the {len(finished)} finished trials too.")
    else:
        origins = [folders[trial_id].tags() for trial_id in finished]
        pending = [spec for _, spec, _ in planned if not folders[spec.id].result()]
        notes += changed_file_notes(
            file for folder in folders.values() for file in files_changed_since(folder)
        )
        notes += other_code_notes("trials", origins, "add --rerun")
        notes += superseded_notes(storage.finished_trials(name), pending)
    trials = [TrialStatus(label, it.seed, it.id in finished, it.id) for label, it, _ in planned]
    return DryRun(name, trials, notes)


def _do_not_fit(*arguments: object) -> None:
    raise _NotFittedError
