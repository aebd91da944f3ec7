"""The policies that every table carries. None learns, and all skip the visible history."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kuaisim.envs.base import TaskEnv
from kuaisim.envs.dynamics.rng import Use
from kuaisim.envs.observation import HISTORY, ITEMS, NOTHING
from kuaisim.envs.topk import top_unseen
from kuaisim.simulator.response import select

REVISIONS: dict[str, int] = {}
"""By name, where it is past 1. Raise one when a change to the code alters that policy's slates."""
_ORACLE_SCORES = 2**19
"""The oracle takes users in groups of about this many user-item pairs."""


def random(env: TaskEnv, observation: Tensor) -> Tensor:
    """Distinct unseen items, uniformly."""
    n_items, beyond = env.simulator.n_items, 2**40
    barred = observation[:, ITEMS].long().sort().values
    repeated = barred.diff(prepend=torch.full_like(barred[:, :1], NOTHING)) == 0
    barred = barred.masked_fill(repeated, beyond)
    slate = []
    for noise in env.cohort.noise(Use.POLICY, env.settings.slate_size).T.double():
        barred = barred.sort().values
        rank = (noise * (n_items - (barred < beyond).sum(1))).long()[:, None]
        # The free item of that rank lies one further for each barred item that comes before it.
        item = rank + (barred - torch.arange(barred.shape[1]) <= rank).sum(1, keepdim=True)
        barred = torch.cat([barred, item.where(item < n_items, beyond)], 1)
        slate.append(item.where(item < n_items, (noise[:, None] * n_items).long()))
    return torch.cat(slate, 1)


def popular(env: TaskEnv, observation: Tensor) -> Tensor:
    """The items most shown in the training days."""
    return _first_unseen(env.simulator.catalogue.item_counts, env, observation)


def best_rate(env: TaskEnv, observation: Tensor) -> Tensor:
    """The items with the highest smoothed reward in the training days."""
    return _first_unseen(env.simulator.catalogue.item_rates @ env.reward_weights, env, observation)


def myopic_oracle(env: TaskEnv, observation: Tensor) -> Tensor:
    """Greedy on the response model's own probabilities.

    Strong, but no upper bound: it ignores the similarity penalty and what a slate does to the user.
    """
    needed = int(env.reward_weights.nonzero().max()) + 1
    group = max(1, _ORACLE_SCORES // env.simulator.n_items)
    slates = []
    for first in range(0, env.users, group):
        rows = slice(first, first + group)
        probabilities = env.simulator.model.probabilities(
            select(env.cohort.state, rows), None, needed
        )
        rewards = (probabilities * env.reward_weights[:needed]).sum(-1)
        slates.append(top_unseen(rewards, observation[rows], env.settings.slate_size))
    return torch.cat(slates)


def random_weights(env: TaskEnv, observation: Tensor) -> Tensor:
    """Fresh uniform fusion weights at each request."""
    return 2 * env.cohort.noise(Use.POLICY, len(env.simulator.behaviours)) - 1


def uniform(env: TaskEnv, observation: Tensor) -> Tensor:
    """The same fusion weight for every behaviour."""
    return torch.ones(env.users, len(env.simulator.behaviours))


def click_only(env: TaskEnv, observation: Tensor) -> Tensor:
    """The ranker's score of the primary behaviour alone."""
    behaviours = env.simulator.catalogue.behaviours
    return behaviours.weights({behaviours.primary: 1}).expand(env.users, -1)


@dataclass(frozen=True)
class Heuristics:
    """A task's references. Each gives the task's default kind of action."""

    policies: dict[str, Callable[[TaskEnv, Tensor], Tensor]]
    baselines: tuple[str, ...]
    """Those against which a leaderboard shows paired differences."""
    gap: tuple[str, str] | None
    """Those at 0% and 100% of the gap that a policy can close."""

    def act(self, name: str, env: TaskEnv, observation: Tensor) -> Tensor:
        return self.policies[name](env, env.for_ranking(observation))


_OF_SLATES = Heuristics(
    {policy.__name__: policy for policy in (random, popular, best_rate, myopic_oracle)},
    baselines=("best_rate",),
    gap=("random", "myopic_oracle"),
)
_OF_WEIGHTS = Heuristics(
    {"random": random_weights, "uniform": uniform, "click_only": click_only},
    baselines=("uniform", "click_only"),
    gap=None,
)
HEURISTICS = {"listwise": _OF_SLATES, "session": _OF_SLATES, "retention": _OF_WEIGHTS}
HEURISTIC_NAMES = frozenset({*_OF_SLATES.policies, *_OF_WEIGHTS.policies})


def _first_unseen(scores: Tensor, env: TaskEnv, observation: Tensor) -> Tensor:
    """By (N,) scores that are the same for everyone, so only the best H + K can matter."""
    size = env.settings.slate_size
    best = scores.argsort(descending=True, stable=True)[: HISTORY + size]
    seen = (observation[:, None, ITEMS] == best[:, None].int()).any(2)
    return best[seen.argsort(stable=True)[:, :size]]
