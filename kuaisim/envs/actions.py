"""The action spaces, and how an action of each becomes a slate."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from kuaisim.core.devices import Subset, can_synchronise
from kuaisim.core.errors import InputError
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.index import ItemIndex, catalogue_ranker
from kuaisim.ranking.pools import POOL_SIZE, Pools
from kuaisim.ranking.topk import only_candidates
from kuaisim.simulator.catalogue import VECTOR_WIDTH, Catalogue
from kuaisim.simulator.observation import REQUEST
from kuaisim.simulator.response import Noise, State


class NotANumberError(InputError, FloatingPointError):
    """An action holds NaN. A sweep takes a `FloatingPointError` to mean that training diverged."""


class Actions(ABC):
    """Turns one kind of action into slates. `space` describes a single user's action."""

    kind: ClassVar[str]
    space: spaces.Box | spaces.MultiDiscrete

    def __init__(self, catalogue: Catalogue, slate_size: int, indexed: bool = False) -> None:
        if slate_size > catalogue.n_items:
            raise InputError(
                f"slate_size is {slate_size}, with only {catalogue.n_items} items. Lower it."
            )
        self.slate_size = slate_size
        self.candidates: Candidates | None = None
        self.absent: Tensor | None = None
        """Without autoreset, (B,) true for the users who have left, whose slates are dropped."""
        self.state: State = {}
        """This lasts from one request to the next. It is replaced, never changed in place."""

    def checked(self, action: object, users: int, device: torch.device) -> Tensor:
        """Return the users' actions as a tensor on the device, or raise an InputError."""
        try:
            tensor = (
                action.detach() if isinstance(action, Tensor) else torch.tensor(np.asarray(action))
            )
        except (TypeError, ValueError):
            raise InputError(f"a {self.kind} action must be an array of numbers.") from None
        expected = (users, *self.space.shape)
        if tensor.shape != expected:
            raise InputError(
                f"the action has shape {tuple(tensor.shape)}, and action={self.kind!r} takes "
                f"{expected}, a row for each user. Reshape it, or choose another `action`."
            )
        return self._checked_values(tensor.to(device))

    def _checked_values(self, action: Tensor) -> Tensor:
        _check_range(
            action, -1, 1, "Clip or squash the action, and check that it has not diverged."
        )
        return action.float()

    @abstractmethod
    def slates(self, action: Tensor, observation: Tensor, noise: Noise | None) -> Tensor:
        """Return the (B, K) slates of checked actions. Only fusion weights need `noise`."""


class SlateActions(Actions):
    """The action is the slate itself: K item indices.

    An item outside the user's candidates is replaced by their most popular unused one.
    """

    kind = "slate"

    def __init__(self, catalogue: Catalogue, slate_size: int, indexed: bool = False) -> None:
        super().__init__(catalogue, slate_size)
        self._last, self._popularity = catalogue.n_items - 1, catalogue.item_counts
        self.replaced: Tensor | None = None
        """(B,) how many items of each user's last slate were replaced, if there are candidates."""
        self.space = spaces.MultiDiscrete([catalogue.n_items] * slate_size)

    def _checked_values(self, action: Tensor) -> Tensor:
        hint = "A slate holds integer indices into `simulator.item_ids`, not the log's ids."
        if action.is_floating_point() or action.dtype == torch.bool:
            found = "NaN" if action.isnan().any() else f"{action.dtype} values"
            raise InputError(f"the slates hold {found}. {hint}")
        slates = action.to(torch.int64, copy=True)
        _check_range(slates, 0, self._last, hint)
        return slates

    def slates(self, action: Tensor, observation: Tensor, noise: Noise | None) -> Tensor:
        if self.candidates is None:
            return action
        allowed = only_candidates(action, observation, self.candidates, self._popularity)
        self.replaced = (allowed != action).sum(1)
        return allowed


class HyperActions(Actions):
    """The action is 32 floats in [-1, 1]. The unseen items that best match it form the slate."""

    kind = "hyper"

    def __init__(self, catalogue: Catalogue, slate_size: int, indexed: bool = False) -> None:
        super().__init__(catalogue, slate_size)
        self._catalogue = catalogue
        self._ranker = catalogue_ranker(catalogue, indexed)
        self.space = spaces.Box(-1, 1, (VECTOR_WIDTH,), np.float32)

    def slates(self, action: Tensor, observation: Tensor, noise: Noise | None) -> Tensor:
        if self.candidates is not None and isinstance(self._ranker, ItemIndex):
            # The env has been restricted since it was made, and an index takes no candidates.
            self._ranker = catalogue_ranker(self._catalogue, indexed=False)
        return self._ranker.forward(action, observation, self.slate_size, None, self.candidates)


class FusionActions(Actions):
    """The action is F weights in [-1, 1] on the ranker's scores of the session's pool."""

    kind = "fusion"

    def __init__(
        self, catalogue: Catalogue, slate_size: int, indexed: bool = False, pool: int = POOL_SIZE
    ) -> None:
        super().__init__(catalogue, slate_size)
        if len(catalogue.behaviours) < 2:
            raise InputError(
                "fusion weights need two behaviours or more, and this simulator has one. "
                "Fit it to a log with more."
            )
        self._pools = Pools(catalogue, pool, indexed)
        self.true_scores: Callable[[Tensor], Tensor] | None = None
        """If set, it maps (B, P) items to (B, F, P) scores, which replace the ranker's."""
        self.space = spaces.Box(-1, 1, (len(catalogue.behaviours),), np.float32)

    def slates(self, action: Tensor, observation: Tensor, noise: Noise | None) -> Tensor:
        assert noise is not None
        starting = observation[:, REQUEST] == 0
        if self.absent is not None and (starting | self.absent).all():
            starting |= self.absent  # Nobody needs their old pool.
        rows = Subset(starting)
        if not rows.is_empty:
            if rows.is_all:  # Free the old pools first, since they are most of an env's memory.
                self.state = {}
            uniform = rows.of(noise(1 + self._pools.size))
            drawn = self._pools.draw(rows.of(observation), uniform, self.candidates)
            self.state = rows.put_state(self.state, drawn) if self.state else drawn
        pools = self.state
        if self.true_scores is not None:
            pools = pools | {"scores": self.true_scores(pools["items"].clamp_min(0))}
        return self._pools.top(pools, action, observation, self.slate_size, self.candidates)


ACTIONS: dict[str, type[Actions]] = {
    kind.kind: kind for kind in (SlateActions, HyperActions, FusionActions)
}


def _check_range(action: Tensor, low: int, high: int, hint: str) -> None:
    if not can_synchronise():
        return
    smallest, largest = action.aminmax()
    if not low <= smallest.item() <= largest.item() <= high:  # NaN fails every comparison.
        row, column = (~((action >= low) & (action <= high))).nonzero()[0].tolist()
        value = action[row, column].item()
        raise (NotANumberError if value != value else InputError)(
            f"the action of user {row} holds {'NaN' if value != value else value}, "
            f"outside [{low}, {high}]. {hint}"
        )
