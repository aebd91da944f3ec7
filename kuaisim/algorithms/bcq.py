"""Discrete batch-constrained Q-learning (Fujimoto et al., 2019), on SlateQ's item values."""

import math
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import mse_loss

from kuaisim.algorithms.base import Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_q_learning import ItemQLearning, ItemQSettings
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.common.softmax import cross_entropies
from kuaisim.algorithms.settings import OfflineSettings
from kuaisim.ranking.item_lists import GPU_PAIRS
from kuaisim.ranking.topk import top_unseen

_SCORES_AT_ONCE = 2**22
_BARRIER = 1000
"""An unlikely item's value falls by this much for each unit of log-probability that it lacks."""


class BCQSettings(OfflineSettings, ItemQSettings):
    threshold: float = Field(0.01, gt=0, le=1)
    """An item must be at least this share as likely, in the data, as the likeliest one."""
    imitation_weight: float = Field(0.01, gt=0)
    """The weight of the imitation loss in the encoder, which both heads share."""


class BCQ(ItemQLearning):
    """It chooses among the items that a cloned logging policy finds likely enough."""

    tasks = ("listwise", "session")
    settings_type = BCQSettings
    task_defaults: ClassVar = {task: {"gamma": 0} for task in tasks}

    settings: BCQSettings

    def __init__(self, settings: BCQSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.behaviour = ItemScorer(problem.catalogue, problem.indexed)

    def item_scores(self, observation: Tensor) -> None:
        """Return None, since it ranks by Q-values minus a penalty of `_BARRIER` on unlikely items.

        The penalty dwarfs the values, so a softmax at any temperature would reflect only that.
        """

    def best(
        self, observation: Tensor, noise: float = 0, generator: torch.Generator | None = None
    ) -> Tensor:
        problem = self.problem
        slates = []
        at_once = _SCORES_AT_ONCE if observation.is_cpu else GPU_PAIRS
        for group in observation.split(max(1, at_once // problem.catalogue.n_items)):
            state = self.encoder(group)
            logits = self.behaviour.of_all_items(state)
            lowest = logits.amax(1, keepdim=True) + math.log(self.settings.threshold)
            # Where too few items are likely enough, the next likeliest fill the slate.
            scores = self.q.of_all_items(state) + _BARRIER * (logits - lowest).clamp_max(0)
            slates.append(top_unseen(scores, group, problem.slate_size, problem.candidates))
        return torch.cat(slates)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        y = self.td_targets(batch)
        state = self.encoder(batch.observation)
        values = self.q(state, batch.slate)
        q_loss = mse_loss(values, y)
        imitation_loss = cross_entropies(self.behaviour, state, batch, self.problem).mean()
        self.learn_from(q_loss + self.settings.imitation_weight * imitation_loss)
        return {"q_loss": q_loss, "imitation_loss": imitation_loss, "value": values.mean()}
