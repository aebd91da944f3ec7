"""When a user ends a session."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class LeaveRule(ABC):
    """The env keeps the rule's state, a row for each user, so that it can replace and save them."""

    @abstractmethod
    def start(self, users: int) -> Tensor:
        """The state of users who begin a session."""

    @abstractmethod
    def step(self, state: Tensor, l_reward: Tensor, feedback: Tensor) -> tuple[Tensor, Tensor]:
        """After a request with (B,) L-rewards and (B, K, F) feedback: the new state, who leaves."""


class Temper(LeaveRule):
    """KuaiSim's rule. Temper falls by clip(2 - r, 0, 2) a request, and the user leaves below 1."""

    def __init__(self, initial: float) -> None:
        self._initial = initial

    def start(self, users: int) -> Tensor:
        return torch.full((users,), self._initial, dtype=torch.float64)

    def step(self, state: Tensor, l_reward: Tensor, feedback: Tensor) -> tuple[Tensor, Tensor]:
        temper = state + (l_reward - 2).clamp_(-2, 0)
        # Rewards are sixths, so a temper of exactly 1 is common: rounding must not decide it.
        return temper, temper < 1 - 1e-4
