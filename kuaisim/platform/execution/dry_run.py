"""Checking an experiment and listing its trials, without starting or writing anything."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch

from kuaisim.algorithms.registry import algorithm_named
from kuaisim.algorithms.settings import AlgorithmSettings, data_of
from kuaisim.algorithms.training.buffers import buffer_for
from kuaisim.algorithms.training.trainer import collector_for, experience_source, means, run_updates
from kuaisim.core.errors import InputError, with_source_line
from kuaisim.core.plugins.loading import is_plugin
from kuaisim.core.seeding import one_thread
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.checks import check_against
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
from kuaisim.policies.resolve import is_evaluation_only
from kuaisim.simulator.simulator import Simulator

_MAX_USER_STEPS = 20_000


def try_plugin_algorithms(simulator: Simulator, experiment: Experiment) -> list[str]:
    """Return a note on each that works, and raise an InputError for the first that does not."""
    notes = []
    for label in experiment.algorithms:
        single = next(iter(experiment.representatives(label)))
        name = single.entries[label].algorithm
        if not is_plugin(name) or is_evaluation_only(name):
            continue
        try:
            notes.append(f"{label} {_train(simulator, single, label)}")
        except InputError as error:
            raise InputError(f"algorithms.{label}: {error}") from None
        except Exception as error:  # noqa: BLE001 - a plug-in can raise anything.
            raise InputError(f"algorithms.{label}: {with_source_line(error)}") from None
    return notes


@one_thread()
def _train(simulator: Simulator, single: Experiment, label: str) -> str:
    """Return the end of a sentence that says how far it got."""
    name, settings = single.entries[label]
    assert isinstance(settings, AlgorithmSettings)
    kind, env = algorithm_named(name), {"preset": simulator.preset, **(single.env or {})}
    problem = kind.problem_for(settings, simulator.catalogue, single.task, env)
    actor = learner = kind.build(settings, problem, seed=0).for_learning(seed=0)
    if not (single.resources.workers or single.resources.compile or data_of(settings)):
        actor = kind.build(settings, problem, seed=0).for_acting()  # A runner has its own copy.
    source = experience_source(actor, simulator, single.task, env, seed=0)
    collector, buffer = collector_for(source, actor, seed=0), buffer_for(learner, seed=0)
    before = deepcopy(learner.state_dict())
    for _ in range(0, _MAX_USER_STEPS, settings.users * settings.steps_per_sync):
        buffer.add(collector.collect(settings.steps_per_sync))
        if batch := buffer.train_batch(1):
            means(run_updates(learner, batch.shards[0], batch.updates))
            if all(torch.equal(it, learner.state_dict()[name]) for name, it in before.items()):
                return (
                    "ran without an error, but its first update changed no weight. Check that it "
                    "calls `loss.backward()` and the optimizer's `step()`."
                )
            return "acted and made its first update without an error."
    return (
        f"acted for {_MAX_USER_STEPS:,} user-steps without an error. No update came due in that "
        "time, so `update` has not been tried."
    )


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
