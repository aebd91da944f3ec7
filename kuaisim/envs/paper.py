"""What the `paper` preset restores of the original KuaiSim's envs, defects included."""

from typing import Any

import torch
from torch import Tensor

from kuaisim.core.seeding import generator
from kuaisim.envs.observation import ITEMS, NOTHING
from kuaisim.envs.plugins import Plugin
from kuaisim.simulator.response import State
from kuaisim.simulator.return_model import HORIZON
from kuaisim.simulator.simulator import Simulator

DEFAULTS = {"repeats": "allowed", "kappa": 1}
_VECTOR_WIDTH = 64
_NEXT_DAY, _PER_REWARD = 0.4, 0.1


def similarity(cosines: Tensor) -> Tensor:
    """From (B, K) mean cosines with the other items: each also meets itself, and all is shrunk."""
    size = cosines.shape[1]
    return (cosines * (size - 1) + 1) / (size * _VECTOR_WIDTH)


def unseen(observation: Tensor) -> Tensor:
    """The original's rankings do not skip the history."""
    blank = observation.clone()
    blank[:, ITEMS] = NOTHING
    return blank


class GeometricReturn(Plugin):
    """A day from 1 to 10, geometric in 0.4 + a random map of the state + 0.1 x the last reward."""

    def __init__(self, simulator: Simulator, settings: Any) -> None:
        super().__init__(simulator, settings)
        states = _numbers(simulator.start_states)
        self._centre, spread = states.mean(0), states.std(0, correction=0)
        varies = spread > 1e-4
        # As an untrained linear layer's weights, on the columns that vary, once standardised.
        weights = 2 * torch.rand(len(spread), generator=generator(0, "paper"), device="cpu") - 1
        self._weights = (weights.to(spread.device) / spread / varies.sum().sqrt()).where(varies, 0)

    def days(self, state: State, l_reward: Tensor, noise: Tensor) -> Tensor:
        personal = (_numbers(state) - self._centre) @ self._weights
        chance = (_NEXT_DAY + personal + _PER_REWARD * l_reward).clamp(0.001, 0.999)
        shares = ((1 - chance).log()[:, None] * torch.arange(HORIZON)).softmax(1)
        return 1 + (shares.cumsum(1)[:, :-1] < noise[:, None]).sum(1)


def _numbers(state: State) -> Tensor:
    return torch.cat(
        [it.reshape(len(it), -1) for it in state.values() if it.is_floating_point()], 1
    )
