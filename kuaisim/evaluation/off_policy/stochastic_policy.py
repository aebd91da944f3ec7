"""Any policy as a distribution over slates."""

from collections.abc import Iterator

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.settings import Settings
from kuaisim.evaluation.off_policy.distributions import (
    EpsilonGreedy,
    PlackettLuce,
    SlateDistribution,
)
from kuaisim.policies.base import Policy, Situation
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.topk import only_candidates, users_at_once
from kuaisim.simulator.observation import ITEMS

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


def distributions(
    policy: Policy, situation: Situation, randomness: Randomness
) -> Iterator[tuple[Tensor, SlateDistribution]]:
    """Yield groups of the places that are asked about, with the distribution of their slates."""
    catalogue = policy.catalogue
    candidates = situation.candidates
    if candidates is None:
        candidates = Candidates(torch.arange(catalogue.n_items), None, catalogue.n_items)
    shared = candidates, randomness.epsilon, randomness.independent
    if not (policy.draws or randomness.temperature):
        visible = situation.for_ranking(situation.observation)
        slates = only_candidates(
            policy.slates(situation), visible, candidates, catalogue.item_counts
        )
        yield situation.asked, EpsilonGreedy(situation.users, *shared, slates)
        return
    for places in situation.asked.split(users_at_once(catalogue.n_items)):
        group = situation.only(places)
        allowed = candidates.mask(group.users)
        logits = _logits(policy, group, allowed, randomness.temperature or 1)
        yield places, PlackettLuce(group.users, *shared, PlackettLuce.weights_of(logits, allowed))


def _logits(policy: Policy, situation: Situation, allowed: Tensor, temperature: float) -> Tensor:
    scores = policy.scores(situation)
    if scores is None:
        raise InputError(
            "a temperature needs a score for every item, and this policy gives only slates. "
            "Give an epsilon instead."
        )
    logits = (scores if policy.draws else _standardised(scores, allowed)) / temperature
    seen = situation.for_ranking(situation.observation)[:, ITEMS].long()
    penalties = _SEEN_PENALTY / min(1, temperature) * (seen >= 0)
    lowered = logits.gather(1, seen.clamp_min(0)) - penalties
    return logits.scatter_reduce(1, seen.clamp_min(0), lowered, "amin")


def _standardised(scores: Tensor, allowed: Tensor) -> Tensor:
    """An item without a score is put one standard deviation below the lowest."""
    known = scores.double().where(allowed & scores.isfinite(), torch.nan)
    centred = known - known.nanmean(1, keepdim=True)
    standard = centred / centred.square().nanmean(1, keepdim=True).sqrt().clamp_min(1e-30)
    lowest = standard.nan_to_num(0).amin(1, keepdim=True) - 1
    return standard.where(~standard.isnan(), lowest)
