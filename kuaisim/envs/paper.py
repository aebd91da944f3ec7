"""The original KuaiSim's behaviour, defects included, which the `paper` preset restores."""

import torch
from torch import Tensor

from kuaisim.core.seeding import generator
from kuaisim.envs.plugins import Plugin
from kuaisim.simulator.observation import ITEMS, PADDING, WIDTH
from kuaisim.simulator.response import State
from kuaisim.simulator.returns import HORIZON

DEFAULTS = {"repeats": "allowed", "kappa": 1}
_VECTOR_WIDTH = 64
_NEXT_DAY = 0.4
_PER_REWARD = 0.1


def similarity(cosines: Tensor) -> Tensor:
    """Convert (B, K) mean cosines: the original includes each item itself, and divides by 64."""
    size = cosines.shape[1]
    return (cosines * (size - 1) + 1) / (size * _VECTOR_WIDTH)


def without_history(observation: Tensor) -> Tensor:
    """Leave no item for a ranking to skip, as the original's rankings skip none."""
    blank = observation[:, :WIDTH].clone()
    blank[:, ITEMS] = PADDING
    return blank


class GeometricReturn(Plugin):
    """Draws a geometric day from 1 to 10, with p = 0.4 + a user term + 0.1 x the last reward."""

    def setup(self) -> None:
        states = _flatten(self.simulator.start_states)
        self._centre = states.mean(0)
        std = states.std(0, correction=0)
        varies = std > 1e-4
        # The user term is an untrained linear layer on the standardised columns that vary.
        weights = 2 * torch.rand(len(std), generator=generator(0, "paper"), device="cpu") - 1
        self._weights = (weights.to(std.device) / std / varies.sum().sqrt()).where(varies, 0)

    def start(self, users: Tensor) -> Tensor:
        return torch.zeros_like(users)

    def days(self, state: State, l_reward: Tensor, noise: Tensor) -> Tensor:
        personal = (_flatten(state) - self._centre) @ self._weights
        p = (_NEXT_DAY + personal + _PER_REWARD * l_reward).clamp(0.001, 0.999)
        probabilities = ((1 - p).log()[:, None] * torch.arange(HORIZON)).softmax(1)
        return 1 + (probabilities.cumsum(1)[:, :-1] < noise[:, None]).sum(1)


def _flatten(state: State) -> Tensor:
    floats = [values for values in state.values() if values.is_floating_point()]
    return torch.cat([values.reshape(len(values), -1) for values in floats], 1)
