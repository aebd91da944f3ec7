"""The model of amounts, such as watch time or revenue, given the behaviours of the same row.

A row's class is its pattern of the few behaviours that say most about an amount. The amount is the
product of the user's, the item's and the context's factors for that class, and of a draw from the
class's logged residuals. `amount_fitting` finds them all.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class AmountModel:
    """A amounts, each with C classes."""

    bits: Tensor
    """(F, A) what each behaviour adds to the number of a row's class."""
    users: Tensor
    """(U, A, C) factors."""
    items: Tensor
    """(N, A, C) mean amounts, for a user and a context whose factors are 1."""
    contexts: Tensor
    """(codes, A, C) factors for the codes of `Contexts`. Those of code 0 are 1."""
    residuals: Tensor
    """(A, C, Q) equally likely values, whose mean is 1."""
    class_shares: Tensor
    """(A, 1 + F, C) maps 1 and the behaviours' probabilities to those of the classes. The map is
    exact where each behaviour implies the one before it, as a purchase implies a click."""

    def draw(
        self, users: Tensor, slates: Tensor, feedback: Tensor, noise: Tensor, contexts: Tensor
    ) -> Tensor:
        """Return (B, K, A) amounts, given as many uniform numbers and (B or 1, columns) codes."""
        classes = (feedback @ self.bits).long()
        amounts = torch.arange(classes.shape[-1], device=classes.device)
        factors = (self.users[users] * self.contexts[contexts].prod(1)).mT
        means = factors.gather(1, classes) * self.items[slates[..., None], amounts, classes]
        return means * self.residuals[amounts, classes, (noise * self.residuals.shape[-1]).long()]

    def behaviours_needed(self, weights: Tensor) -> int:
        """Count the first behaviours, up to the last that affects an amount with a weight."""
        used = (self.bits @ weights.abs()).nonzero()
        return int(used.max()) + 1 if len(used) else 0

    def expected(
        self,
        weights: Tensor,
        users: Tensor,
        slates: Tensor | None,
        probabilities: Tensor,
        context: Tensor,
    ) -> Tensor:
        """Return the (B, K) expected sum of the amounts, with (A,) weights.

        `probabilities` are those of the first behaviours. With no `slates`, K is all N items.
        """
        total = probabilities.new_zeros(probabilities.shape[:2])
        for amount in weights.nonzero()[:, 0].tolist():
            table = self.class_shares[amount]
            shares = table[0] + probabilities @ table[1 : 1 + probabilities.shape[-1]]
            items = self.items[:, amount] if slates is None else self.items[slates, amount]
            factors = self.users[users, amount] * self.contexts[context, amount].prod(0)
            total += weights[amount] * (shares.clamp_min(0) * items * factors[:, None]).sum(-1)
        return total
