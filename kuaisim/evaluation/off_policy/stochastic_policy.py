"""Any policy as a distribution over slates."""

from collections.abc import Iterator
from functools import partial

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.settings import Settings
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.rng import Purpose
from kuaisim.evaluation.evaluate import Resolved, actor
from kuaisim.evaluation.off_policy.distributions import (
    EpsilonGreedy,
    PlackettLuce,
    SlateDistribution,
)
from kuaisim.policies.baselines import exposure_logits
from kuaisim.policies.fixed_rankings import FIXED_RANKINGS
from kuaisim.policies.oracles import current_rewards, group_size
from kuaisim.policies.score_table import ScoreTable
from kuaisim.policies.trained import Policy
from kuaisim.ranking.candidates import Candidates
from kuaisim.simulator.observation import ITEMS, USER

_SEEN_PENALTY = 30
"""Policies skip a user's history. In a softmax, such an item's logit falls by at least this."""


class Randomness(Settings):
    """How a policy is made stochastic."""

    epsilon: float = Field(0, ge=0, le=1)
    """The probability that a slot holds a uniformly drawn item."""
    temperature: float | None = Field(None, ge=0.05, le=1000)
    """Slots are drawn from a softmax of the scores, in units of their standard deviation."""
    independent: bool = False
    """Whether the slots are drawn independently, so that a slate may repeat an item."""


def draws_by_itself(policy: Resolved, env: TaskEnv) -> bool:
    """Whether this is a heuristic baseline that draws its slates from a softmax."""
    is_named = isinstance(policy, str) and policy in ("random", "logging_policy")
    return is_named and env.actions.kind == "slate"


class StochasticPolicy:
    def __init__(self, policy: Resolved, env: TaskEnv, randomness: Randomness) -> None:
        """`env` is the one that `policy_env` builds for this policy."""
        self._policy, self._env, self._randomness = policy, env, randomness
        self._act, self._actions = actor(policy, env), env.actions
        self._draws, n_items = draws_by_itself(policy, env), env.simulator.n_items
        self._candidates = env.candidates or Candidates(torch.arange(n_items), None, n_items)

    def distributions(
        self, observation: Tensor, wanted: Tensor
    ) -> Iterator[tuple[Tensor, SlateDistribution]]:
        """Yield groups of the rows that the (B,) mask `wanted` marks, with their distribution."""
        env, randomness, rows = self._env, self._randomness, wanted.nonzero()[:, 0]
        shared = self._candidates, randomness.epsilon, randomness.independent
        users, visible = observation[:, USER].long(), env.for_ranking(observation)
        if not (self._draws or randomness.temperature):
            action = self._actions.checked(self._act(observation), env.users, env.device)
            slates = self._actions.slates(action, visible, partial(env.cohort.noise, Purpose.POOL))
            yield rows, EpsilonGreedy(users[rows], *shared, slates[rows])
            return
        for group in rows.split(group_size(env)):
            allowed = self._candidates.mask(users[group])
            logits = self._logits(observation[group], group, allowed)
            seen = visible[group, ITEMS].long()
            lowered = logits.gather(1, seen.clamp_min(0)) - self._seen_penalty * (seen >= 0)
            logits = logits.scatter_reduce(1, seen.clamp_min(0), lowered, "amin")
            yield (
                group,
                PlackettLuce(users[group], *shared, PlackettLuce.weights_of(logits, allowed)),
            )

    @property
    def _seen_penalty(self) -> float:
        return _SEEN_PENALTY / min(1, self._randomness.temperature or 1)

    def _logits(self, observation: Tensor, rows: Tensor, allowed: Tensor) -> Tensor:
        scores, temperature = self._scores(observation, rows), self._randomness.temperature or 1
        if self._draws:
            return scores / temperature
        known = scores.double().where(allowed & scores.isfinite(), torch.nan)
        centred = known - known.nanmean(1, keepdim=True)
        standard = centred / centred.square().nanmean(1, keepdim=True).sqrt().clamp_min(1e-30)
        # An item without a score is one standard deviation below the lowest.
        lowest = standard.nan_to_num(0).amin(1, keepdim=True) - 1
        return standard.where(~standard.isnan(), lowest) / temperature

    def _scores(self, observation: Tensor, rows: Tensor) -> Tensor:
        policy, env, users = self._policy, self._env, observation[:, USER].long()
        shape, name = (len(users), env.simulator.n_items), policy if isinstance(policy, str) else ""
        if self._draws:
            return torch.zeros(shape) if name == "random" else exposure_logits(env, users)
        if name in FIXED_RANKINGS:
            return FIXED_RANKINGS[name](env).scores.expand(shape)
        if name == "myopic_oracle":
            return current_rewards(env, rows)[0]
        if isinstance(policy, ScoreTable):
            pairs = torch.cartesian_prod(*map(torch.arange, shape)).T
            return policy.scores(observation, pairs[0], pairs[1], 0).view(shape)
        if isinstance(policy, Policy) and (scores := policy.item_scores(observation)) is not None:
            return scores
        raise InputError(
            "a temperature needs a score for every item, and this policy gives only slates. "
            "Give an epsilon instead."
        )
