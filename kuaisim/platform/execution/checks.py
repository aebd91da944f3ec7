"""Tries an experiment against its simulator, so that a fault shows before any training."""

from warnings import catch_warnings

from kuaisim.algorithms.encoders import check_encoder
from kuaisim.algorithms.registry import ALGORITHMS, algorithm_named
from kuaisim.algorithms.rllib_policy import RLlibSettings
from kuaisim.algorithms.settings import NetworkSettings, ReplaySettings, data_of
from kuaisim.algorithms.training.offline import stored_requests
from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.envs.registry import make, task_named
from kuaisim.evaluation.evaluate import evaluate, evaluation_env
from kuaisim.platform.config.experiment import Experiment
from kuaisim.policies.baselines import HEURISTICS
from kuaisim.policies.resolve import is_evaluation_only, is_ranker
from kuaisim.simulator.simulator import Simulator

_TRIED_USERS = 37
"""It is unlike any other dimension, so that a transposed result has the wrong shape."""


def check_against(simulator: Simulator, experiment: Experiment) -> list[str]:
    """Check what depends on the simulator, such as the behaviours' names. Return warnings."""
    checked, notes = [], []
    rankers: set[str] = set()
    for label in experiment.algorithms:
        for single in experiment.representatives(label):
            where = "env"
            try:
                if (env := single.env or {}) not in checked:
                    notes += make(single.task, simulator, users=1, **env).notes()
                    if env.get("candidates"):  # The held-out users need some too.
                        if single.resources.compile:
                            raise InputError(
                                "resources.compile cannot take `candidates`. Remove one."
                            )
                        evaluation_env("random", simulator, single.task, users=2, **env)
                    _try_plugins(simulator, single)
                    checked.append(env)
                where = f"algorithms.{label}.reward"
                reward = single.entries[label].settings.model_dump().get("reward")
                simulator.catalogue.reward_weights(reward or {})
                where, name = f"algorithms.{label}", single.entries[label].algorithm
                if (is_ranker(name) or name == "logging_policy") and name not in rankers:
                    # Its notes are left to its trial, which measures them on all the users.
                    with catch_warnings(action="ignore", category=ResultWarning):
                        evaluate(name, simulator, single.task, users=128, **env)
                    rankers.add(name)
                if name == "planner":
                    evaluate(name, simulator, single.task, users=2, **env)
                _try_networks(simulator, single, label)
                notes += _resource_notes(single, label) + _data_notes(simulator, single, label)
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
    return list(dict.fromkeys(notes))


def _try_plugins(simulator: Simulator, single: Experiment) -> None:
    """Play a few episodes, so that a fault in a scenario, a rule or a metric shows at once."""
    env, metrics = single.env or {}, single.evaluation.metrics
    scenarios = task_named(single.task).settings_on(simulator, env).scenario
    if scenarios or metrics or env.get("leave") or env.get("returns"):
        shown = HEURISTICS[single.task].always_shown(scenarios)
        for name in (it for it in ("random", "myopic_oracle", "planner") if it in shown):
            evaluate(name, simulator, single.task, users=_TRIED_USERS, metrics=metrics, **env)


def _try_networks(simulator: Simulator, single: Experiment, label: str) -> None:
    """Build a learner whose settings can name a plug-in or an attribute, and try its encoder."""
    name, settings = single.entries[label]
    if isinstance(settings, NetworkSettings):
        kind, env = algorithm_named(name), {"preset": simulator.preset, **(single.env or {})}
        problem = kind.problem_for(settings, simulator.catalogue, single.task, env)
        check_encoder(settings, problem)
        if name in ALGORITHMS:
            kind.build(settings, problem, seed=0)


def _data_notes(simulator: Simulator, single: Experiment, label: str) -> list[str]:
    """Open an offline learner's data, and say where it differs from this experiment."""
    if not (data := data_of(single.entries[label].settings)):
        return []
    task, resources = task_named(single.task), single.resources
    notes = stored_requests(data, simulator, task, task.settings_on(simulator, single.env)).notes
    if resources.env_runners or resources.learners or resources.compile:
        notes.append(f"{label} learns offline, so it ignores env_runners, learners and compile.")
    return notes


def _resource_notes(single: Experiment, label: str) -> list[str]:
    """Say which of the `resources` a learner cannot use, and check a stock algorithm's config."""
    (name, settings), resources = single.entries[label], single.resources
    if isinstance(settings, RLlibSettings):
        from kuaisim.algorithms.rllib.own_algorithms import rllib_config  # Importing RLlib is slow.

        rllib_config(name, settings, resources.env_runners, resources.learners, 0)
        notes = [
            f"{name} is RLlib's own algorithm, so a seed or a resumed trial may not repeat exactly."
        ]
        if resources.workers > 1 or resources.compile or resources.overlap:
            notes.append(
                f"{name} ignores workers, compile and overlap. It takes env_runners and learners."
            )
        return notes
    if (
        resources.workers > 1
        and not is_evaluation_only(name)
        and algorithm_named(name).needs_whole_batch
    ):
        return [f"{name} needs its whole batch in one place, so it trains on one worker."]
    idle = (
        max(1, resources.workers) * settings.warmup if isinstance(settings, ReplaySettings) else 0
    )
    if 2 * idle > single.user_steps:
        return [
            f"{label} makes no update in its first {idle:,} user-steps, and has only "
            f"{single.user_steps:,}. Raise user_steps, or lower its warmup."
        ]
    return []
