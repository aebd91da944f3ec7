"""The weights that are evaluated and exported: a running average of the acting ones."""

from collections.abc import Mapping

from torch import Tensor


class WeightAverage:
    """Polynomial-decay averaging (Shamir and Zhang, 2013), which needs no budget to be known.

    A constant learning rate leaves the last weights jittering by more than learners differ.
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
