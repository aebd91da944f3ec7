"""The rules that decide when a user ends a session."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from kuaisim.envs.plugins import Plugin, check_step


class LeaveRule(Plugin, ABC):
    """Decides after each request who ends their session.

    Name a subclass in the env's setting `leave`, as in `leave="my.module:Boredom"`. It can read
    `self.simulator` and the env's `self.settings`. See examples/leave_rule.py.
    """

    @abstractmethod
    def start(self, users: Tensor) -> Tensor:
        """Return the state of the users with these (B,) indices as they begin a session."""

    @abstractmethod
    def step(
        self, state: Tensor, l_reward: Tensor, feedback: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the new state, and (B,) booleans that are true for the users who leave.

        `l_reward` is (B,), `feedback` is (B, K, F), and `noise` is (B,) uniform random numbers.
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
    """Every user leaves after the number of requests in the setting `requests`."""

    def start(self, users: Tensor) -> Tensor:
        return torch.zeros_like(users)

    def step(
        self, state: Tensor, l_reward: Tensor, feedback: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        return state + 1, state + 1 >= self.settings.requests


def step_leave_rule(
    rule: LeaveRule, state: Tensor, l_reward: Tensor, feedback: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    # A custom rule may change its state in place, and a snapshot may share that tensor.
    state, leaves = rule.step(state.clone(), l_reward, feedback, noise)
    expected = f"a boolean tensor of shape ({len(noise)},) for who leaves"
    check_step(rule, leaves, len(noise), lambda values: values.dtype == torch.bool, expected)
    return state, leaves
