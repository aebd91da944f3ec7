"""The slates of the policies that read the simulator's true probabilities."""

import torch
from torch import Tensor

from kuaisim.envs.base import TaskEnv
from kuaisim.envs.observation import USER
from kuaisim.envs.scenarios.active import States
from kuaisim.envs.scenarios.base import Plan
from kuaisim.envs.topk import top_unseen
from kuaisim.simulator.response import State, select

_GROUP_SCORES = 2**19
"""A policy that scores every item takes users in groups of about this many user-item pairs."""


def group_size(env: TaskEnv) -> int:
    return max(1, _GROUP_SCORES // env.simulator.n_items)


def expected_rewards(
    env: TaskEnv, users: Tensor, state: State, scenario_states: States, slates: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the (B, K) expected rewards, and the probabilities of the primary behaviour.

    With no `slates`, they are those of all N items.
    """
    catalogue, amounts = env.simulator.catalogue, env.simulator.amount_model
    primary = catalogue.behaviours.primary_index
    needed = max([*env.reward_weights.nonzero()[:, 0].tolist(), primary]) + 1
    if amounts is not None:
        needed = max(needed, amounts.behaviours_needed(env.amount_weights))
    items = torch.arange(catalogue.n_items).expand(len(users), -1) if slates is None else slates
    shifts = env.scenarios.logit_shifts(scenario_states, users, items, needed)
    probabilities = env.cohort.responses.probabilities(state, users, slates, needed, shifts)
    rewards = (probabilities * env.reward_weights[:needed]).sum(-1)
    if amounts is not None and env.amount_weights.any():
        weights, context = env.amount_weights, env.cohort.context
        rewards += amounts.expected(weights, users, slates, probabilities, context)
    return rewards, probabilities[..., primary]


def oracle_slates(env: TaskEnv, observation: Tensor, plans: bool) -> Tensor:
    """Return the (B, K) slates of highest expected reward, or those that the planners choose."""
    size, scenarios = env.settings.slate_size, env.scenarios
    slates = torch.zeros(env.users, size, dtype=torch.int64)
    plans = plans and any(scenarios.defining("planner"))
    # In a scenario most steps have few users left. Without one, smaller groups could round
    # differently, and change a stored result.
    served = env.active.nonzero()[:, 0] if scenarios.scenarios else torch.arange(env.users)
    for rows in served.split(group_size(env)):
        seen, users = observation[rows], observation[rows, USER].long()
        states = scenarios.select(rows)
        rewards, clicks = expected_rewards(env, users, select(env.cohort.state, rows), states)
        if not plans:
            slates[rows] = top_unseen(rewards, seen, size, env.candidates)
            continue
        for slot in range(size):
            chosen = slates[rows, :slot]
            values = scenarios.planned_values(states, Plan(users, clicks, rewards, chosen))
            slates[rows, slot] = top_unseen(values, seen, 1, env.candidates, chosen)[:, 0]
    return slates
