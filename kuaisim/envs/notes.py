"""Warnings about settings under which one of an env's assumptions fails."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from kuaisim.envs.scenarios.active import ActiveScenarios
from kuaisim.simulator.leaving import ROWS_PER_REQUEST
from kuaisim.simulator.observation import HISTORY
from kuaisim.simulator.simulator import Simulator

_REWARD_SCALE_RATIO = 2
"""Reward weights get a warning if their scale differs from the default's by this factor."""
_FEW_CONTEXT_ROWS = 100
_NEEDS = {
    "leave_shift": "changes the probability of leaving, which needs the session or retention task "
    "and a leave rule that draws at random, such as env.leave=probabilistic",
    "satisfaction": "changes when users come back, which needs the retention task",
}


def simulator_notes(simulator: Simulator, settings: Any) -> list[str]:
    """Warn where the simulator cannot be trusted under these env settings."""
    notes = _context_notes(simulator, settings.context)
    return notes + simulator.source_notes() + _fit_notes(simulator, settings)


def _context_notes(simulator: Simulator, context: Mapping[str, object] | None) -> list[str]:
    """Warn of each value in this context whose effect was fitted on few rows, or none."""
    if simulator.histories.contexts is None or simulator.log is None:
        return []
    log, contexts = simulator.log, simulator.catalogue.contexts
    rows = log.dataset.rows.contexts
    assert rows is not None
    counts = (rows[log.split.train] == contexts.codes_of(context or {})).sum(0).tolist()
    return [
        f"Only {count} training rows have this context's {name}, so its effect on the "
        "simulated rates is mostly unknown."
        for name, count in zip(contexts.values, counts, strict=True)
        if count < _FEW_CONTEXT_ROWS
    ]


def _fit_notes(simulator: Simulator, settings: Any) -> list[str]:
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
    n_items: int,
    candidate_counts: Tensor | None = None,
    in_session: int = 0,
    is_listwise: bool = False,
    is_cold_start: bool = False,
) -> list[str]:
    """Warn if the items that a user has seen can be half of those that they may be shown.

    `in_session` is the most items that a session shows, or 0 if that is not known.
    """
    most_shown = in_session if is_listwise else HISTORY
    if candidate_counts is not None and candidate_counts.any():
        typical = int(candidate_counts[candidate_counts > 0].median())
        if typical <= 2 * min(HISTORY, most_shown):
            return [
                f"The median user has only {typical} candidates, and an item gets no feedback if "
                f"it is among a user's last {HISTORY}, or the session has shown it. That can "
                "matter more than the policy does. List more candidates, or set "
                "env.repeats=allowed if users do respond to an item again."
            ]
    # A cold start's history holds only what the episode has shown.
    has_room = is_cold_start and candidate_counts is None and n_items > 2 * most_shown
    if n_items <= 2 * HISTORY and not has_room:
        return [
            f"The catalogue has only {n_items} items, and an item gets no feedback if it is among "
            f"a user's last {HISTORY}, or the session has shown it. Simulated rates can therefore "
            "fall far below the log's. Set env.repeats=allowed if users do respond to an item "
            "again."
        ]
    if n_items >= in_session:
        return []
    return [
        f"The catalogue has only {n_items} items, and a session can show {in_session}. It pays for "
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


def scenario_notes(
    scenarios: ActiveScenarios, settings: Any, rules: Mapping[str, Any], most_requests: int
) -> list[str]:
    """Warn of each scenario, or part of one, that has no effect under these settings and rules."""
    notes = []
    for label, scenario in scenarios.defining("why_idle"):
        reason = scenario.why_idle(most_requests)
        if most_requests * getattr(settings, "sessions", 1) == 1:
            reason = "An episode has one request, so no slate or feedback can matter later."
        if reason:
            notes.append(f"The scenario {label} has little or no effect here. {reason}")
    is_heeded = {
        "leave_shift": "leave" in rules and rules["leave"].uses_noise,
        "satisfaction": "returns" in rules,
    }
    return notes + [
        f"The scenario {label} {needs}. That part of it has no effect here."
        for method, needs in _NEEDS.items()
        if not is_heeded[method]
        for label, _ in scenarios.defining(method)
    ]
