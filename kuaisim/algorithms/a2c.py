"""A2C (Mnih et al., 2016) with a Plackett-Luce policy over slates."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import mse_loss

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, NetworkSettings, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.common.layers import mlp
from kuaisim.algorithms.common.networks import adam, add_gumbel, optimizer_step
from kuaisim.algorithms.common.softmax import EXCLUDED, log_normaliser, user_groups
from kuaisim.algorithms.encoders.base import STATE
from kuaisim.algorithms.encoders.registry import make_encoder
from kuaisim.envs.candidates import Candidates
from kuaisim.envs.item_lists import repeated, within
from kuaisim.envs.observation import ITEMS, USER
from kuaisim.envs.topk import top_unseen


class A2CSettings(NetworkSettings):
    steps_per_sync: int = Field(2, ge=1, le=1000)
    """This is also the most steps that a return looks ahead before it bootstraps."""
    lr: float = Field(8.74e-4, gt=0)
    item_lr: float = Field(3.92e-3, gt=0)
    """The learning rate of the learned part of the items' vectors."""
    gae_lambda: float = Field(0.5, ge=0, le=1)
    entropy: float = Field(1e-3, ge=0)
    """The weight of the bonus for the entropy of the slate."""


class A2C(Algorithm):
    action_kind = "slate"
    learns_from = "steps"
    tasks = ("session",)
    settings_type = A2CSettings
    task_defaults: ClassVar = {"session": {"gamma": 0}}
    learning_only = ("value",)

    settings: A2CSettings

    def __init__(self, settings: A2CSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder, self.scorer = make_encoder(settings, problem), ItemScorer(problem.catalogue)
        self.value = mlp(STATE, 64, 1)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        optimizer = adam([self.encoder, self.scorer.head, self.value], self.settings.lr)
        optimizer.add_param_group({"params": [self.scorer.own], "lr": self.settings.item_lr})
        return {"all": optimizer}

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        groups = (observation[rows] for rows in user_groups(len(observation), self.problem))
        return Decision(torch.cat([self._slates(group, exploration) for group in groups]))

    def _slates(self, observation: Tensor, exploration: Exploration | None) -> Tensor:
        scores = self.scorer.queries(self.encoder(observation)) @ self.scorer.items().T
        if exploration is not None:
            add_gumbel(scores, exploration.generator)
        return top_unseen(scores, observation, self.problem.slate_size, self.problem.candidates)

    def update(self, batch: Batch) -> dict[str, float]:
        settings = self.settings
        state = self.encoder(batch.observation)
        value = self.value(state)[:, 0]
        with torch.no_grad():
            next_value = self.value(self.encoder(batch.next_observation))[:, 0]
            advantage = batch.advantages(value, next_value, settings.gae_lambda)
        value_loss = mse_loss(value, value.detach() + advantage)

        # Entropy is the mean surprisal, so its bonus acts as a reward for improbable slates.
        log_prob = self.log_prob(state, batch.observation, batch.slate)
        surprisal = -log_prob.detach()
        entropy = surprisal.mean()
        policy_loss = -((advantage + settings.entropy * (surprisal - entropy)) * log_prob).mean()
        optimizer_step(self.optimizers["all"], policy_loss + value_loss)
        return {
            "policy_loss": policy_loss.item(),
            "value_loss": value_loss.item(),
            "entropy": entropy.item(),
        }

    def log_prob(self, state: Tensor, observation: Tensor, slates: Tensor) -> Tensor:
        """Return the (B,) log-probability of drawing each slate, in its order."""
        shown, queries = self.scorer(state, slates), self.scorer.queries(state)
        rest = log_normaliser(queries, self.scorer.items(), observation, slates, self.problem)
        if self.problem.candidates is not None:
            candidates = self.problem.candidates.to(state.device)
            totals = self._totals_by_tier(state, observation, slates, shown, rest, candidates)
            return torch.sum(shown - totals, 1)
        # Draw k is from the slate's items k to K and the rest of the catalogue.
        totals = torch.cat([shown, rest[:, None]], 1).flip(1).logcumsumexp(1).flip(1)[:, :-1]
        return torch.sum(shown - totals, 1)

    def _totals_by_tier(
        self,
        state: Tensor,
        observation: Tensor,
        slates: Tensor,
        shown: Tensor,
        rest_unseen: Tensor,
        candidates: Candidates,
    ) -> Tensor:
        """Return the (B, K) logsumexp of the items that each draw was from.

        Draws are from a user's unseen candidates until those run out, and then from the seen ones.
        """
        seen = observation[:, ITEMS].long()
        unused = candidates.allows(observation[:, USER], seen) & ~repeated(seen)
        unused &= ~within(seen, slates)
        rest_seen = self.scorer(state, seen.clamp_min(0)).where(unused, EXCLUDED).logsumexp(1)
        is_seen = within(slates, seen)
        rest = rest_seen[:, None].where(is_seen, rest_unseen[:, None])
        later_in_tier = (is_seen[:, :, None] == is_seen[:, None]).triu()
        return shown[:, None].where(later_in_tier, EXCLUDED).logsumexp(2).logaddexp(rest)
