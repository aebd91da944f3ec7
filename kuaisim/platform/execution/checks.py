"""Tries an experiment against its simulator, so that a fault shows before any training."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from warnings import catch_warnings

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.encoders import check_encoder
from kuaisim.algorithms.registry import ALGORITHMS, algorithm_named
from kuaisim.algorithms.rllib_policy import RLlibSettings
from kuaisim.algorithms.settings import NetworkSettings, ReplaySettings, data_of, init_of
from kuaisim.algorithms.start import Start, build_learner
from kuaisim.algorithms.training.offline import stored_requests
from kuaisim.algorithms.training.trainer import problem_on
from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.envs.registry import make, task_named
from kuaisim.evaluation.elsewhere import envs_elsewhere
from kuaisim.evaluation.evaluate import evaluate, evaluation_env
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.config.run_config import needs_ray
from kuaisim.platform.execution.local_backend import check_backend
from kuaisim.policies.registry import BASELINES
from kuaisim.policies.resolve import is_built_in, is_evaluation_only, resolve
from kuaisim.policies.saved import load_policy
from kuaisim.simulator.simulator import Simulator

TRIED_USERS = 37
"""Plug-ins are tried on this many users. No other dimension has that size, so a transposed result
has the wrong shape."""


def check_against(
    simulator: Simulator, experiment: Experiment, scored_in: Simulator | None = None
) -> list[str]:
    """Check what depends on the simulator, such as the behaviours' names. Return warnings."""
    check_backend(experiment.resources)
    notes = []
    checked_envs = []
    checked_policies = set()
    for label in experiment.algorithms:
        for single in experiment.representatives(label):
            env = single.env or {}
            name, settings = single.entries[label]
            if env not in checked_envs:
                with _errors_under("env"):
                    notes += _try_env(simulator, single)
                with _errors_under("evaluation"):
                    notes += _try_elsewhere(simulator, single, scored_in)
                checked_envs.append(env)
            with _errors_under(f"algorithms.{label}.reward"):
                simulator.catalogue.reward_weights(settings.model_dump().get("reward") or {})
            with _errors_under(f"algorithms.{label}"):
                is_users = is_evaluation_only(name) and not is_built_in(name)
                if (is_users or name == "logging_policy") and name not in checked_policies:
                    # Its notes are left to its trial, which measures them on all the users.
                    with catch_warnings(action="ignore", category=ResultWarning):
                        # As in its trial, a saved policy's own defaults do not apply.
                        whole = task_named(single.task).settings_on(simulator, env).model_dump()
                        whole |= {"worlds": 0, "scored_in": scored_in or simulator}
                        evaluate(name, simulator, single.task, users=128, metrics=[], **whole)
                    checked_policies.add(name)
                if name in ("trending", "ease"):
                    resolve(name, simulator, single.task)
                if name == "planner":
                    evaluate(name, simulator, single.task, users=2, **env)
                _try_networks(simulator, single, label)
                _try_start(simulator, single, label)
                notes += _resource_notes(single, label) + _data_notes(simulator, single, label)
    return list(dict.fromkeys(notes))


