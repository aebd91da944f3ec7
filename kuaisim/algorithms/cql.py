"""Discrete conservative Q-learning (Kumar et al., 2020), on SlateQ's item values."""

from typing import ClassVar

from pydantic import Field
from torch import Tensor
from torch.nn.functional import mse_loss

from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_q_learning import ItemQLearning, ItemQSettings
from kuaisim.algorithms.common.softmax import cross_entropies
from kuaisim.algorithms.settings import OfflineSettings


class CQLSettings(OfflineSettings, ItemQSettings):
    alpha: float = Field(0.01, ge=0)
    """The weight of the penalty on values of items that the data does not show."""
    temperature: float = Field(0.1, gt=0)
    """The softness of the penalty's maximum. Items' values differ by about a tenth."""


class CQL(ItemQLearning):
    tasks = ("listwise", "session")
    settings_type = CQLSettings
    task_defaults: ClassVar = {task: {"gamma": 0} for task in tasks}

    settings: CQLSettings

    def update(self, batch: Batch) -> dict[str, Tensor]:
        y = self.td_targets(batch)
        state = self.encoder(batch.observation)
        values = self.q(state, batch.slate)
        temperature = self.settings.temperature
        q_loss = mse_loss(values, y)
        # This is the soft maximum of all items' values, minus the values of those shown.
        gap = temperature * cross_entropies(self.q, state, batch, self.problem, temperature).mean()
        self.learn_from(q_loss + self.settings.alpha * gap)
        return {"q_loss": q_loss, "gap": gap, "value": values.mean()}
