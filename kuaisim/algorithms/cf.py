"""Collaborative filtering: score each item alone, and show the best."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from kuaisim.algorithms.base import Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.common.myopic import MyopicLearner
from kuaisim.algorithms.common.networks import adam, optimizer_step
from kuaisim.algorithms.encoders import make_encoder
from kuaisim.algorithms.settings import ReplaySettings


class CFSettings(ReplaySettings):
    lr: float = Field(2e-3, gt=0)
    """The learning rate of the encoder and the item scorer."""
    noise: float = Field(0.112, ge=0)
    """The standard deviation of exploration, on each item's logit."""


class CF(MyopicLearner):
    settings_type = CFSettings

    settings: CFSettings

    def __init__(self, settings: CFSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder = make_encoder(settings, problem)
        self.scorer = ItemScorer(problem.catalogue, problem.indexed)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {"all": adam([self], self.settings.lr)}

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        state = self.encoder(observation)
        generator = exploration.generator if exploration else None
        noise = self.settings.noise
        return Decision(self.scorer.slates(state, observation, self.problem, noise, generator))

    def item_scores(self, observation: Tensor) -> Tensor:
        return self.scorer.of_all_items(self.encoder(observation))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        scores = self.scorer(self.encoder(batch.observation), batch.slate)
        loss = binary_cross_entropy_with_logits(scores, self.scaled_rewards(batch.feedback))
        return {"loss": optimizer_step(self.optimizers["all"], loss)}
