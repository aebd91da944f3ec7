"""Checking an experiment and listing its trials, without starting or writing anything."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.registry import algorithm_named
from kuaisim.algorithms.settings import AlgorithmSettings
from kuaisim.algorithms.training.trainer import make_trainer
from kuaisim.core.errors import InputError, with_source_line
from kuaisim.core.plugins.loading import is_plugin
from kuaisim.core.seeding import one_thread
from kuaisim.envs.registry import make
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.checks import TRIED_USERS, check_against
from kuaisim.platform.execution.reuse import (
    changed_file_notes,
    files_changed_since,
    has_other_start,
    is_reusable,
    other_code_notes,
    superseded_notes,
)
from kuaisim.platform.execution.simulator_cache import source_of
from kuaisim.platform.execution.trial_spec import grids, label_of, plan
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.tracking.tracker import tracking_uri
from kuaisim.policies.resolve import is_evaluation_only
from kuaisim.simulator.simulator import Simulator

_MAX_USER_STEPS = 20_000
"""A plug-in is trained for at most this long, even if no update has come due."""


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
    """The experiment's simulator would have to be fitted first."""


def dry_run(experiment: Experiment, rerun: bool) -> DryRun:
    trials: list[TrialStatus] = []
    notes: list[str] = []
    for fit_point, single in experiment.by_fit():
        part = _of_one_fit(single, fit_point, rerun)
        trials += part.trials
        notes += part.notes
    return DryRun(experiment.name, trials, list(dict.fromkeys(notes)))


def _of_one_fit(experiment: Experiment, fit_point: dict[str, Any], rerun: bool) -> DryRun:
    storage = Storage(experiment.storage)
    points = grids(experiment)
    tracking_uri(experiment.tracking, storage)  # This refuses an address that cannot be used.
    try:
        source = source_of(experiment, storage, _do_not_fit)
    except _NotFittedError:
        trials = [
            TrialStatus(label_of(label, point, fit_point), seed, finished=False, trial=None)
            for label, grid in points.items()
            for point in grid
            for seed in experiment.seeds
        ]
        note = (
            f"{experiment.data} would be fitted first. What depends on the simulator, such as the "
            "behaviours' names and a plug-in's methods, has not been checked."
        )
        return DryRun(experiment.name, trials, [note])

    notes = source.notes + check_against(source.simulator, experiment, source.scored_in)
    notes += _try_plugin_algorithms(source.simulator, experiment)
    planned = plan(experiment, source.simulator, fit_point, source.scored_in)
    specs = [trial.spec for trial in planned]
    folders = {spec.id: storage.trial(experiment.name, spec.id) for spec in specs}
    finished = {spec.id for spec in specs if is_reusable(spec, folders[spec.id])}
    for spec in sorted(specs, key=lambda spec: spec.depth):
        if spec.start and (
            spec.start.id not in finished
            or has_other_start(folders[spec.id], folders[spec.start.id])
        ):
            finished.discard(spec.id)
    if rerun:
        notes.append(f"--rerun would redo the {len(finished)} finished trials too.")
    else:
        origins = [folders[trial_id].tags() for trial_id in finished]
        pending = [spec for spec in specs if not folders[spec.id].result()]
        notes += changed_file_notes(
            file for folder in folders.values() for file in files_changed_since(folder)
        )
        notes += other_code_notes("trials", origins, "add --rerun")
        notes += superseded_notes(storage.finished_trials(experiment.name), pending)
    trials = [
        TrialStatus(trial.label, trial.spec.seed, trial.spec.id in finished, trial.spec.id)
        for trial in planned
    ]
    return DryRun(experiment.name, trials, notes)


def _do_not_fit(*arguments: object) -> None:
    raise _NotFittedError


def _try_plugin_algorithms(simulator: Simulator, experiment: Experiment) -> list[str]:
    """Return a note on each that works, and raise an InputError for the first that does not."""
    notes = []
    for label in experiment.algorithms:
        single = next(iter(experiment.representatives(label)))
        name = single.entries[label].algorithm
        if not is_plugin(name) or is_evaluation_only(name):
            continue
        try:
            notes.append(_train_to_first_update(simulator, single, label))
        except InputError as error:
            raise InputError(f"algorithms.{label}: {error}") from None
        except Exception as error:  # noqa: BLE001 - a plug-in can raise anything.
            raise InputError(f"algorithms.{label}: {with_source_line(error)}") from None
    return notes


@one_thread()
def _train_to_first_update(simulator: Simulator, single: Experiment, label: str) -> str:
    """Train a plug-in as a trial would, and return a note that says how far it got."""
    name, settings = single.entries[label]
    assert isinstance(settings, AlgorithmSettings)
    trainer = make_trainer(algorithm_named(name), settings, simulator, single.task, single.env)
    initial = deepcopy(trainer.algorithm.state_dict())
    while not trainer.has_updated and trainer.user_steps < _MAX_USER_STEPS:
        trainer.train(1)
    _act_as_exported(trainer.algorithm, simulator, single)
    if not trainer.has_updated:
        return (
            f"{label} acted for {_MAX_USER_STEPS:,} user-steps without an error. No update came "
            "due in that time, so `update` has not been tried."
        )
    weights = trainer.algorithm.state_dict()
    if all(torch.equal(initial[key], weights[key]) for key in initial):
        return (
            f"{label} ran without an error, but its first update changed no weight. Check that it "
            "calls `loss.backward()` and the optimizer's `step()`."
        )
    return f"{label} acted and made its first update without an error."


@torch.no_grad()
def _act_as_exported(algorithm: Algorithm, simulator: Simulator, single: Experiment) -> None:
    """Act as an exported policy does, which has neither exploration nor `learning_only` parts."""
    exported = algorithm.build(algorithm.settings, algorithm.problem, seed=0).for_acting()
    action = algorithm.problem.action
    env = make(single.task, simulator, users=TRIED_USERS, action=action, **(single.env or {}))
    env.step(exported.act(env.reset()).action)
