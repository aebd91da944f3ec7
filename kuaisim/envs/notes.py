"""Warnings about settings under which one of an env's assumptions fails."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from kuaisim.envs.scenarios.active import ActiveScenarios
from kuaisim.simulator.leaving import ROWS_PER_REQUEST
from kuaisim.simulator.observation import HISTORY
from kuaisim.simulator.simulator import Simulator

_REWARD_SCALE_RATIO = 2
"""Reward weights get a warning if their scale differs from the default's by this factor."""
_NEEDS = {
    "leave_shift": "changes the probability of leaving, which needs the session or retention task "
    "and a leave rule that draws at random, such as env.leave=probabilistic",
    "satisfaction": "changes when users come back, which needs the retention task",
}


def fit_notes(simulator: Simulator, settings: Any) -> list[str]:
    """Warn where what the fit found in the log contradicts these env settings."""
    report = simulator.report
    if report is None:
        return []
    notes = report.leak_notes() + report.stale_item_notes()
    choices = report.choices
    if choices and not choices.rate_is_stated:
        notes.append(
            f"The log has only positives, so its rate on random items is assumed to be "
            f"{choices.rate:g}. Compare policies by their order, not by their level."
        )
    if choices and choices.repeat_share > 0.1 and settings.repeats == "ignored":
        notes.append(
            f"{choices.repeat_share:.0%} of the log's later choices are repeats, and here an "
            "item that a user has seen lately gets no feedback. Consider env.repeats=fitted."
        )
    leaving = simulator.leave_model if getattr(settings, "leave", None) == "fitted" else None
    if leaving and not leaving.logged_requests and settings.slate_size != ROWS_PER_REQUEST:
        notes.append(
            f"The log has no requests, so the fitted leave rule is for slates of "
            f"{ROWS_PER_REQUEST}. With {settings.slate_size}, sessions have other numbers of items."
        )
    return notes


def repeat_rule_notes(
    n_items: int, candidate_counts: Tensor | None = None, most_shown: int = HISTORY
) -> list[str]:
    """Warn if a user's visible history can cover half of their candidates, or of the catalogue."""
    if candidate_counts is not None and candidate_counts.any():
        typical = int(candidate_counts[candidate_counts > 0].median())
        if typical <= 2 * min(HISTORY, most_shown):
            return [
                f"The median user has only {typical} candidates, and an item gets no feedback if "
                f"it is among a user's last {HISTORY}, or the session has shown it. That can "
                "matter more than the policy does. List more candidates, or set "
                "env.repeats=allowed if users do respond to an item again."
            ]
    if n_items > 2 * HISTORY:
        return []
    return [
        f"The catalogue has only {n_items} items, and an item gets no feedback if it is among a "
        f"user's last {HISTORY}, or the session has shown it. Simulated rates can therefore fall "
        "far below the log's. Set env.repeats=allowed if users do respond to an item again."
    ]


def short_catalogue_notes(n_items: int, most_shown: int) -> list[str]:
    """Warn if a session can show more items than there are."""
    if n_items >= most_shown:
        return []
    return [
        f"The catalogue has only {n_items} items, and a session can show {most_shown}. It pays for "
        "each only once, so late requests may earn nothing. Shorten the sessions, or set "
        "env.repeats=allowed if users do respond to an item again."
    ]


def reward_scale_notes(
    weights: Tensor, default: Tensor, base_rates: Tensor, too_large: str, too_small: str
) -> list[str]:
    """Warn if the L-reward is far from the scale that the leave and return rules assume."""
    logged = float(base_rates @ weights)
    usual = float(base_rates @ default)
    largest = float(weights.abs().sum())
    if abs(logged) >= _REWARD_SCALE_RATIO * usual > 0:
        cause = f"make the log's mean reward {logged:.3g}, against {usual:.3g} by default"
        effect = too_large if logged > 0 else too_small
    elif largest <= 1 / _REWARD_SCALE_RATIO:
        cause = f"keep every reward within {largest:.3g} of zero"
        effect = too_small
    else:
        return []
    return [
        f"env.reward_weights {cause}. {effect} Rescale them, or give them as an algorithm's "
        "`reward`, which changes only what it trains on."
    ]


def idle_notes(scenarios: ActiveScenarios, most_requests: int, is_one_request: bool) -> list[str]:
    """Warn of each scenario that leaves nothing to learn or to plan under these settings."""
    notes = []
    for label, scenario in scenarios.defining("why_idle"):
        reason = scenario.why_idle(most_requests)
        if is_one_request:
            reason = "An episode has one request, so no slate or feedback can matter later."
        if reason:
            notes.append(f"The scenario {label} has little or no effect here. {reason}")
    return notes


def unused_effect_notes(scenarios: ActiveScenarios, used: Collection[str]) -> list[str]:
    """Warn of each scenario's method that has no effect, given the methods that the env uses."""
    return [
        f"The scenario {label} {needs}. That part of it has no effect here."
        for method, needs in _NEEDS.items()
        if method not in used
        for label, _ in scenarios.defining(method)
    ]
