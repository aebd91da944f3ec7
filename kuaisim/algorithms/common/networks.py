"""The networks and optimizer helpers that the algorithms share."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.optim.swa_utils import get_ema_multi_avg_fn

from kuaisim.algorithms.base import Exploration
from kuaisim.algorithms.common.layers import mlp
from kuaisim.algorithms.common.optimizers import FusedAdam
from kuaisim.algorithms.encoders import STATE


class Actor(nn.Module):
    """Outputs unit vectors: only the direction of a hyper-action or of fusion weights matters."""

    def __init__(self, action_width: int) -> None:
        super().__init__()
        self.layers = mlp(STATE, 64, action_width)

    def forward(self, state: Tensor) -> Tensor:
        return normalize(self.layers(state))


class Critic(nn.Module):
    def __init__(self, action_width: int) -> None:
        super().__init__()
        self.layers = mlp(STATE + action_width, 128, 64, 1)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        # The scale makes a unit action's entries as large as the state's.
        value: Tensor = self.layers(torch.cat([state, action * action.shape[1] ** 0.5], 1))
        return value[:, 0]


def explore(action: Tensor, noise: float, exploration: Exploration | None) -> Tensor:
    """When exploring, add Gaussian noise of this standard deviation and normalise again."""
    if exploration is not None:
        draw = torch.randn(action.shape, generator=exploration.generator)
        action = normalize(action + noise * draw)
    return action.clamp(-1, 1)  # Rounding can put a unit vector's entry past 1.


def add_gumbel(logits: Tensor, generator: torch.Generator) -> None:
    """Add Gumbel noise in place, so that the top K are softmax draws without replacement."""
    logits -= torch.rand(logits.shape, generator=generator).log_().neg_().log_()


class TargetNetworks(nn.ModuleDict):
    """Holds copies of the named networks, which track them by Polyak averaging.

    Args:
        tau: How far a copy moves towards its network in each `polyak_update`.
        **networks: The networks to copy. Each copy is found under the same name.

    Example:
        ```python
        from kuaisim.extend import STATE, TargetNetworks, mlp

        critic = mlp(STATE, 64, 1)
        targets = TargetNetworks(0.01, critic=critic)
        next_values = targets["critic"](torch.zeros(4, STATE))
        targets.polyak_update()
        ```
    """

    def __init__(self, tau: float, **networks: nn.Module) -> None:
        # `deepcopy` does not copy what its memo already holds, so the copies share those tables.
        memo = {id(table): table for table in _fixed_tables(networks.values())}
        super().__init__(copy.deepcopy(networks, memo))
        self.requires_grad_(False)
        self._pairs = (
            list(self.parameters()),
            [parameter for network in networks.values() for parameter in network.parameters()],
        )
        self._originals = networks
        self._tau = tau

    def copy_networks(self) -> None:
        """Make each copy equal to its network. A learner with `init` begins with this."""
        for name, network in self._originals.items():
            self[name].load_state_dict(network.state_dict())

    def polyak_update(self) -> None:
        """Move each copy's weights towards its network's. Call it after an optimizer step."""
        get_ema_multi_avg_fn(1 - self._tau)(*self._pairs, 0)


def _fixed_tables(networks: Iterable[nn.Module]) -> list[Tensor]:
    """Return the tables that are not stored with the weights, such as the items' vectors."""
    together = nn.ModuleList(networks)
    stored = {id(tensor) for tensor in together.state_dict(keep_vars=True).values()}
    return [table for table in together.buffers() if table.dim() > 1 and id(table) not in stored]


class Counter(nn.Module):
    """A count that is stored with the weights, and that stays on the host, where it can be read."""

    count = 0

    def next(self) -> int:
        self.count += 1
        return self.count

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.count, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.count = int(state)


def adam(networks: Iterable[nn.Module], learning_rate: float) -> torch.optim.Optimizer:
    parameters = [parameter for network in networks for parameter in network.parameters()]
    return FusedAdam(parameters, learning_rate)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizer_step(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    """Take one gradient step and return the loss. Only the optimizer's parameters get gradients."""
    parameters = parameters_of(optimizer)
    for parameter in parameters:  # `zero_grad` costs a thirtieth of a small update.
        parameter.grad = None
    loss.backward(inputs=parameters)
    optimizer.step()
    return loss.detach()