@contextmanager
def _errors_under(key: str) -> Iterator[None]:
    """Begin the message of any InputError with this key of the experiment file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _try_env(simulator: Simulator, single: Experiment) -> list[str]:
    """Build the env, try its plug-ins, and return its notes."""
    env = single.env or {}
    notes = make(single.task, simulator, users=1, **env).notes()
    if env.get("candidates"):
        if single.resources.compile:
            raise InputError("resources.compile cannot take `candidates`. Remove one.")
        # The held-out users, who appear only in evaluation, need candidates too.
        evaluation_env(
            resolve("random", simulator, single.task), simulator, single.task, users=2, **env
        )
    _try_plugins(simulator, single)
    return notes


def _try_elsewhere(
    simulator: Simulator, single: Experiment, scored_in: Simulator | None
) -> list[str]:
    """Build the first env in which policies are scored, if it is another, and return its notes."""
    evaluation = single.evaluation
    if not (evaluation.worlds or scored_in):
        return []
    home = make(single.task, simulator, users=evaluation.users, **(single.env or {}))
    envs = envs_elsewhere(home, scored_in or simulator, evaluation.worlds, evaluation.seed)
    return next(envs).notes()


def _try_plugins(simulator: Simulator, single: Experiment) -> None:
    """Play a few episodes, so that a fault in a scenario, a rule or a metric shows at once."""
    env = single.env or {}
    metrics = single.evaluation.metrics
    scenarios = task_named(single.task).settings_on(simulator, env).scenario
    if scenarios or metrics or env.get("leave") or env.get("returns"):
        shown = BASELINES[single.task].always_shown(scenarios)
        for name in ("random", "myopic_oracle", "planner"):
            if name in shown:
                evaluate(name, simulator, single.task, users=TRIED_USERS, metrics=metrics, **env)


def _try_networks(simulator: Simulator, single: Experiment, label: str) -> None:
    """Build a learner whose settings can name a plug-in or an attribute, and try its encoder."""
    name, settings = single.entries[label]
    if isinstance(settings, NetworkSettings):
        kind = algorithm_named(name)
        problem = problem_on(simulator, kind, settings, single.task, single.env)
        check_encoder(settings, problem)
        if name in ALGORITHMS:
            kind.build(settings, problem, seed=0)


def _try_start(simulator: Simulator, single: Experiment, label: str) -> None:
    """Load the policy that a learner starts from. An untrained one stands in for a label's."""
    name, settings = single.entry(label)
    init = init_of(settings)
    if init is None:
        return

    def built(name: str, settings: Any, start: Start | None) -> Algorithm:
        kind = algorithm_named(name)
        problem = problem_on(simulator, kind, settings, single.task, single.env)
        return build_learner(kind, settings, problem, 0, start)

    with _errors_under("init"):
        if init in single.algorithms:
            earlier = single.entry(init)
            untrained = built(*earlier, start=None)
            start = Start(earlier.algorithm, untrained.problem.action, untrained.acting_weights())
        else:
            policy = load_policy(init)
            start = policy.as_start(simulator.catalogue)
            held_out = task_named(single.task).settings_on(simulator, single.env).held_out_users
            if held_out > policy.origin["env"].get("held_out_users", 0):
                raise InputError(
                    f"{init} could train on users that held_out_users={held_out:g} keeps for "
                    "evaluation. Train it with that setting too."
                )
        built(name, settings, start)


def _data_notes(simulator: Simulator, single: Experiment, label: str) -> list[str]:
    """Open an offline learner's data, and say where it differs from this experiment."""
    data = data_of(single.entries[label].settings)
    if not data:
        return []
    task = task_named(single.task)
    resources = single.resources
    notes = stored_requests(data, simulator, task, task.settings_on(simulator, single.env)).notes
    if resources.env_runners or resources.learners or resources.compile:
        notes.append(f"{label} learns offline, so it ignores env_runners, learners and compile.")
    return notes


def _resource_notes(single: Experiment, label: str) -> list[str]:
    """Say which of the `resources` a learner cannot use, and check an `rllib:` one's config."""
    name, settings = single.entries[label]
    resources = single.resources
    if isinstance(settings, RLlibSettings):
        if resources.backend == "local":
            raise needs_ray(name)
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
    if is_evaluation_only(name):
        return []
    if resources.workers > 1 and algorithm_named(name).needs_whole_batch:
        return [f"{name} needs its whole batch in one place, so it trains on one worker."]
    if isinstance(settings, ReplaySettings):
        warmup = max(1, resources.workers) * settings.warmup
        if warmup > single.user_steps / 2:
            return [
                f"{label} makes no update in its first {warmup:,} user-steps, and has only "
                f"{single.user_steps:,}. Raise user_steps, or lower its warmup."
            ]
    return []
