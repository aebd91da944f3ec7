"""Trains each plug-in algorithm up to its first update, so that a dry run finds its faults."""

from kuaisim.algorithms.common.trainer import Trainer, experience_source
from kuaisim.algorithms.registry import algorithm_named
from kuaisim.algorithms.settings import AlgorithmSettings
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
            has_updated = _train(simulator, single, label)
        except InputError as error:
            raise InputError(f"algorithms.{label}: {error}") from None
        except Exception as error:  # noqa: BLE001 - a plug-in can raise anything.
            raise InputError(f"algorithms.{label}: {with_source_line(error)}") from None
        notes.append(
            f"{label} acted and made its first update without an error."
            if has_updated
            else f"{label} acted for {_MAX_USER_STEPS:,} user-steps without an error. It reported "
            "no update in that time, so `update` may not have been tried."
        )
    return notes


@one_thread()
def _train(simulator: Simulator, single: Experiment, label: str) -> bool:
    name, settings = single.entries[label]
    assert isinstance(settings, AlgorithmSettings)
    kind, env = algorithm_named(name), {"preset": simulator.preset, **(single.env or {})}
    problem = kind.problem_for(settings, simulator.catalogue, single.task, env)
    algorithm = kind.build(settings, problem, seed=0).for_learning(seed=0)
    trainer = Trainer(algorithm, experience_source(algorithm, simulator, single.task, env, 0), 0)
    while trainer.user_steps < _MAX_USER_STEPS:
        if trainer.train(1):
            return True
    return False
