"""The paired lift of one policy over another, and its sensitivity to the env's assumptions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kuaisim.envs.intervals import Estimate, is_significant, point_estimate
from kuaisim.envs.metrics import Metrics, lift
from kuaisim.envs.registry import task_named
from kuaisim.evaluation.evaluate import Evaluation, PolicyLike, evaluate, resolve
from kuaisim.evaluation.policy import Policy
from kuaisim.simulator.simulator import SimulatorLike, as_simulator

_LOWER_IS_BETTER = ("retention/return_day", "retention/churn")


@dataclass(frozen=True)
class Variant:
    """A repeat of the comparison, with one assumption weakened or strengthened."""

    setting: str
    value: Any
    lift: Metrics
    sign_changes: list[str]
    """The metrics whose lift changes sign, and is significant here or in the main comparison."""


@dataclass(frozen=True)
class Comparison:
    a: Metrics
    b: Metrics
    lift: Metrics
    """B minus A, with paired 95% intervals over users. One that excludes 0 is significant."""
    gains: list[str]
    """The metrics on which B is significantly better."""
    harms: list[str]
    """The metrics on which B is significantly worse, such as more of a negative behaviour."""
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
    """Measure the lift of `b` over `a`, on the same users and with common random numbers.

    Each policy is anything that `evaluate` takes. Arguments that are left out come from the run of
    the first policy that was trained on this task.
    """
    task_named(task)
    loaded = as_simulator(simulator)
    policies = [resolve(policy, loaded, task) for policy in (a, b)]
    # One policy's default conditions are imposed on the other, so that the results are paired.
    anchor = min(policies, key=lambda it: _precedence(it, task))
    base = evaluate(anchor, loaded, task, users=users, seed=seed, **settings)
    cohort, env = {key: base.conditions[key] for key in ("users", "seed")}, base.conditions["env"]
    given = cohort | env | {key: settings[key] for key in {"action"} & {*settings}}

    def evaluate_both(**change: Any) -> list[Evaluation]:
        return [
            base if it is anchor and not change else evaluate(it, loaded, task, **given | change)
            for it in policies
        ]

    first, second = evaluate_both()
    lifts, variants = _lifts(first, second), []
    for setting, value in _variations(env):
        varied = _lifts(*evaluate_both(**{setting: value}))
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
        conditions=base.conditions,
        notes=list(dict.fromkeys(first.notes + second.notes)),
    )


def _precedence(policy: object, task: str) -> int:
    return 2 if not isinstance(policy, Policy) else int(policy.origin["task"] != task)


def _lifts(a: Evaluation, b: Evaluation) -> Metrics:
    """Coverage and maxima have no per-user values, so their lift has no interval."""
    means = {
        name: point_estimate(b.metrics[name]["mean"] - it["mean"]) for name, it in a.metrics.items()
    }
    return means | lift(b.per_user, a.per_user)


def _variations(env: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield a weaker and then a stronger value of each assumption that is in force."""
    rho, kappa = env["rho"], env["kappa"]
    values: dict[str, list[Any]] = {
        "rho": [0.0, min(1.0, 2 * rho) or 0.2],
        "kappa": [1.0, kappa / 2],  # A lower kappa pulls users back harder, so it assumes more.
        "repeats": ["allowed", "ignored"],
    }
    if "initial_temper" in env and not env["leave"]:
        values["initial_temper"] = [2 * env["initial_temper"], max(1.0, env["initial_temper"] / 2)]
    if "lambda_" in env and not env["returns"] and env["preset"] != "paper":
        values["lambda_"] = [env["lambda_"] / 4, max(-100.0, min(100.0, 2 * env["lambda_"])) or 1.0]
    return ((key, value) for key in values for value in values[key] if value != env[key])


def _changes_sign(first: Estimate, second: Estimate) -> bool:
    return first["mean"] * second["mean"] < 0 and (is_significant(first) or is_significant(second))
