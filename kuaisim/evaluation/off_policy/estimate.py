"""The public `kuaisim.estimate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Literal
from warnings import warn

import pandas as pd
import torch
from pydantic import Field, field_validator

from kuaisim.algorithms.training.collected import Collected, is_collected
from kuaisim.core.devices import CPU
from kuaisim.core.errors import InputError, ResultWarning, unknown
from kuaisim.core.paths import Location
from kuaisim.core.seeding import one_thread
from kuaisim.core.settings import RewardWeights, Settings
from kuaisim.core.statistics import Estimate
from kuaisim.data.load import Data, read_log
from kuaisim.evaluation.off_policy.collected_log import CollectedTarget, bias_notes, check_estimable
from kuaisim.evaluation.off_policy.distributions import Randomness
from kuaisim.evaluation.off_policy.estimators import (
    ESTIMATORS,
    ips,
    overlap_warnings,
    refusal,
    reward_notes,
    value,
)
from kuaisim.evaluation.off_policy.estimators import effective_sample_size as sample_size
from kuaisim.evaluation.off_policy.logged_rows import LoggedRows
from kuaisim.evaluation.off_policy.real_log import target_policy, weigh_real_log
from kuaisim.evaluation.off_policy.weighted_log import Slots, WeightedLog
from kuaisim.policies.baselines import FittedBaseline
from kuaisim.policies.registry import BASELINE_NAMES, BASELINES
from kuaisim.policies.resolve import PolicyLike, resolve
from kuaisim.simulator.observation import HISTORY
from kuaisim.simulator.simulator import SimulatorLike, as_simulator

_MODEL_NOTE = "dm's model knows only items and positions, so it cannot value personalisation."
_SLOT_NOTE = "Each row is weighed by itself, which assumes that the items around it do not matter."
_STATE_NOTE = "All but pdis value the policy on the logging policy's states, with no later effects."


class _Options(Settings):
    estimators: list[str] | None = Field(min_length=1)
    slate_size: int | None = Field(ge=1, le=HISTORY)
    reward_weights: RewardWeights
    uniform: bool
    slots: Slots | None
    since: date | None
    history: Literal["logged", "none"]
    gamma: float = Field(ge=0, le=1)

    @field_validator("estimators")
    @classmethod
    def _known(cls, names: list[str] | None) -> list[str] | None:
        for name in names or ():
            if name not in ESTIMATORS:
                raise unknown("estimator", name, ESTIMATORS)
        return names


@dataclass(frozen=True)
class Estimates:
    """What `estimate` found."""

    estimates: dict[str, Estimate]
    """Each estimator's `mean`, `low` and `high`: the reward per item, or for `pdis` per episode."""
    effective_sample_size: float
    """That of `ips`: about how many requests of the policy's own would be as informative."""
    effective_sample_sizes: dict[str, float]
    """The same for each estimator."""
    logged: Estimate
    """The logging policy's own reward per item, on the same rows."""
    rows: int
    """How many shown items were used."""
    refused: dict[str, str]
    """The estimators whose conditions the log does not meet, with the reasons."""
    warnings: list[str]
    """Reasons not to rely on the estimates."""
    notes: list[str]
    """What was assumed, and which rows were left out."""


