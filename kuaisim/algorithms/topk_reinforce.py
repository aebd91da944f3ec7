"""REINFORCE with the top-K off-policy correction (Chen et al., 2019)."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import mse_loss

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.common.layers import mlp
from kuaisim.algorithms.common.networks import adam, optimizer_step
from kuaisim.algorithms.common.softmax import ItemSoftmax, cross_entropies, log_shares
from kuaisim.algorithms.encoders import STATE, make_encoder
from kuaisim.algorithms.settings import LOG, DataSettings


class TopKReinforceSettings(DataSettings):
    steps_per_sync: int = Field(2, ge=1, le=1000)
    lr: float = Field(1e-3, gt=0)
    """The networks' learning rate."""
    item_lr: float = Field(4e-3, gt=0)
    """The learning rate of the learned part of the items' vectors."""
    cap: float = Field(5, ge=1)
    """The largest importance weight."""


class TopKReinforce(Algorithm):
    """The policy is a softmax over the catalogue, from which a slate takes K draws.

    Collected requests have their propensities. A real log's are estimated, as in the paper, by a
    second softmax that does not train the encoder.
    """

    action_kind = "slate"
    reads_session = True
    learns_from = "sessions"
    tasks = ("session",)
    settings_type = TopKReinforceSettings
    task_defaults: ClassVar = {"session": {"gamma": 0}}
    learning_only = ("baseline", "behaviour")

    settings: TopKReinforceSettings

    def __init__(self, settings: TopKReinforceSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder = make_encoder(settings, problem)
        self.scorer = ItemScorer(problem.catalogue, problem.indexed)
        self.baseline = mlp(STATE, 64, 1)
        self.behaviour = (
            ItemScorer(problem.catalogue, problem.indexed) if settings.data == LOG else None
        )

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        optimizer = adam([self.encoder, self.scorer.head, self.baseline], self.settings.lr)
        optimizer.add_param_group({"params": [self.scorer.own], "lr": self.settings.item_lr})
        if self.behaviour is not None:
            optimizer.add_param_group(
                {"params": [*self.behaviour.parameters()], "lr": self.settings.item_lr}
            )
        return {"all": optimizer}

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        queries = self.scorer.queries(self.encoder(observation))
        size = self.problem.slate_size
        softmax = ItemSoftmax.of(self.scorer, queries, observation, self.problem)
        if exploration is None:
            return Decision(softmax.top(queries, size))
        noise = torch.rand(len(queries), 2, size, generator=exploration.generator)
        slates, log_rest, _ = softmax.draw(queries, noise, size)
        log_mu = log_shares(self.scorer.scores(queries, slates), log_rest)
        return Decision(slates, {"log_mu": log_mu, **softmax.extras})

    def item_scores(self, observation: Tensor) -> Tensor:
        return self.scorer.of_all_items(self.encoder(observation))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        size = self.problem.slate_size
        state = self.encoder(batch.observation)
        rewards = batch.feedback @ self.problem.reward_weights
        session_returns = batch.sums_ahead(batch.reward, batch.discount)
        # An item's return is the slate's, with the item's own reward in place of the mean.
        returns = rewards + (session_returns - rewards.mean(1))[:, None]
        baseline = self.baseline(state)[:, 0]

        log_pi = self.log_pi(state, batch)
        if self.behaviour is None:
            log_mu = batch.extras["log_mu"]
            imitation_loss = torch.zeros_like(baseline[0])
        else:
            log_mu = -cross_entropies(self.behaviour, state.detach(), batch, self.problem)
            imitation_loss = -log_mu.mean()
        with torch.no_grad():
            ratio = (log_pi - log_mu).exp().clamp_max(self.settings.cap)
            top_k = size * (1 - log_pi.exp()) ** (size - 1)
            weights = ratio * top_k * (returns - baseline[:, None])
        policy_loss = -(weights * log_pi).mean()
        baseline_loss = mse_loss(baseline, session_returns)
        optimizer_step(self.optimizers["all"], policy_loss + baseline_loss + imitation_loss)
        return {"policy_loss": policy_loss, "baseline_loss": baseline_loss}

    def log_pi(self, state: Tensor, batch: Batch) -> Tensor:
        if self.settings.data:
            return -cross_entropies(self.scorer, state, batch, self.problem)
        softmax = ItemSoftmax(self.scorer, batch.observation, self.problem, batch.extras)
        return softmax.log_shares(self.scorer.queries(state), batch.slate)
