"""The search for the best playlist: one table of slates for everyone, by the request's number."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from kuaisim.envs.base import TaskEnv
from kuaisim.envs.listwise import ListwiseEnv, ListwiseSettings
from kuaisim.envs.paper import without_history
from kuaisim.envs.scenarios.base import Plan, TopicScenario
from kuaisim.envs.settings import TaskSettings
from kuaisim.policies.base import Situation
from kuaisim.policies.fixed_rankings import best_simulated
from kuaisim.policies.oracles import in_best_slots, kept_share
from kuaisim.policies.rehearsal import mean_return, rehearsal_env, sampled_rewards, true_rewards
from kuaisim.ranking.item_lists import repeated
from kuaisim.ranking.topk import best_items, first_unseen, preference, users_at_once
from kuaisim.simulator.observation import PADDING, REQUEST, USER

_PLANNED_USERS = 64
_HEATS, _FINALISTS, _FINAL = 1024, 4, 8192
"""Every table is played on a few episodes, and the best of them on many."""
_TOPICS, _PAIRED_TOPICS = 16, 3
_LIMITS = ((1, 1), (1, 2), (2, 1), (2, 2))
"""Some tables have at most so many items of a topic in any so many slates in a row."""
_SPARE_ROWS = 3


class Table(NamedTuple):
    rows: Tensor
    """(R, K) the slate of each request."""
    scores: Tensor
    """(N,) the order of any other items that a user needs."""
    skips_history: bool

    def slates(self, situation: Situation) -> Tensor:
        """The next rows stand in for an item that a user has just seen, or may not be shown."""
        observation, candidates = situation.observation, situation.candidates
        ahead = observation[:, REQUEST, None] + torch.arange(1 + _SPARE_ROWS)
        rows = self.rows[ahead % len(self.rows)]
        slates = rows[:, 0].clone()
        visible = observation if self.skips_history else without_history(observation)
        lacks = preference(slates, visible, candidates).any(1)
        if lacks.any():
            rest = best_items(self.scores, visible[lacks, USER], situation.depth, candidates)
            lists = torch.cat([rows[lacks].flatten(1), rest], 1)
            lists = lists.masked_fill(repeated(lists), PADDING)
            slates[lacks] = first_unseen(lists, visible[lacks], slates.shape[1], candidates)
        return slates


@torch.no_grad()
def best_playlist(env: TaskEnv) -> Table:
    """Play each of `candidate_tables` on the same episodes, and return the one that earns most."""
    tables = list(candidate_tables(env))
    for users, kept in ((_HEATS, _FINALISTS), (_FINAL, 1)):
        played = rehearsal_env(env, users)
        returns = torch.tensor([mean_return(played, table.slates) for table in tables])
        tables = [tables[place] for place in returns.argsort(descending=True, stable=True)[:kept]]
    return tables[0]


def candidate_tables(env: TaskEnv) -> Iterator[Table]:
    """Yield `best_fixed`'s ranking, greedy and planned tables, and tables by topic."""
    scores, skips = best_simulated(env)
    yield _table_of(env, scores, skips)
    users, rewards, _ = sampled_rewards(env)
    # An item earns nothing from those who may not be shown it.
    means = rewards.mean(0) * _allowed_shares(env, users[:_PLANNED_USERS])
    yield _planned_table(env, means, plans=False)
    if any(env.scenarios.defining("planner")):
        planned = _planned_table(env, means, plans=True)
        # A stand-in for a seen item can spoil the plan, and cost more than the item's slot.
        yield from (planned, planned._replace(skips_history=False))
    scenarios = env.scenarios.scenarios.values()
    by_topic = {
        each.options.attribute: each for each in scenarios if isinstance(each, TopicScenario)
    }
    for scenario in by_topic.values():
        for most, window in _LIMITS:
            yield _limited_table(env, means, scenario.topics, most, window)
        is_in = scenario.topics == torch.arange(scenario.n_topics)[:, None]
        # A topic is as good as the items that fill a session's first slates.
        depth = min(4 * env.settings.slate_size, len(means))
        merits = (means.where(is_in, 0)).topk(depth).values.sum(1)
        order = merits.argsort(descending=True, stable=True)[:_TOPICS]
        groups = [*order.split(1), *map(torch.stack, combinations(order[:_PAIRED_TOPICS], 2))]
        for topics in groups:
            yield _table_of(env, means + is_in[topics].any(0) * (means.max() - means.min()), True)


