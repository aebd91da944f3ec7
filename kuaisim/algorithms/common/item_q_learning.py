"""Double Q-learning of each item's value, which SlateQ and the offline learners share."""

from abc import ABC
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.common.networks import TargetNetworks, adam, optimizer_step
from kuaisim.algorithms.encoders import make_encoder
from kuaisim.algorithms.settings import ReplaySettings


class ItemQSettings(ReplaySettings):
    lr: float = Field(1e-3, gt=0)
    """The learning rate of all the networks."""
    tau: float = Field(0.02, gt=0, le=1)
    """How far the targets move towards the networks in an update."""


class ItemQLearning(Algorithm, ABC):
    """The value of a slate is the mean of its items' values q(s, i), so the best is the top K."""

    action_kind = "slate"
    reads_session = True
    learns_from = "replay"
    learning_only: ClassVar[tuple[str, ...]] = ("targets",)

    settings: ItemQSettings

    def __init__(self, settings: ItemQSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder = make_encoder(settings, problem)
        self.q = ItemScorer(problem.catalogue, problem.indexed)
        self.targets = TargetNetworks(settings.tau, encoder=self.encoder, q=self.q)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        networks = [child for child in self.children() if child is not self.targets]
        return {"all": adam(networks, self.settings.lr)}

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        return Decision(self.best(observation))

    def item_scores(self, observation: Tensor) -> Tensor | None:
        return self.q.of_all_items(self.encoder(observation))

    def best(
        self, observation: Tensor, noise: float = 0, generator: torch.Generator | None = None
    ) -> Tensor:
        """Return the (B, K) slates of highest value. With a generator, the values get noise."""
        return self.q.slates(self.encoder(observation), observation, self.problem, noise, generator)

    @torch.no_grad()
    def td_targets(self, batch: Batch) -> Tensor:
        """Return each shown item's (R, K) reward, plus the discounted value of the next slate."""
        y = batch.feedback @ self.problem.reward_weights
        # The slate's reward is its items' mean, unless a task adds to it.
        y += (batch.reward - y.mean(1))[:, None]
        if self.settings.gamma:  # As in double DQN, the targets value what the networks choose.
            best = self.best(batch.next_observation)
            next_state = self.targets["encoder"](batch.next_observation)
            y += (batch.discount * self.targets["q"](next_state, best).mean(1))[:, None]
        return y

    def learn_from(self, loss: Tensor) -> Tensor:
        """Take an optimizer step, move the targets, and return the loss."""
        loss = optimizer_step(self.optimizers["all"], loss)
        if self.settings.gamma:
            self.targets.polyak_update()
        return loss
