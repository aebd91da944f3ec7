"""The paired lift of one policy over another, and whether it rests on the assumptions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kuaisim.envs.intervals import Estimate, exact, is_significant
from kuaisim.envs.metrics import Metrics, lift
from kuaisim.envs.registry import task_named
from kuaisim.evaluation.evaluate import Evaluation, PolicyLike, evaluate, resolve
from kuaisim.evaluation.policy import Policy
from kuaisim.simulator.simulator import SimulatorLike, as_simulator

_LOWER_IS_BETTER = ("retention/return_day", "retention/churn")


@dataclass(frozen=True)
class Variant:
    """The comparison again, with one assumption weakened or strengthened."""

    setting: str
    value: Any
    lift: Metrics
    sign_changes: list[str]
    """The metrics whose lift has the other sign here, and is clear here or in the comparison."""


@dataclass(frozen=True)
class Comparison:
    a: Metrics
    b: Metrics
    lift: Metrics
    """B less A, with paired 95% intervals over users. It is clear if its interval excludes 0."""
    gains: list[str]
    """The metrics on which B is clearly better."""
    harms: list[str]
    """Those on which it is clearly worse, as with more of a negative behaviour."""
    variants: list[Variant]
    conditions: dict[str, Any]
    notes: list[str]


def compare(
    a: PolicyLike,
    b: PolicyLike,
    simulator: SimulatorLike,
    task: str,
    *,
    users: int | None = None,
    seed: int | None = None,
    **settings: Any,
) -> Comparison:
    """Each policy is anything that `evaluate` takes. Both meet the same users with the same luck.

    What is not given is as in the run of the first of them that was trained on this task.
    """
    task_named(task)
    loaded = as_simulator(simulator)
    policies = [resolve(policy, loaded, task) for policy in (a, b)]
    # The conditions that the leader takes by default are then imposed on the other.
    leader = min(policies, key=lambda it: _precedence(it, task))
    led = evaluate(leader, loaded, task, users=users, seed=seed, **settings)
    cohort, env = {key: led.conditions[key] for key in ("users", "seed")}, led.conditions["env"]
    given = cohort | env | {key: settings[key] for key in {"action"} & {*settings}}

    def both(**change: Any) -> list[Evaluation]:
        return [
            led if it is leader and not change else evaluate(it, loaded, task, **given | change)
            for it in policies
        ]

    first, second = both()
    lifts, variants = _lifts(first, second), []
    for setting, value in _variations(env):
        varied = _lifts(*both(**{setting: value}))
        changed = [name for name in lifts if _changes_sign(lifts[name], varied[name])]
        variants.append(Variant(setting, value, varied, changed))

    negative = [f"behaviour/{name}_rate" for name in loaded.catalogue.behaviours.negative]
    better = {
        name: (estimate["mean"] > 0) != (name in (*negative, *_LOWER_IS_BETTER))
        for name, estimate in lifts.items()
        if is_significant(estimate)
    }
    return Comparison(
        a=first.metrics,
        b=second.metrics,
        lift=lifts,
        gains=[name for name in better if better[name]],
        harms=[name for name in better if not better[name]],
        variants=variants,
        conditions=led.conditions,
        notes=list(dict.fromkeys(first.notes + second.notes)),
    )


def _precedence(policy: object, task: str) -> int:
    return 2 if not isinstance(policy, Policy) else int(policy.origin["task"] != task)


def _lifts(a: Evaluation, b: Evaluation) -> Metrics:
    """Coverage and maxima have no interval."""
    plain = {name: exact(b.metrics[name]["mean"] - of["mean"]) for name, of in a.metrics.items()}
    return plain | lift(b.per_user, a.per_user)


def _variations(env: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each assumption that is in force, weaker and then stronger."""
    rho, kappa = env["rho"], env["kappa"]
    values: dict[str, list[Any]] = {
        "rho": [0.0, min(1.0, 2 * rho) or 0.2],
        "kappa": [1.0, kappa / 2],  # The less of a change lasts, the more is assumed.
        "repeats": ["allowed", "ignored"],
    }
    if "initial_temper" in env and not env["leave"]:
        values["initial_temper"] = [2 * env["initial_temper"], max(1.0, env["initial_temper"] / 2)]
    if "lambda_" in env and not env["returns"] and env["preset"] != "paper":
        values["lambda_"] = [env["lambda_"] / 4, max(-100.0, min(100.0, 2 * env["lambda_"])) or 1.0]
    return ((key, value) for key in values for value in values[key] if value != env[key])


def _changes_sign(first: Estimate, second: Estimate) -> bool:
    return first["mean"] * second["mean"] < 0 and (is_significant(first) or is_significant(second))
