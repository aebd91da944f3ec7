"""Turns what users did into the feedback and the rewards that an algorithm trains on."""

import torch
from torch import Tensor

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.common.batch import Columns

_LARGEST_AMOUNT = 10
"""A learner sees at most this many times an amount's scale, so that one huge order is no shock."""


class TrainingSignal:
    def __init__(self, algorithm: Algorithm, tier: str) -> None:
        self._problem, self._keeps_task_reward = algorithm.problem, tier == "retention"
        catalogue = self._problem.catalogue
        self.has_amounts = len(self._problem.reward_weights) > len(catalogue.behaviours)
        self._scales = torch.tensor([*catalogue.amounts.values()])
        self._reweighs = self.has_amounts or algorithm.settings.reward is not None

    def __call__(
        self,
        feedback: Tensor,
        amounts: Tensor,
        reward: Tensor | None = None,
        immediate_reward: Tensor | None = None,
    ) -> Columns:
        """Return those columns of a `Batch`. Rewards that are not given follow from the weights."""
        if self.has_amounts:
            feedback = torch.cat([feedback, (amounts / self._scales).clamp_max(_LARGEST_AMOUNT)], 2)
        if self._reweighs or immediate_reward is None:
            immediate_reward = feedback.mean(1) @ self._problem.reward_weights
            reward = reward if self._keeps_task_reward else None
        return {
            "feedback": feedback if self.has_amounts else feedback.bool(),
            "reward": immediate_reward if reward is None else reward,
            "immediate_reward": immediate_reward,
        }