@one_thread()
@torch.no_grad()
def estimate(
    policy: PolicyLike,
    log: Data,
    *,
    estimators: Sequence[str] | None = None,
    slate_size: int | None = None,
    reward_weights: Mapping[str, float] | None = None,
    uniform: bool = False,
    slots: Slots | None = None,
    since: str | date | None = None,
    history: Literal["logged", "none"] = "logged",
    simulator: SimulatorLike | None = None,
    epsilon: float = 0,
    temperature: float | None = None,
    gamma: float = 1,
    **description: Any,
) -> Estimates:
    """Estimate a policy's value from rows that another policy logged.

    Args:
        policy: Anything that `evaluate` takes, except what gives fusion weights or reads the
            simulator's hidden state. On a real log, `random` is uniform over the log's items.
        log: A real log as `fit` takes it, or a folder from `collect`.
        estimators: The estimators to use. By default, all whose conditions the log meets.
        slate_size: How many items the policy shows. By default, a real log's positions, or 6.
        reward_weights: The weight of each behaviour or amount. By default, the primary one.
        uniform: Whether a real log's items were drawn uniformly, so that it needs no propensities.
        slots: How a real log's slates were drawn: `sequential` or `independent`.
        since: A day, such as `2024-03-13`. A real log's earlier rows are only the users' histories.
            Give the day after the policy's last training row, or its estimate will be too high.
        history: What the policy is told of a real log's users: their `logged` earlier rows, whose
            items a ranking skips, or `none`, which values a ranking as it is.
        simulator: The simulator that a baseline such as `ease` is made from, or whose
            observations a function or a model takes.
        epsilon: On collected data, this makes the policy stochastic, as in `collect`.
        temperature: Likewise.
        gamma: The discount of `pdis`.
        **description: The keys of a log's description, such as `columns`.

    Returns:
        The estimates, with 95% intervals that are clustered by user.

    Example:
        ```python
        kuaisim.collect("popular", "sims/kuairand", "listwise", "logs/popular", epsilon=0.5)
        print(kuaisim.estimate("popular", "logs/popular", epsilon=0.4).estimates["snips"])
        ```
    """
    names = [estimators] if isinstance(estimators, str) else estimators
    options = _Options.parse(
        {"estimators": names, "slate_size": slate_size, "reward_weights": reward_weights}
        | {"uniform": uniform, "slots": slots, "since": since, "gamma": gamma, "history": history}
    )
    randomness = Randomness.parse({"epsilon": epsilon, "temperature": temperature})
    warnings: list[str] = []
    if not isinstance(log, pd.DataFrame) and not description and is_collected(Location.of(log)):
        if uniform or slots or slate_size or simulator is not None:
            raise InputError(
                "collected data records its simulator, slate size and propensities. Leave them out."
            )
        if history != "logged":
            raise InputError("collected data holds each observation. Leave out `history`.")
        if since:
            raise InputError("collected data has no dates. Leave out `since`.")
        weighted, notes = _of_collected(policy, Collected(log), options, randomness, warnings)
    else:
        if randomness != Randomness():
            raise InputError("an epsilon or a temperature is only for collected data. Remove it.")
        rows = LoggedRows.of(read_log(log, described=description), uniform, options.reward_weights)
        rows = rows.since(options.since) if options.since else rows
        rows = replace(rows, shows_history=options.history == "logged")
        loaded = None if simulator is None else as_simulator(simulator).to(CPU)
        target = target_policy(policy, rows, loaded, options.reward_weights)
        weighted, notes = weigh_real_log(
            target, rows, loaded, options.reward_weights, options.slate_size, options.slots
        )
        notes = [*rows.log.notes, *notes]
        if slots is None:
            notes.append(_SLOT_NOTE)
        warnings += rows.uniformity_warnings()
        if loaded and target and target.made_from:
            uses_model = target.made_from == "response_model"
            uses_validation = isinstance(target, FittedBaseline)
            warnings += rows.training_warnings(loaded, uses_model, uses_validation)
        del rows, target
    found = _estimates(weighted, options, warnings, notes)
    for text in found.warnings:
        warn(text, ResultWarning, stacklevel=4)  # This skips the two decorators.
    return found


def _of_collected(
    policy: PolicyLike,
    collected: Collected,
    options: _Options,
    randomness: Randomness,
    warnings: list[str],
) -> tuple[WeightedLog, list[str]]:
    about, simulator, env = collected.about, collected.simulator(), collected.env
    env["reward_weights"] = options.reward_weights or env["reward_weights"]
    randomness = randomness.model_copy(update={"independent": about["independent"]})
    # The retention task's baselines are fusion weights, so those that rank items are used.
    task = "session" if about["task"] == "retention" else about["task"]
    if task != about["task"]:
        env["reward_weights"] = env["reward_weights"] or simulator.catalogue.behaviours.positives
    if isinstance(policy, str) and policy in BASELINE_NAMES - {*BASELINES[task].policies}:
        check_estimable(resolve(policy, simulator, "retention"))
    resolved = resolve(policy, simulator, task)
    target = CollectedTarget(resolved, simulator, task, env, randomness)
    if about["deterministic"]:
        warnings.append(
            "The logging policy was deterministic, so the log can value only that same policy."
        )
    parts = collected.parts(simulator)
    log = WeightedLog.concatenate([target.weigh(part, collected.pays_once) for part in parts])
    assert log.first is not None
    warnings += resolved.notes()
    notes = list(bias_notes(env))
    if not log.first.all():
        notes.append(_STATE_NOTE)
    return log, notes


def _estimates(
    log: WeightedLog, options: _Options, warnings: list[str], notes: list[str]
) -> Estimates:
    names = options.estimators or list(ESTIMATORS)
    reasons = {name: refusal(name, log) for name in names}
    refused = {name: reason for name, reason in reasons.items() if reason}
    if refused and options.estimators:
        name, reason = next(iter(refused.items()))
        raise InputError(f"{name} cannot be used on this log: {reason}.")
    values = {name: value(name, log, options.gamma) for name in names if name not in refused}
    notes = notes + reward_notes(values)
    if "dm" in values:
        notes.append(_MODEL_NOTE)
    return Estimates(
        estimates={name: each.estimate for name, each in values.items()},
        effective_sample_size=sample_size(ips(log, 1).weights),
        effective_sample_sizes={name: each.effective_sample_size for name, each in values.items()},
        logged=value("ips", log.unweighted()).estimate,
        rows=log.items.size,
        refused=refused,
        warnings=warnings + overlap_warnings(log, values),
        notes=notes,
    )
