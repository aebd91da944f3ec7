"""A2C (Mnih et al., 2016) with a Plackett-Luce policy over slates."""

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
from kuaisim.algorithms.common.softmax import ItemSoftmax, log_probs_in_order
from kuaisim.algorithms.encoders import STATE, make_encoder
from kuaisim.algorithms.settings import NetworkSettings

_NEGATIVES = 16
"""This many unshown items are drawn with each slate, to estimate the gradient of all the rest."""


class A2CSettings(NetworkSettings):
    steps_per_sync: int = Field(2, ge=1, le=1000)
    """The number of steps between two updates. A return looks no further ahead than that."""
    lr: float = Field(8.74e-4, gt=0)
    """The networks' learning rate."""
    item_lr: float = Field(3.92e-3, gt=0)
    """The learning rate of the learned part of the items' vectors."""
    gae_lambda: float = Field(0.5, ge=0, le=1)
    """The lambda of generalised advantage estimation."""
    entropy: float = Field(1e-3, ge=0)
    """The weight of the bonus for the entropy of the slate."""


class A2C(Algorithm):
    action_kind = "slate"
    reads_session = True
    learns_from = "steps"
    tasks = ("session",)
    settings_type = A2CSettings
    task_defaults: ClassVar = {"session": {"gamma": 0}}
    learning_only = ("value",)
    revision = 2

    settings: A2CSettings

    def __init__(self, settings: A2CSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder = make_encoder(settings, problem)
        self.scorer = ItemScorer(problem.catalogue, problem.indexed)
        self.value = mlp(STATE, 64, 1)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        optimizer = adam([self.encoder, self.scorer.head, self.value], self.settings.lr)
        optimizer.add_param_group({"params": [self.scorer.own], "lr": self.settings.item_lr})
        return {"all": optimizer}

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        queries = self.scorer.queries(self.encoder(observation))
        size = self.problem.slate_size
        softmax = ItemSoftmax.of(self.scorer, queries, observation, self.problem)
        if exploration is None:
            return Decision(softmax.top(queries, size))
        shape = (len(queries), 2, size + _NEGATIVES)
        draws = softmax.draw(queries, torch.rand(shape, generator=exploration.generator), size)
        return Decision(draws.items, {"log_rest": draws.log_rest, "negatives": draws.negatives})

    def item_scores(self, observation: Tensor) -> Tensor:
        return self.scorer.of_all_items(self.encoder(observation))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        settings = self.settings
        state = self.encoder(batch.observation)
        value = self.value(state)[:, 0]
        with torch.no_grad():
            advantage = batch.reward - value
            if settings.gamma:
                next_value = self.value(self.encoder(batch.next_observation))[:, 0]
                advantage = batch.advantages(value, next_value, settings.gae_lambda)
        value_loss = mse_loss(value, value.detach() + advantage)

        # Entropy is the mean surprisal, so its bonus acts as a reward for improbable slates.
        log_prob = self.log_prob(state, batch.observation, batch.slate, **batch.extras)
        surprisal = -log_prob.detach()
        entropy = surprisal.mean()
        policy_loss = -((advantage + settings.entropy * (surprisal - entropy)) * log_prob).mean()
        optimizer_step(self.optimizers["all"], policy_loss + value_loss)
        return {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
        }

    def log_prob(
        self,
        state: Tensor,
        observation: Tensor,
        slates: Tensor,
        log_rest: Tensor,
        negatives: Tensor,
    ) -> Tensor:
        """Return the (B,) log-probability of drawing each slate's unseen items, in their order.

        The other items' logsumexp is the one that `act` found. Its gradient is the mean gradient of
        their scores, which the `negatives` estimate without bias and without the whole catalogue.
        """
        scores = self.scorer(state, torch.cat([slates, negatives], 1))
        shown = scores[:, : slates.shape[1]]
        sampled = scores[:, slates.shape[1] :].mean(1)
        rest = log_rest + (sampled - sampled.detach())
        return log_probs_in_order(shown, rest, slates, observation).sum(1)
