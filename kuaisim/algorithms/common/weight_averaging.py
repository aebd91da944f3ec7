"""A running average of the policy's weights, which is what is evaluated and exported."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


class WeightAverage:
    """Polynomial-decay averaging (Shamir and Zhang, 2013), which needs no known training length.

    At a constant learning rate, the latest weights' noise exceeds the gaps between algorithms.
    """

    def __init__(self, share: float) -> None:
        """The average's mean age is about `share` of the training so far. Zero keeps the latest."""
        self._share, self._count = share, 0
        self.weights: dict[str, Tensor] = {}

    def add(self, weights: Mapping[str, Tensor]) -> None:
        step = 1 / (1 + self._share * self._count)
        self._count += 1
        self.weights = {
            name: self.weights[name].lerp(tensor, step)
            if step < 1 and tensor.is_floating_point()
            else tensor.clone()
            for name, tensor in weights.items()
        }

    def snapshot(self) -> dict[str, Any]:
        """The weights are never changed in place, so no copy is needed."""
        return {"count": self._count, "weights": self.weights}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._count, self.weights = snapshot["count"], snapshot["weights"]
