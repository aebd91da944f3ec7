"""The slates of the policies that read the simulator's true probabilities."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kuaisim.envs.base import TaskEnv
from kuaisim.envs.paper import without_history
from kuaisim.envs.rewards import expected_rewards
from kuaisim.envs.scenarios.active import States
from kuaisim.envs.scenarios.base import Plan
from kuaisim.envs.users import FittedRepeats, position_shifts
from kuaisim.policies.base import Situation
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.item_lists import repeated, within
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
    slates = []
    for group in situation.asked.split(users_at_once(env.simulator.n_items)):
        part = situation.only(group)
        states = env.scenarios.select(group) if plans else None
        slates.append(chosen_slates(env, part, *current_rewards(env, part), states))
    return torch.cat(slates)


def chosen_slates(
    env: TaskEnv, situation: Situation, rewards: Tensor, clicks: Tensor, states: States | None
) -> Tensor:
    """Choose by (R, N) expected rewards and clicks. Given the scenarios' states, it plans."""
    observation, candidates = situation.observation, situation.candidates
    if env.settings.repeats != "ignored":
        observation = without_history(observation)
    if states is None or not any(env.scenarios.defining("planner")):
        slates = _best_slates(env, observation, rewards, candidates)
    else:
        slates = torch.zeros(len(rewards), 0, dtype=torch.int64)
        for _ in range(env.settings.slate_size):
            plan = Plan(situation.users, clicks, rewards * kept_share(env, slates), slates)
            values = env.scenarios.planned_values(states, plan)
            slates = torch.cat([slates, top_unseen(values, observation, 1, candidates, slates)], 1)
    return in_best_slots(env, slates)


def kept_share(env: TaskEnv, chosen: Tensor) -> Tensor:
    """Return the (B, N) share of each item's reward that is left beside (B, k) chosen items.

    A similar item is skipped more often, and makes the user skip the others about as much.
    """
    settings, vectors = env.settings, env.simulator.similarity
    if not (settings.rho and chosen.shape[1]) or settings.preset == "paper":
        return torch.ones(())
    weight = 2 * settings.rho / (settings.slate_size - 1)
    return (-weight * vectors[chosen].sum(1) @ vectors.T).clamp_(-1, 0).add_(1)


def _best_slates(
    env: TaskEnv, observation: Tensor, rewards: Tensor, candidates: Candidates | None
) -> Tensor:
    size, rho = env.settings.slate_size, env.settings.rho
    # Under the paper preset, the penalty on similar items is too small to change a choice.
    if not rho or size == 1 or env.settings.preset == "paper":
        return top_unseen(rewards, observation, size, candidates)
    count = min(size + _SHORTLIST, env.simulator.n_items)
    items = top_unseen(rewards, observation, count, candidates)
    rewards, vectors = rewards.gather(1, items), env.simulator.similarity[items]
    allowed = ~within(items, seen_items(observation))
    if candidates is not None:
        allowed &= candidates.allows(observation[:, USER], items)
    penalties = vectors @ vectors.mT * (rho / (size - 1))
    return items.gather(1, _best_subsets(rewards, penalties, allowed, size))


def _best_subsets(rewards: Tensor, penalties: Tensor, allowed: Tensor, size: int) -> Tensor:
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
        values = values.where(allowed, torch.finfo(values.dtype).min)
        chosen[:, slot] = values.scatter(1, others, -torch.inf).argmax(1)
    return chosen.sort().values


def in_best_slots(env: TaskEnv, slates: Tensor) -> Tensor:
    """Move the first item of each slate to the slot that gets the most reward, and so on."""
    if env.settings.positions != "fitted":
        return slates
    shifts = position_shifts(env.simulator, env.settings.slate_size, env.settings.context)
    rates = (env.simulator.catalogue.base_rates.logit() + shifts).sigmoid()
    return slates[:, (rates @ env.reward_weights).argsort(descending=True, stable=True).argsort()]
