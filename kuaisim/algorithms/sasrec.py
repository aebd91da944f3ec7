"""SASRec (Kang and McAuley, 2018): predict the next item that a user likes, by self-attention."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.common.networks import adam, optimizer_step
from kuaisim.algorithms.common.softmax import ItemSoftmax
from kuaisim.algorithms.encoders import make_encoder
from kuaisim.algorithms.settings import OfflineSettings
from kuaisim.core.devices import Subset
from kuaisim.core.plugins.loading import Choice


class SASRecSettings(OfflineSettings):
    # `tiger` has these settings too.
    encoder: Choice = "sasrec"
    lr: float = Field(2e-3, gt=0)
    """The learning rate of all the networks."""


class SASRec(Algorithm):
    """A softmax over the unseen items, whose targets are the logged items that earned a reward."""

    action_kind = "slate"
    reads_session = True
    learns_from = "replay"
    tasks = ("listwise", "session")
    settings_type = SASRecSettings
    task_defaults: ClassVar = {task: {"gamma": 0} for task in tasks}

    settings: SASRecSettings

    def __init__(self, settings: SASRecSettings, problem: Problem) -> None:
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
        observation, items, weights = rewarded_items(batch, self.problem)
        queries = self.scorer.queries(self.encoder(observation))
        softmax = ItemSoftmax.of(self.scorer, queries, observation, self.problem)
        loss = -(weights * softmax.log_shares(queries, items)).sum()
        return {"loss": optimizer_step(self.optimizers["all"], loss)}


def rewarded_items(batch: Batch, problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """Return observations, their (R, K) items, and each item's share of the batch's reward.

    Rows without a reward are left out where that saves time.
    """
    rewards = (batch.feedback @ problem.reward_weights).clamp_min(0)
    is_kept = rewards.any(1)
    is_kept[:1].fill_(True)  # Workers must all take a step, so none may have an empty batch.
    rows = Subset(is_kept)
    weights = rewards / rewards.sum().clamp_min(1e-8)
    return rows.of(batch.observation), rows.of(batch.slate), rows.of(weights)
