"""Decides whose knowledge of the test rows the judge may trust, and who may have seen them."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from kuaisim.core.statistics import (
    Estimate,
    standard_error,
)
from kuaisim.evaluation.evaluate import evaluation_env
from kuaisim.evaluation.held_out import HeldOut, HeldOutRows
from kuaisim.evaluation.judge import JudgedLift, JudgedRewards, with_gains_only
from kuaisim.evaluation.row_scores import Pairs, policy_scores
from kuaisim.evaluation.simulation import Episodes, SimulatedPair
from kuaisim.policies.base import Policy
from kuaisim.policies.baselines import Baseline
from kuaisim.simulator.simulator import Simulator

_CLEAR = 2.5
"""A ranker knows more than the simulator if its weight is this many standard deviations."""


def judged_lift(
    pair: SimulatedPair,
    rows: HeldOutRows | None,
    env_settings: dict[str, Any],
    test_rows_unseen: bool,
) -> tuple[JudgedLift, Estimate | None, list[str]]:
    """Return the judged lift, and any suspects of a leak, after the lift if they are trusted."""
    env, policies = pair.a.env, [pair.a.policy, pair.b.policy]
    settings = env_settings | {"scenario": None}
    gains_only = with_gains_only(settings)
    # The weights scale gains, and the retention task's metric is no sum of those.
    if rows is None or gains_only is None or env.tier == "retention":
        return JudgedLift(pair), None, []
    ranked = rows.ranked(policies)
    if ranked is None:
        return JudgedLift(pair), None, []
    may_know = [not learned_from(policy, env.simulator) for policy in policies]

    def scores(ranker: int, pairs: Pairs) -> torch.Tensor:
        if not may_know[ranker]:
            return torch.zeros(len(pairs.users))
        return policy_scores(policies[ranker], env.simulator, env.name, settings, pairs)

    rankers = [partial(scores, ranker) for ranker in range(2)]
    gains = evaluation_env(policies[0], env.simulator, env.name, users=2, **gains_only).env
    rewards = JudgedRewards(gains, [pair.a.rollout, pair.b.rollout], rankers)
    weights = ranked.weights(may_know)
    trusting, suspects = JudgedLift(pair, rewards, weights), []
    # One ranker's leak can raise the other's weight too, so the clearest suspect goes first.
    for ranker in sorted(range(2), key=weights.clarity, reverse=True):
        if weights.clarity(ranker) > _CLEAR and not _is_cleared(
            policies[ranker], rows, test_rows_unseen
        ):
            may_know[ranker] = False
            suspects.append("AB"[ranker])
            weights = ranked.weights(may_know)
    if not suspects:
        return trusting, None, []
    return JudgedLift(pair, rewards, weights), trusting.among(), sorted(suspects)


def _is_cleared(policy: Policy, rows: HeldOutRows | None, test_rows_unseen: bool) -> bool:
    is_trusted = test_rows_unseen or isinstance(policy, Baseline)
    return is_trusted or rows is None or rows.shows_no_leak(policy)


def far_above_simulator(
    sides: Mapping[str, Episodes],
    held_out: HeldOut,
    rows: HeldOutRows | None,
    test_rows_unseen: bool,
) -> Iterator[str]:
    """Find the suspects that the judge misses, as it does where it has no weights."""
    if held_out.logged is None:
        return
    for name, side in sides.items():
        lead = held_out.logged.above_simulator[name.lower()]
        is_far = lead["mean"] > _CLEAR * standard_error(lead)
        is_own = not learned_from(side.policy, side.env.simulator)
        if is_far and is_own and not _is_cleared(side.policy, rows, test_rows_unseen):
            yield name


def leak_warning(name: str) -> str:
    return (
        f"{name} may have been trained on the test rows: it predicts them better than the "
        "simulator can explain. So its scores on those rows confirm nothing. Train it on "
        "`training_rows()`, or give --test-rows-unseen if it never saw them."
    )


def learned_from(policy: Policy, simulator: Simulator) -> bool:
    """Return whether all that it knows is from the simulator, which has seen the test rows."""
    is_trained_here = policy.origin.get("simulator_checksum") == simulator.checksum
    return is_trained_here or policy.reads_hidden_state or policy.made_from == "response_model"
