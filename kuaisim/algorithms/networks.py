"""Parts that the algorithms share."""

import copy
from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from kuaisim.envs.features import Features
from kuaisim.simulator.catalogue import Catalogue


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers of these widths, with LayerNorm and ReLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-2])


class PooledEncoder(nn.Sequential):
    """(B, WIDTH) observations -> (B, `width`) states, from means over the history."""

    width = 64

    def __init__(self, catalogue: Catalogue) -> None:
        features = Features(catalogue)
        super().__init__(features, mlp(features.width, 128, self.width), nn.LayerNorm(self.width))


class Targets(nn.ModuleDict):
    """Slowly following copies of the named networks."""

    def __init__(self, tau: float, **networks: nn.Module) -> None:
        super().__init__(copy.deepcopy(networks))
        self.requires_grad_(False)
        self._pairs = (
            list(self.parameters()),
            [parameter for network in networks.values() for parameter in network.parameters()],
        )
        self._tau = tau

    def follow(self) -> None:
        get_ema_multi_avg_fn(1 - self._tau)(*self._pairs, 0)


def adam(networks: Iterable[nn.Module], learning_rate: float) -> torch.optim.Optimizer:
    parameters = [parameter for network in networks for parameter in network.parameters()]
    return torch.optim.Adam(parameters, learning_rate, fused=True)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
    """One step on the optimizer's own parameters. No other gets a gradient."""
    optimizer.zero_grad()
    loss.backward(inputs=[p for group in optimizer.param_groups for p in group["params"]])
    optimizer.step()
    return loss.item()
