"""The paired lift of one policy over another, how far it can be trusted, and the verdict."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from warnings import catch_warnings, warn

import pandas as pd
from pydantic import Field, field_validator

from kuaisim.core.devices import CPU
from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.core.plugins.sources import plugins_in, source_digest
from kuaisim.core.plugins.user_modules import pinned
from kuaisim.core.settings import Settings
from kuaisim.core.statistics import is_significant, point_estimate, widened
from kuaisim.envs.metrics import Metrics, lift
from kuaisim.envs.registry import task_named
from kuaisim.evaluation.evaluate import Evaluation, evaluate, paired
from kuaisim.evaluation.held_out import HeldOut, score_held_out
from kuaisim.evaluation.verdict import SimulatedLift, Verdict, changes_sign, judge
from kuaisim.policies.resolve import PolicyLike
from kuaisim.simulator.fit import refit
from kuaisim.simulator.simulator import Simulator, SimulatorLike, as_simulator

_WORLDS, _REFITS = 8, 4
"""How many worlds a lift is repeated in by default, or how many refits if the model has none."""
_LOWER_IS_BETTER = ("retention/return_day", "retention/churn")
_NO_CORRECTION = {"selection_correction": 0.0}


class _Options(Settings):
    refits: int | None = Field(ge=0, le=32)

    @field_validator("refits")
    @classmethod
    def _enough(cls, refits: int | None) -> int | None:
        if refits == 1:
            raise InputError("one refit says too little. Give 2 or more, or 0 for none.")
        return refits


@dataclass(frozen=True)
class Variant:
    """A repeat of the comparison, with one assumption weakened or strengthened."""

    setting: str
    """The name of the env setting that was changed."""
    value: Any
    """The value that the setting had in this repeat."""
    lift: Metrics
    """B minus A under that value."""
    sign_changes: list[str]
    """The metrics whose lift changes sign, and is significant here or in the main comparison."""


@dataclass(frozen=True)
class Comparison:
    """What `compare` found."""

    a: Metrics
    """The first policy's metrics, as in `Evaluation.metrics`."""
    b: Metrics
    """The second policy's metrics."""
    lift: Metrics
    """B minus A. Its 95% intervals cover the sampling of users and the variation between worlds."""
    gains: list[str]
    """The metrics on which B is significantly better in the simulator."""
    harms: list[str]
    """The metrics on which B is significantly worse, such as more of a negative behaviour."""
    variants: list[Variant]
    """The comparison again, with each assumption weakened and strengthened."""
    conditions: dict[str, Any]
    """The `users`, `seed` and `env` settings that both policies had."""
    notes: list[str]
    """Warnings about the env and the policies."""
    held_out: HeldOut
    """Both policies and the simulator, scored on the log's held-out rows."""
    verdict: Verdict
    """Whether B is `better`, `worse` or a `tie` on the primary metric, or else `cannot_judge`."""
    reasons: list[str]
    """The sentences that explain the verdict."""
    kernels: str
    """Which kernels computed it, as in `Evaluation.kernels`."""


@pinned()
def compare(
    a: PolicyLike,
    b: PolicyLike,
    simulator: SimulatorLike,
    task: str,
    *,
    users: int | None = None,
    seed: int | None = None,
    refits: int | None = None,
    test_rows_unseen: bool = False,
    **settings: Any,
) -> Comparison:
    """Measure the lift of `b` over `a` on the same simulated users, and give a verdict on `b`.

    Arguments that are left out come from the run of the first policy that was trained on this task.

    Args:
        a: The current policy. It is anything that `evaluate` takes.
        b: The challenger, in any of the same forms.
        simulator: A simulator or its folder.
        task: `listwise`, `session` or `retention`.
        users: How many episodes each policy plays.
        seed: The seed of the users and of their random numbers.
        refits: In how many worlds the comparison is repeated, to find how much the lift depends on
            the fit. Give 2 or more, or 0. The default is 8. A model without a posterior is fitted
            again in place of each world, by default 4 times.
        test_rows_unseen: Whether neither policy was trained on the log's test rows. Otherwise those
            rows cannot confirm a winner that ranks them better than the simulator does.
        **settings: The env's settings.

    Returns:
        A `Comparison`, which has the lifts, the verdict and the reasons for it.

    Example:
        ```python
        result = kuaisim.compare("popular", "best_rate", "sims/kuairand", "listwise", refits=0)
        print(result.verdict, result.reasons)
        ```
    """
    env_type = task_named(task)
    refits = _Options.parse({"refits": refits}).refits
    loaded = as_simulator(simulator).to(CPU)
    policies, conditions = paired(a, b, loaded, task, settings | {"users": users, "seed": seed})
    env = conditions["env"]
    arguments = env | {key: conditions[key] for key in ("users", "seed")}
    arguments["metrics"] = conditions.get("added_metrics", [])

    def evaluate_both(on: Simulator, change: Mapping[str, Any]) -> list[Evaluation]:
        with catch_warnings(action="ignore", category=ResultWarning):  # They are given once, below.
            return [evaluate(policy, on, task, **{**arguments, **change}) for policy in policies]

    def lifts_on(on: Simulator, change: Mapping[str, Any]) -> Metrics:
        return _lifts(evaluate_both(on, change), by_user=loaded.log is not None)

    first, second = evaluate_both(loaded, {})
    others = _other_worlds(loaded, refits)
    main = _lifts([first, second], by_user=loaded.log is not None)

    def in_worlds(lifts: Metrics, change: Mapping[str, Any]) -> list[Metrics]:
        found = [lifts_on(other, {**change, **world}) for other, world in others]
        # A fit is one more draw like its refits, whereas the average world is no draw at all.
        return found if loaded.model.has_worlds else [lifts, *found]

    fits = in_worlds(main, {})
    lifts = _across_fits(main, fits)

    metric, variants, uncorrected = env_type.primary_metric, [], None
    for setting, value in _variations(env, loaded):
        change = {setting: value}
        varied = lifts_on(loaded, change)
        if change == _NO_CORRECTION:  # The verdict depends on it, so it gets worlds of its own.
            varied = _across_fits(varied, in_worlds(varied, change))
            uncorrected = varied[metric]
        else:
            varied = _across_fits(varied, fits)
        changed = [name for name in lifts if changes_sign(lifts[name], varied[name])]
        variants.append(Variant(setting, value, varied, changed))

    held_out = score_held_out(policies, loaded, task, env | {"seed": conditions["seed"]})
    simulated = SimulatedLift(metric, env_type.lower_is_better, lifts[metric], uncorrected)
    verdict, reasons = judge(simulated, held_out, loaded, test_rows_unseen)
    reasons += _caveats(variants, metric, env)
    if loaded.log and not others:
        reasons.append("With no refits, the simulated lift's interval ignores the fit's own error.")

    # The failures are read only now, since a ranker may first fail on the held-out rows.
    failures = [note for policy in policies for note in policy.failures()]
    notes = list(dict.fromkeys(first.notes + second.notes + failures))
    for note in notes:
        warn(note, ResultWarning, stacklevel=3)  # This skips the decorator.

    negative = [f"behaviour/{name}_rate" for name in loaded.catalogue.behaviours.negative]
    better = {  # Nothing says in which direction a plug-in's metric is better.
        name: (estimate["mean"] > 0) != (name in (*negative, *_LOWER_IS_BETTER))
        for name, estimate in lifts.items()
        if is_significant(estimate) and not name.startswith(("scenario/", "metric/"))
    }
    return Comparison(
        a=first.metrics,
        b=second.metrics,
        lift=lifts,
        gains=[name for name in better if better[name]],
        harms=[name for name in better if not better[name]],
        variants=variants,
        conditions=conditions,
        notes=notes,
        held_out=held_out,
        verdict=verdict,
        reasons=reasons,
        kernels=first.kernels,
    )


