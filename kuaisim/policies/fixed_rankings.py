"""The rankings that `popular`, `best_rate` and `best_fixed` show to everyone."""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from kuaisim.core.seeding import derive_seed, generator
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.paper import without_history
from kuaisim.policies.base import Situation
from kuaisim.policies.rehearsal import play, prior_rewards, rehearsal_env
from kuaisim.ranking.item_lists import within
from kuaisim.ranking.seen import most_seen
from kuaisim.ranking.topk import best_items, first_unseen, users_at_once
from kuaisim.simulator.observation import PADDING, USER

_AVERAGED_SCORES, _FEWEST_AVERAGED_USERS = 2**23, 64
"""Expected rewards are averaged over a sample of users of about this many user-item pairs."""
_SEARCH_USERS = 512
_HEAD = 128
"""The search orders this many items, which is more than a default session can reach."""
_SPREADS = (0.0, 0.3, 1.0, 4.0)
_ROUNDS, _STEPS_PER_ROUND, _PATIENCE, _STEP_SIZE = 8, 2, 2, 0.3


class Ranking(NamedTuple):
    scores: Tensor
    """(N,) each item's score."""
    skips_history: bool


def most_shown(env: TaskEnv) -> Ranking:
    return Ranking(env.simulator.catalogue.item_counts, env.settings.skips_history)


def best_logged(env: TaskEnv) -> Ranking:
    catalogue = env.simulator.catalogue
    rewards = catalogue.item_rates @ env.reward_weights
    if catalogue.item_amounts is not None:
        rewards = rewards + catalogue.item_amounts @ env.amount_weights
    return Ranking(rewards, env.settings.skips_history)


@torch.no_grad()
def best_simulated(env: TaskEnv) -> Ranking:
    return _Search(env).best()


class _PlayedRanking(NamedTuple):
    value: float
    """The task's primary metric."""
    head: Tensor
    """The first items, in order. The others follow in the order of `scores`."""
    scores: Tensor
    spread: float
    skips_history: bool


