"""Finding the pairs of outcomes that a log rules out, such as a purchase and no click."""

from typing import NamedTuple

import torch
from torch import Tensor

_MIN_ROWS, _MAX_CHANCE = 20, 1e-6
"""A pair that no row has is ruled out if each of the two has this many rows, and if independent
outcomes would miss each other this rarely. Otherwise a pair would be ruled out for being rare."""
_ROWS_AT_ONCE = 2**18


class Exclusion(NamedTuple):
    """Two behaviours, by index, and the two values that they never have in the same row."""

    earlier: int
    earlier_occurs: bool
    later: int
    later_occurs: bool


def find_exclusions(feedback: Tensor) -> list[Exclusion]:
    """Return the exclusions of (R, F) booleans, together with all those that they imply.

    Because the implied ones are listed, behaviours that are drawn in order never reach a later one
    that may neither occur nor fail to.
    """
    from scipy.stats import hypergeom  # A training worker never needs it.

    count = feedback.shape[1]
    # Outcome f is that behaviour f does not occur, and outcome F + f is that it does.
    parts = (torch.cat([~part, part], 1).float() for part in feedback.split(_ROWS_AT_ONCE))
    together = torch.stack([(part.T @ part).cpu() for part in parts]).double().sum(0)
    counts = together.diag().numpy()
    chance = torch.from_numpy(hypergeom.pmf(0, len(feedback), counts[:, None], counts))
    is_common = together.diag() >= _MIN_ROWS
    excluded = (together == 0) & (chance < _MAX_CHANCE) & is_common.outer(is_common)
    # If p excludes an outcome and q excludes its opposite, then p excludes q.
    for outcome in range(2 * count):
        excluded |= excluded[:, outcome].outer(excluded[(outcome + count) % (2 * count)])
    return [
        Exclusion(first % count, first >= count, second % count, second >= count)
        for first, second in excluded.nonzero().tolist()
        if first % count < second % count
    ]
