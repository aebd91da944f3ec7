"""SASRec (Kang and McAuley, 2018): predict the next item that a user likes, by self-attention."""

from pydantic import Field
from torch import Tensor

from kuaisim.algorithms.base import Problem
from kuaisim.algorithms.bc import BC, BCSettings
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.networks import optimizer_step
from kuaisim.algorithms.common.softmax import ItemSoftmax
from kuaisim.core.devices import Subset
from kuaisim.core.plugins.loading import Choice


class SASRecSettings(BCSettings):
    # `tiger` has these settings too.
    encoder: Choice = "sasrec"
    lr: float = Field(2e-3, gt=0)
    """The learning rate of all the networks."""


class SASRec(BC):
    """A softmax over the unseen items, whose targets are the logged items that earned a reward."""

    settings_type = SASRecSettings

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
