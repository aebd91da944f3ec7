"""The interface between the envs and any model of how users respond."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Literal, Self

from torch import Tensor, nn

from kuaisim.core.settings import Settings
from kuaisim.data.history import Histories
from kuaisim.simulator.catalogue import Catalogue

KAPPA = 0.8
"""By default, each request keeps this share of a state's distance from its starting value."""
MAX_SHIFT = 30
"""A larger shift of a logit would decide nothing more, and could overflow."""

Preset = Literal["calibrated", "paper"]
"""`paper` restores the original KuaiSim's objective and dynamics, defects included."""

State = dict[str, Tensor]
"""The state of B users: a dict of tensors, each of which has a row for each user."""

Noise = Callable[[int], Tensor]
"""Given n, returns the (B, n) uniform numbers of these users at this request."""


class ResponseModel(nn.Module, ABC):
    """How users respond to a slate, and how that changes them.

    A model is rebuilt from the catalogue, its settings, its preset and its `state_dict`. No
    method changes the state that it is given.
    """

    name: ClassVar[str]
    settings_type: ClassVar[type[Settings]] = Settings
    users_change: ClassVar[bool] = False
    """Whether `advance` changes a state, and so whether `kappa` has any effect."""
    has_worlds: ClassVar[bool] = False
    """Whether the model knows how uncertain it is, and so defines `in_world`."""

    def __init__(self, catalogue: Catalogue, settings: Settings, preset: Preset) -> None:
        super().__init__()
        self.settings, self.preset = settings, preset

    @abstractmethod
    def start(self, histories: Histories) -> State:
        """Return the state of each of the catalogue's U users after their logged rows."""

    def draw_users(self, state: State, noise: Noise) -> State:
        """Return the state in which these rows of `start` begin an episode.

        By default it is the same. A model with a posterior draws each user from it.
        """
        return state

    def in_world(self, world: int) -> Self:
        """Return the model with this numbered draw of what all users share."""
        raise NotImplementedError

    @abstractmethod
    def draw(self, state: State, slates: Tensor, noise: Tensor) -> Tensor:
        """(B, K) items and (B, K, F) uniform numbers -> (B, K, F) float zeros and ones."""

    @abstractmethod
    def probabilities(self, state: State, slates: Tensor | None, behaviours: int) -> Tensor:
        """Return the marginals of the first `behaviours`, which may be cheaper than all F.

        The result is (B, K, behaviours) for (B, K) items, or (B, N, behaviours) for None.
        """

    def shifted_probabilities(self, state: State, slates: Tensor | None, shifts: Tensor) -> Tensor:
        """Return the marginals of `draw` under `shifted_noise`, given `shifts` of their shape.

        The default is exact if the behaviours are drawn independently.
        """
        plain = self.probabilities(state, slates, shifts.shape[-1])
        return (plain.logit() + shifts).sigmoid()

    def advance(
        self, state: State, slates: Tensor, feedback: Tensor, kappa: float, noise: Noise
    ) -> State:
        """Return the state after a request, under the env's `kappa`. By default it is unchanged."""
        return state


def shifted_noise(noise: Tensor, shifts: Tensor) -> Tensor:
    """Change uniform noise so that the logit of any event `noise < p` rises by `shifts`."""
    return noise / (noise + (1 - noise) * shifts.clamp(-MAX_SHIFT, MAX_SHIFT).exp())


def select(state: State, rows: Tensor | slice) -> State:
    return {name: tensor[rows] for name, tensor in state.items()}
