"""SlateQ (Ie et al., 2019), adapted to users who may click several of a slate's items."""

from typing import ClassVar

from pydantic import Field
from torch import Tensor
from torch.nn.functional import mse_loss

from kuaisim.algorithms.base import Decision, Exploration
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_q_learning import ItemQLearning, ItemQSettings


class SlateQSettings(ItemQSettings):
    noise: float = Field(0.05, ge=0)
    """The standard deviation of exploration, on each item's value."""


class SlateQ(ItemQLearning):
    tasks = ("session",)
    settings_type = SlateQSettings
    task_defaults: ClassVar = {"session": {"gamma": 0}}

    settings: SlateQSettings

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        generator = exploration.generator if exploration else None
        return Decision(self.best(observation, self.settings.noise, generator))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        y = self.td_targets(batch)
        values = self.q(self.encoder(batch.observation), batch.slate)
        return {"loss": self.learn_from(mse_loss(values, y)), "value": values.mean()}