def _allowed_shares(env: TaskEnv, users: Tensor) -> Tensor:
    """Return the (N,) shares of these users who may be shown each item."""
    if env.candidates is None:
        return torch.ones(env.simulator.n_items)
    items = torch.arange(env.simulator.n_items).expand(len(users), -1)
    return env.candidates.allows(users, items).float().mean(0)


def _limited_table(env: TaskEnv, means: Tensor, topics: Tensor, most: int, window: int) -> Table:
    """Fill each slot with the best unused item whose topic is within the limit, if there is one."""
    size, order, n_topics = env.settings.slate_size, topics[:0], int(topics.max()) + 1
    penalty = 2 * means.abs().max()
    for slot in range(size * min(env.most_requests, len(means) // size)):
        start = slot - slot % size
        counts = topics[order[max(0, start - (window - 1) * size) :]].bincount(minlength=n_topics)
        values = means * kept_share(env, order[None, start:]) - penalty * (counts >= most)[topics]
        order = torch.cat([order, values.flatten().index_fill(0, order, -torch.inf).argmax()[None]])
    return Table(in_best_slots(env, order.view(-1, size)), means, True)


def _table_of(env: TaskEnv, scores: Tensor, skips_history: bool) -> Table:
    size = env.settings.slate_size
    count = min(env.most_requests, len(scores) // size) if skips_history else 1
    order = scores.argsort(descending=True, stable=True)[: count * size]
    return Table(in_best_slots(env, order.view(count, size)), scores, skips_history)


def _planned_table(env: TaskEnv, means: Tensor, plans: bool) -> Table:
    """Fill each slot with the best item on average over some users, who are then shown the slate.

    These few users only say how the rewards change. The `means` at the start are of many more.
    """
    shared = {name: getattr(env.settings, name) for name in TaskSettings.model_fields}
    weights = dict(zip(env.simulator.behaviours, env.reward_weights.tolist(), strict=True))
    shared["reward_weights"] = env.settings.reward_weights or weights
    settings = ListwiseSettings.model_construct(**shared, requests=env.most_requests)
    count = min(_PLANNED_USERS, users_at_once(len(means)))
    # In the listwise task, nobody leaves before the last request, unless a scenario ends it.
    sample = rehearsal_env(env, count, ListwiseEnv, settings)
    everyone, skips_history = torch.arange(count), env.settings.repeats != "allowed"
    users = sample.cohort.observation[:, USER].long()
    shares = _allowed_shares(env, users)
    errors = means - shares * true_rewards(sample, everyone)[0].mean(0)
    is_used, rows = torch.zeros(len(means), dtype=torch.bool), []
    while sample.active.any() and (~is_used).sum() >= settings.slate_size:
        rewards, clicks = (shares * part for part in true_rewards(sample, everyone))
        slate = torch.zeros(1, 0, dtype=torch.int64)
        for _ in range(settings.slate_size):
            values = (rewards + errors) * kept_share(env, slate)
            if plans:
                plan = Plan(users, clicks, values, slate.expand(count, -1))
                values = sample.scenarios.planned_values(sample.scenarios.states, plan)
            best = values[sample.active].mean(0).masked_fill(is_used, -torch.inf).argmax()
            slate, is_used[best] = torch.cat([slate, best.view(1, 1)], 1), True
        is_used &= skips_history
        rows.append(in_best_slots(env, slate))
        sample.step(rows[-1].expand(count, -1))
    return Table(torch.cat(rows), means, skips_history)
