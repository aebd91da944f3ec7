"""Behaviour cloning: predict the items that the logging policy showed, and show the likeliest."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.algorithms.base import Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.common.myopic import MyopicLearner
from kuaisim.algorithms.common.networks import adam, optimizer_step
from kuaisim.algorithms.common.softmax import cross_entropies
from kuaisim.algorithms.encoders import make_encoder
from kuaisim.algorithms.settings import OfflineSettings


class BCSettings(OfflineSettings):
    gamma: float = Field(0, ge=0, le=1)
    """It imitates each request alone, so the session task refuses any discount but 0."""
    lr: float = Field(1e-3, gt=0)
    """The learning rate of all the networks."""


class BC(MyopicLearner):
    settings_type: ClassVar[type[BCSettings]] = BCSettings

    settings: BCSettings

    def __init__(self, settings: BCSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder = make_encoder(settings, problem)
        self.scorer = ItemScorer(problem.catalogue, problem.indexed)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {"all": adam([self], self.settings.lr)}

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        return Decision(self.scorer.slates(self.encoder(observation), observation, self.problem))

    def item_scores(self, observation: Tensor) -> Tensor:
        return self.scorer.of_all_items(self.encoder(observation))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        losses = cross_entropies(self.scorer, self.encoder(batch.observation), batch, self.problem)
        return {"loss": optimizer_step(self.optimizers["all"], losses.mean())}
