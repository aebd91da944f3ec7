"""What an algorithm and its encoder are built for."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from kuaisim.core.devices import moved
from kuaisim.ranking.candidates import Candidates
from kuaisim.simulator.catalogue import VECTOR_WIDTH, Catalogue


@dataclass(frozen=True)
class Problem:
    """All that an algorithm may know beyond its observations.

    The platform builds it, and an algorithm or an encoder has it as `self.problem`.

    Example:
        ```python
        from kuaisim.extend import Problem

        catalogue = kuaisim.load_simulator("sims/kuairand").catalogue
        problem = Problem(catalogue, 6, "hyper", catalogue.behaviours.weights({"is_click": 1}))
        print(problem.action_width, problem.catalogue.item_attribute("tag").values)
        ```
    """

    catalogue: Catalogue
    """The `Catalogue`, which holds the items' vectors, rates and attributes, such as tags."""
    slate_size: int
    """K, the number of items in a slate."""
    action: str
    """The kind of action: `slate` for items, `hyper` for a vector that scores the items, or
    `fusion` for weights of the behaviours."""
    reward_weights: Tensor
    """(F,) each behaviour's weight in the item rewards that it trains on.

    If the reward has an amount, these and `Batch.feedback` have A more columns, for the amounts in
    units of `catalogue.amounts`. The weights' sizes then sum to 1, so that learning rates suit
    seconds and money as they suit clicks.
    """
    skips_history: bool = True
    """Whether the env leaves out the user's history when it makes a slate from a vector action."""
    candidates: Candidates | None = None
    """The items that each user may be shown, or None if any item may be."""
    indexed: bool = False
    """Whether the catalogue is searched through an index, as the env's `retrieval` decides."""

    @property
    def action_width(self) -> int:
        """The length of an action: K for a slate, 32 for a hyper-action, and F for fusion
        weights."""
        fusion = len(self.catalogue.behaviours)
        return {"slate": self.slate_size, "hyper": VECTOR_WIDTH, "fusion": fusion}[self.action]

    def to(self, device: torch.device) -> Self:
        """Return the same problem with its catalogue, weights and candidates on `device`."""
        if device == self.reward_weights.device:
            return self
        candidates = None if self.candidates is None else self.candidates.to(device)
        return replace(moved(self, device), candidates=candidates)

    def __deepcopy__(self, memo: object) -> Self:
        """Skip the copy: a problem never changes, and a target network copies its encoder."""
        return self