class _Search:
    """Finds the best ranking by playing rankings, on episodes that no evaluation has.

    Ranking by expected reward is not enough. Similar items can lower each other's rewards, and what
    is shown can change the user, as under a scenario or the paper preset.
    """

    def __init__(self, env: TaskEnv) -> None:
        self._env = rehearsal_env(env, _SEARCH_USERS)
        self._generator = generator(0, "best_fixed")

    def best(self) -> Ranking:
        """Play the obvious rankings, and then improve the winner by an evolution strategy."""
        env = self._env
        expected, logged = self._mean_rewards(), best_logged(env).scores
        starts = [(expected, spread) for spread in _SPREADS]
        starts += [(logged, 0.0), (most_shown(env).scores.float(), 0.0)]
        skips = [True] if env.settings.repeats == "ignored" else [True, False]
        played = (self._played(*start, skip) for start, skip in product(starts, skips))
        best = max(played, key=lambda ranking: ranking.value)

        blend = _standardised(expected) + _standardised(logged)
        items = self._best_allowed(blend, _HEAD)
        weights, misses = _standardised(blend[items]), 0
        for number in range(_ROUNDS):
            for step in range(_STEPS_PER_ROUND):
                seed = derive_seed(0, "best_fixed", number, step)
                weights += _STEP_SIZE * self._gradient(items, weights, blend, best, seed)
            head = items[_spread_out(weights, env.simulator.similarity[items], best.spread)]
            value = self._value(head, blend, best.skips_history)
            if value > best.value:
                best, misses = best._replace(value=value, head=head, scores=blend), 0
            else:
                misses += 1
            if misses == _PATIENCE:
                break
        return Ranking(_with_head(best.scores, best.head), best.skips_history)

    def _mean_rewards(self) -> Tensor:
        """Return the (N,) expected rewards as an episode starts, averaged over the users."""
        env, simulator, eligible = self._env, self._env.simulator, self._env.cohort.eligible
        users = eligible[torch.randperm(len(eligible), generator=self._generator)]
        users = users[: max(_FEWEST_AVERAGED_USERS, _AVERAGED_SCORES // simulator.n_items)]
        total = torch.zeros(simulator.n_items)
        for group in users.split(users_at_once(simulator.n_items)):
            total += prior_rewards(env, group)[0].sum(0)
        return total / len(users)

    def _best_allowed(self, scores: Tensor, count: int) -> Tensor:
        """Return the best items that are among somebody's candidates, best first."""
        items, candidates = torch.arange(len(scores)), self._env.candidates
        if candidates is not None:
            items = candidates.best(
                self._env.cohort.eligible[:_SEARCH_USERS], scores, count
            ).unique()
            items = items[items >= 0]
        return items[scores[items].argsort(descending=True, stable=True)[:count]]

    def _played(self, scores: Tensor, spread: float, skips_history: bool) -> _PlayedRanking:
        items = self._best_allowed(scores, 3 * _HEAD)
        head = items[_spread_out(scores[items], self._env.simulator.similarity[items], spread)]
        return _PlayedRanking(
            self._value(head, scores, skips_history), head, scores, spread, skips_history
        )

    def _value(self, head: Tensor, scores: Tensor, skips_history: bool) -> float:
        """Every ranking is valued on the same episodes, so their differences are precise."""
        heads, seed = head.expand(_SEARCH_USERS, -1), derive_seed(0, "best_fixed")
        return float(self._play(heads, scores, skips_history, seed).mean())

    def _gradient(
        self, items: Tensor, weights: Tensor, scores: Tensor, like: _PlayedRanking, seed: int
    ) -> Tensor:
        """Play each episode under two opposite changes of the weights. Return each t-statistic."""
        noise = torch.randn(_SEARCH_USERS, len(items), generator=self._generator)
        ahead, behind = (
            self._play(items[changed.argsort(descending=True)], scores, like.skips_history, seed)
            for changed in (weights + noise, weights - noise)
        )
        return normalize(ahead - behind, dim=0) @ noise

    def _play(self, heads: Tensor, scores: Tensor, skips_history: bool, seed: int) -> Tensor:
        """Return each episode's (B,) result, where its user gets their row of (B, L) `heads`."""
        env, size = self._env, self._env.settings.slate_size
        observation = env.reset(seed % 2**31)
        depth = most_seen(env.with_session(observation)) + size
        lists = heads[:, :depth]
        if env.candidates is not None or depth > heads.shape[1]:
            rest = best_items(scores, observation[:, USER], depth, env.candidates)
            lists = torch.cat([heads, rest.masked_fill(within(rest, heads), PADDING)], 1)

        def choose(situation: Situation) -> Tensor:
            seen = situation.observation
            visible = seen if skips_history else without_history(seen)
            return first_unseen(lists[situation.asked], visible, size, env.candidates)

        totals, requests = torch.zeros(env.users), torch.zeros(env.users)
        for rewards, rows in play(env, observation, choose):
            totals += rewards
            requests[rows] += 1
        return totals / requests if env.tier == "request" else totals


def _standardised(values: Tensor) -> Tensor:
    return (values - values.mean()) / values.std(correction=0).clamp_min(1e-12)


def _spread_out(scores: Tensor, vectors: Tensor, spread: float) -> Tensor:
    """Order the first `_HEAD` items by maximal marginal relevance, so that neighbours differ."""
    if not spread:
        return scores.argsort(descending=True, stable=True)[:_HEAD]
    left, similarity, order = _standardised(scores), torch.zeros(len(scores)), []
    for _ in range(min(_HEAD, len(scores))):
        order.append(int((left - spread * similarity).argmax()))
        left[order[-1]] = -torch.inf
        similarity = 0.9 * similarity + vectors @ vectors[order[-1]]
    return torch.tensor(order)


def _with_head(scores: Tensor, head: Tensor) -> Tensor:
    """Return (N,) scores that rank `head` first, and keep the other items in their order."""
    values, order = _standardised(scores).sort(descending=True, stable=True)
    values[: len(head)] += 1e-4 * torch.arange(len(head), 0, -1)  # This breaks ties.
    order = torch.cat([head, order[~torch.isin(order, head)]])
    return torch.empty_like(values).index_copy_(0, order, values)
