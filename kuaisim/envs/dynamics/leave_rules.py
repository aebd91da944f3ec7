"""When a user ends a session."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.simulator.simulator import Simulator


class LeaveRule(ABC):
    """The env keeps the rule's state, a row for each user, so that it can replace and save them."""

    def __init__(self, simulator: Simulator, settings: Any) -> None:
        self.simulator, self.settings = simulator, settings

    @abstractmethod
    def start(self, users: Tensor) -> Tensor:
        """The state of the users with these (B,) indices, as they begin a session."""

    @abstractmethod
    def step(
        self, state: Tensor, l_reward: Tensor, feedback: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The new state, and (B,) booleans for who leaves.

        It is given a request's (B,) L-rewards and (B, K, F) feedback, and (B,) uniform numbers.
        """


class Temper(LeaveRule):
    """KuaiSim's rule. Temper falls by clip(2 - r, 0, 2) a request, and the user leaves below 1."""

    def start(self, users: Tensor) -> Tensor:
        return torch.full(users.shape, self.settings.initial_temper, dtype=torch.float64)

    def step(
        self, state: Tensor, l_reward: Tensor, feedback: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        temper = state + (l_reward - 2).clamp_(-2, 0)
        # Rewards are sixths, so a temper of exactly 1 is common: rounding must not decide it.
        return temper, temper < 1 - 1e-4


class FixedLength(LeaveRule):
    """Everyone leaves after the env's `requests`."""

    def start(self, users: Tensor) -> Tensor:
        return torch.zeros_like(users)

    def step(
        self, state: Tensor, l_reward: Tensor, feedback: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        return state + 1, state + 1 >= self.settings.requests


def check_leavers(rule: LeaveRule, leaves: Tensor, users: int) -> None:
    if not (isinstance(leaves, Tensor) and leaves.shape == (users,) and leaves.dtype == torch.bool):
        raise InputError(
            f"{type(rule).__name__}.step must return the state, then a boolean tensor of shape "
            f"({users},) for who leaves."
        )
