"""When a user comes back after a session."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.simulator.return_model import CHURN, after_gap, draw_day
from kuaisim.simulator.simulator import Simulator


class ReturnRule(ABC):
    """The env keeps the rule's state, a row for each user, so that it can replace and save them."""

    def __init__(self, simulator: Simulator, settings: Any) -> None:
        self.simulator, self.settings = simulator, settings

    @abstractmethod
    def start(self, users: Tensor) -> Tensor:
        """The state of the users with these (B,) indices, as they begin an episode."""

    @abstractmethod
    def step(
        self, state: Tensor, users: Tensor, l_reward: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The new state, and (B,) return days from 1 to 11, where 11 is churn.

        It is given only the users whose sessions just ended: their indices, their sessions' mean
        L-rewards, and a uniform number each.
        """


class FittedReturn(ReturnRule):
    """The fitted hazards, with lambda x (the session's mean L-reward - the log's) on each logit."""

    def __init__(self, simulator: Simulator, settings: Any) -> None:
        super().__init__(simulator, settings)
        if simulator.returns is None:
            raise InputError(
                f"{simulator.name} has no timestamps, so its simulator has no return model. Use "
                "the listwise or session task, or name a return rule of your own in env.returns."
            )
        self._model, catalogue = simulator.returns, simulator.catalogue
        weights = settings.reward_weights or catalogue.behaviours.positives
        self._logged_reward = catalogue.base_rates @ catalogue.behaviours.weights(weights)

    def start(self, users: Tensor) -> Tensor:
        return self._model.logged_activity[users]

    def step(
        self, state: Tensor, users: Tensor, l_reward: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        effect = self.settings.lambda_ * (l_reward - self._logged_reward)
        days = draw_day((self._model(users, state) + effect[:, None]).sigmoid(), noise)
        return after_gap(state, days), days


def checked_days(rule: ReturnRule, days: Tensor, users: int) -> Tensor:
    if not (
        isinstance(days, Tensor)
        and days.shape == (users,)
        and torch.equal(days, days.long().clamp(1, CHURN).to(days.dtype))
    ):
        raise InputError(
            f"{type(rule).__name__}.step must return the state, then a tensor of shape ({users},) "
            f"of whole days from 1 to {CHURN}."
        )
    return days.long()
