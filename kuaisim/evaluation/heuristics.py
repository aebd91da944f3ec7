"""The heuristic baselines of every leaderboard. None learns, and all skip the visible history."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kuaisim.envs.base import TaskEnv
from kuaisim.envs.dynamics.rng import Purpose
from kuaisim.envs.observation import HISTORY, ITEMS, PADDING, USER
from kuaisim.envs.topk import top_unseen

REVISIONS: dict[str, int] = {}
"""The revisions above 1, by name. Raise one when a change to the code alters that policy."""
_ORACLE_SCORES = 2**19
"""The oracle takes users in groups of about this many user-item pairs."""


def random(env: TaskEnv, observation: Tensor) -> Tensor:
    """Draw distinct unseen items uniformly."""
    size, seen, candidates = env.settings.slate_size, observation[:, ITEMS].long(), env.candidates
    if candidates is None:
        n_items, noise = env.simulator.n_items, env.cohort.noise(Purpose.POLICY, size).double()
        slates = _draw_distinct(noise, torch.full((len(seen), 1), n_items), seen)
        return slates.where(slates >= 0, (noise * n_items).long())
    users, noise = observation[:, USER], env.cohort.noise(Purpose.POLICY, 2 * size).double()
    counts = candidates.counts(users)[:, None]
    unseen = _draw_distinct(noise[:, :size], counts, candidates.positions(users, seen))
    spare = _draw_distinct(noise[:, size:], counts, torch.full_like(counts, PADDING))
    return candidates.choose(observation, candidates.at(users, torch.cat([unseen, spare], 1)), size)


def popular(env: TaskEnv, observation: Tensor) -> Tensor:
    """Show the items that were shown most in the training days."""
    return _first_unseen(env.simulator.catalogue.item_counts, env, observation)


def best_rate(env: TaskEnv, observation: Tensor) -> Tensor:
    """Show the items with the highest smoothed reward in the training days."""
    return _first_unseen(env.simulator.catalogue.item_rates @ env.reward_weights, env, observation)


def myopic_oracle(env: TaskEnv, observation: Tensor) -> Tensor:
    """Show the items of highest expected reward under the response model.

    This is not an upper bound: it ignores the similarity penalty, and how a slate changes the user.
    """
    needed = int(env.reward_weights.nonzero().max()) + 1
    group = max(1, _ORACLE_SCORES // env.simulator.n_items)
    slates, size = [], env.settings.slate_size
    for first in range(0, env.users, group):
        rows = slice(first, first + group)
        probabilities = env.cohort.probabilities(None, needed, rows)
        rewards = (probabilities * env.reward_weights[:needed]).sum(-1)
        slates.append(top_unseen(rewards, observation[rows], size, env.candidates))
    return torch.cat(slates)


def random_weights(env: TaskEnv, observation: Tensor) -> Tensor:
    """Draw new uniform fusion weights at each request."""
    return 2 * env.cohort.noise(Purpose.POLICY, len(env.simulator.behaviours)) - 1


def uniform(env: TaskEnv, observation: Tensor) -> Tensor:
    """Give every behaviour the same fusion weight."""
    return torch.ones(env.users, len(env.simulator.behaviours))


def click_only(env: TaskEnv, observation: Tensor) -> Tensor:
    """Rank by the platform ranker's score of the primary behaviour alone."""
    behaviours = env.simulator.catalogue.behaviours
    return behaviours.weights({behaviours.primary: 1}).expand(env.users, -1)


@dataclass(frozen=True)
class Heuristics:
    """A task's heuristic baselines. Each returns the task's default kind of action."""

    policies: dict[str, Callable[[TaskEnv, Tensor], Tensor]]
    baselines: tuple[str, ...]
    """The policies against which a leaderboard shows paired differences."""
    gap: tuple[str, str] | None
    """The policies that define 0% and 100% of a leaderboard's "gap closed"."""

    def act(self, name: str, env: TaskEnv, observation: Tensor) -> Tensor:
        return self.policies[name](env, env.for_ranking(observation))


_FOR_SLATES = Heuristics(
    {policy.__name__: policy for policy in (random, popular, best_rate, myopic_oracle)},
    baselines=("best_rate",),
    gap=("random", "myopic_oracle"),
)
_FOR_WEIGHTS = Heuristics(
    {"random": random_weights, "uniform": uniform, "click_only": click_only},
    baselines=("uniform", "click_only"),
    gap=None,
)
HEURISTICS = {"listwise": _FOR_SLATES, "session": _FOR_SLATES, "retention": _FOR_WEIGHTS}
HEURISTIC_NAMES = frozenset({*_FOR_SLATES.policies, *_FOR_WEIGHTS.policies})


def _draw_distinct(noise: Tensor, counts: Tensor, excluded: Tensor) -> Tensor:
    """Turn (B, K) noise into distinct numbers below (B, 1) `counts`, or -1 when none is left."""
    padding, excluded = 2**40, excluded.sort().values
    repeated = excluded.diff(prepend=torch.full_like(excluded[:, :1], PADDING)) == 0
    excluded = excluded.masked_fill(repeated, padding)
    drawn = []
    for uniform in noise.split(1, 1):
        excluded = excluded.sort().values
        rank = (uniform * (counts - (excluded < padding).sum(1, keepdim=True))).long()
        # The free number of that rank is one further for each excluded number before it.
        number = rank + (excluded - torch.arange(excluded.shape[1]) <= rank).sum(1, keepdim=True)
        excluded = torch.cat([excluded, number.where(number < counts, padding)], 1)
        drawn.append(number.where(number < counts, PADDING))
    return torch.cat(drawn, 1)


def _first_unseen(scores: Tensor, env: TaskEnv, observation: Tensor) -> Tensor:
    """Rank by (N,) scores. All users share them, so only the best H + K items can matter."""
    size = env.settings.slate_size
    if env.candidates is not None:
        best = env.candidates.best(observation[:, USER], scores, HISTORY + size)
        return env.candidates.choose(observation, best, size)
    best = scores.argsort(descending=True, stable=True)[: HISTORY + size]
    seen = (observation[:, None, ITEMS] == best[:, None].int()).any(2)
    return best[seen.argsort(stable=True)[:, :size]]
