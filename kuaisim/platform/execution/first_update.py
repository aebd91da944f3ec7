"""Trains each plug-in algorithm up to its first update, so that a dry run finds its faults."""

from copy import deepcopy

import torch

from kuaisim.algorithms.common.buffers import buffer_for
from kuaisim.algorithms.common.trainer import collector_for, experience_source
from kuaisim.algorithms.common.updates import means, run_updates
from kuaisim.algorithms.registry import algorithm_named
from kuaisim.algorithms.settings import AlgorithmSettings, data_of
from kuaisim.core.errors import InputError, with_source_line
from kuaisim.core.plugins import is_plugin
from kuaisim.core.seeding import one_thread
from kuaisim.evaluation.external_rankers import is_evaluation_only
from kuaisim.platform.config.experiment import Experiment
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
