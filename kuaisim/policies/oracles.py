"""The slates of the policies that read the simulator's true probabilities."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kuaisim.envs.base import TaskEnv
from kuaisim.envs.paper import without_history
from kuaisim.envs.rewards import expected_rewards
from kuaisim.envs.scenarios.base import Plan
from kuaisim.envs.users import FittedRepeats, position_shifts
from kuaisim.policies.base import Situation
from kuaisim.ranking.item_lists import repeated
from kuaisim.ranking.seen import seen_items
from kuaisim.ranking.topk import top_unseen, users_at_once
from kuaisim.simulator.observation import USER
from kuaisim.simulator.response import select

_SHORTLIST = 32
"""The myopic oracle chooses among this many more items than a slate holds."""


def current_rewards(env: TaskEnv, situation: Situation) -> tuple[Tensor, Tensor]:
    """Return `expected_rewards` of all N items for the users asked about, with repeats."""
    observation, places, rule = situation.observation, situation.asked, env.settings.repeats
    now = (
        observation[:, USER].long(),
        select(env.cohort.state, places),
        env.scenarios.select(places),
    )
    as_new, seen = expected_rewards(env, *now), seen_items(observation).long()
    if rule == "allowed":
        return as_new
    again = [torch.zeros(seen.shape)] * 2
    if rule == "fitted":
        shifts, responds = FittedRepeats(env.simulator)(observation, seen)
        again = [part * responds for part in expected_rewards(env, *now, seen.clamp_min(0), shifts)]
    columns = seen.where((seen >= 0) & ~repeated(seen), env.simulator.n_items)
    rewards, clicks = (
        pad(new, (0, 1)).scatter_(1, columns, old)[:, :-1]
        for new, old in zip(as_new, again, strict=True)
    )
    return rewards, clicks


def oracle_slates(env: TaskEnv, situation: Situation, plans: bool) -> Tensor:
    """Return the slates of highest expected reward, or those that the planners choose."""
    choose = _planned_slates if plans and any(env.scenarios.defining("planner")) else _best_slates
    groups = situation.asked.split(users_at_once(env.simulator.n_items))
    slates = torch.cat([choose(env, situation.only(group)) for group in groups])
    return _in_best_slots(env, slates) if env.settings.positions == "fitted" else slates


def _planned_slates(env: TaskEnv, situation: Situation) -> Tensor:
    observation, states = situation.observation, env.scenarios.select(situation.asked)
    users, (rewards, clicks) = observation[:, USER].long(), current_rewards(env, situation)
    if env.settings.repeats != "ignored":
        observation = without_history(observation)
    chosen = torch.zeros(len(users), 0, dtype=torch.int64)
    for _ in range(env.settings.slate_size):
        values = env.scenarios.planned_values(states, Plan(users, clicks, rewards, chosen))
        chosen = torch.cat([chosen, top_unseen(values, observation, 1, env.candidates, chosen)], 1)
    return chosen


def _best_slates(env: TaskEnv, situation: Situation) -> Tensor:
    size, rho, candidates = env.settings.slate_size, env.settings.rho, env.candidates
    observation, rewards = situation.observation, current_rewards(env, situation)[0]
    # Under the paper preset, the penalty on similar items is too small to change a choice.
    if not rho or size == 1 or env.settings.preset == "paper":
        return top_unseen(rewards, without_history(observation), size, candidates)
    count = min(size + _SHORTLIST, env.simulator.n_items)
    items = top_unseen(rewards, without_history(observation), count, candidates)
    rewards, vectors = rewards.gather(1, items), env.simulator.similarity[items]
    allowed = None if candidates is None else candidates.allows(observation[:, USER], items)
    penalties = vectors @ vectors.mT * (rho / (size - 1))
    return items.gather(1, _best_subsets(rewards, penalties, allowed, size))


def _best_subsets(rewards: Tensor, penalties: Tensor, allowed: Tensor | None, size: int) -> Tensor:
    """Choose (B, size) of M items, which come best first, for the highest sum of rewards.

    An item loses the share of its reward that its (B, M, M) `penalties` with the others add up to,
    if that is positive. Starting from the first items, each slot in turn gets the best replacement.
    """
    penalties = penalties * (1 - torch.eye(rewards.shape[1]))
    chosen, users = torch.arange(size).repeat(len(rewards), 1), torch.arange(len(rewards))
    for slot in reversed(range(size)):
        others = torch.cat([chosen[:, :slot], chosen[:, slot + 1 :]], 1)
        with_others = penalties[users[:, None], others]
        among_others = with_others.sum(1).gather(1, others)
        kept = 1 - (among_others[..., None] + with_others).clamp_min(0)
        values = (rewards.gather(1, others)[..., None] * kept).sum(1)
        values += rewards * (1 - with_others.sum(1).clamp_min(0))
        if allowed is not None:
            values = values.where(allowed, torch.finfo(values.dtype).min)
        chosen[:, slot] = values.scatter(1, others, -torch.inf).argmax(1)
    return chosen.sort().values


def _in_best_slots(env: TaskEnv, slates: Tensor) -> Tensor:
    """Move the first item of each slate to the slot that gets the most reward, and so on."""
    shifts = position_shifts(env.simulator, env.settings.slate_size, env.settings.context)
    rates = (env.simulator.catalogue.base_rates.logit() + shifts).sigmoid()
    return slates[:, (rates @ env.reward_weights).argsort(descending=True, stable=True).argsort()]