def _caveats(variants: list[Variant], metric: str, env: Mapping[str, Any]) -> Iterator[str]:
    """Name the assumptions on which the simulated lift rests."""
    for variant in variants:
        if metric in variant.sign_changes and {variant.setting: variant.value} != _NO_CORRECTION:
            yield f"With {variant.setting}={variant.value}, the simulated lift changes sign."
    if env["scenario"]:
        yield (
            f"The simulated lift assumes the scenarios {', '.join(env['scenario'])}. The log's "
            "held-out rows do not test them."
        )


def _other_worlds(
    simulator: Simulator, count: int | None
) -> list[tuple[Simulator, dict[str, int]]]:
    """Return simulators that the log supports as well as this one, each with its env settings."""
    if simulator.model.has_worlds:
        worlds = range(_WORLDS if count is None else count)
        return [(simulator, {"world": world}) for world in worlds]
    if simulator.log is None:
        return []
    count = _REFITS if count is None else count
    sources = map(source_digest, plugins_in(simulator.model_name).values())
    fitted = _refits_so_far(simulator.checksum, *sources)
    fitted += (refit(simulator, number) for number in range(len(fitted), count))
    return [(other, {}) for other in fitted[:count]]


@lru_cache(maxsize=1)
def _refits_so_far(checksum: str, *plugin_sources: str) -> list[Simulator]:
    return []


def _lifts(evaluations: list[Evaluation], by_user: bool) -> Metrics:
    """Coverage and maxima have no per-user values, so their lift has no interval.

    With `by_user`, the episodes of one logged user count as one observation, since more copies of
    the same users say nothing more about other users.
    """

    def observations(totals: pd.DataFrame) -> pd.DataFrame:
        return totals.groupby("user_id", as_index=False, sort=False).sum() if by_user else totals

    a, b = evaluations
    means = {
        name: point_estimate(b.metrics[name]["mean"] - a.metrics[name]["mean"])
        for name in a.metrics
    }
    return means | lift(observations(b.per_user), observations(a.per_user))


def _across_fits(lifts: Metrics, fits: list[Metrics]) -> Metrics:
    return {name: widened(lifts[name], [fit[name]["mean"] for fit in fits]) for name in lifts}


def _variations(env: Mapping[str, Any], simulator: Simulator) -> Iterator[tuple[str, Any]]:
    """Yield a weaker and then a stronger value of each assumption that is in force."""
    rho, kappa = env["rho"], env["kappa"]
    values: dict[str, list[Any]] = {
        "rho": [0.0, min(1.0, 2 * rho) or 0.2],
        # A lower kappa pulls users back harder, so it assumes more.
        "kappa": [1.0, kappa / 2] if simulator.model.users_change else [],
        "repeats": ["allowed", "ignored"],
    }
    if "initial_temper" in env and not env["leave"]:
        values["initial_temper"] = [2 * env["initial_temper"], max(1.0, env["initial_temper"] / 2)]
    if "lambda_" in env and not env["returns"] and env["preset"] != "paper":
        values["lambda_"] = [env["lambda_"] / 4, max(-100.0, min(100.0, 2 * env["lambda_"])) or 1.0]
    if simulator.correction is not None and simulator.correction.terms.any():
        values["selection_correction"] = [0.0, min(2.0, 2 * env["selection_correction"]) or 1.0]
    return ((key, value) for key in values for value in values[key] if value != env[key])
