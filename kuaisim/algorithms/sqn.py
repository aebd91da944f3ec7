"""Self-supervised Q-learning (Xin et al., 2020)."""

from typing import ClassVar

from pydantic import Field
from torch import Tensor
from torch.nn.functional import mse_loss

from kuaisim.algorithms.base import Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_q_learning import ItemQLearning, ItemQSettings
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.common.softmax import cross_entropies
from kuaisim.algorithms.settings import OfflineSettings


class SQNSettings(OfflineSettings, ItemQSettings):
    q_weight: float = Field(1, ge=0)
    """The weight of the Q-learning loss, beside the cross-entropy."""


class SQN(ItemQLearning):
    """It ranks by a softmax that predicts the rewarded items. Q-learning only shapes the state."""

    tasks = ("listwise", "session")
    settings_type = SQNSettings
    task_defaults: ClassVar = {task: {"gamma": 0} for task in tasks}
    learning_only = ("q", "targets")

    settings: SQNSettings

    def __init__(self, settings: SQNSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.scorer = ItemScorer(problem.catalogue, problem.indexed)

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        return Decision(self.scorer.slates(self.encoder(observation), observation, self.problem))

    def item_scores(self, observation: Tensor) -> Tensor:
        return self.scorer.of_all_items(self.encoder(observation))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        y = self.td_targets(batch)
        state = self.encoder(batch.observation)
        q_loss = mse_loss(self.q(state, batch.slate), y)
        # The paper's logs hold only chosen items. Here those are the ones with a reward.
        chosen = self.scaled_rewards(batch.feedback)
        losses = cross_entropies(self.scorer, state, batch, self.problem)
        cross_entropy = (chosen * losses).sum() / chosen.sum().clamp_min(1)
        self.learn_from(cross_entropy + self.settings.q_weight * q_loss)
        return {"cross_entropy": cross_entropy, "q_loss": q_loss}
