"""Random numbers that are a pure function of a key and a counter.

A user's luck must not depend on who else is in the cohort or still active, or two policies could
not be compared in pairs. So there is no stream to consume: each number is a hash, built from
SplitMix64's constants (Steele, Lea and Flood, 2014) in wrapping int64 arithmetic.
"""

import torch
from torch import Tensor

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_FIRST = 0xBF58476D1CE4E5B9 - 2**64
_SECOND = 0x94D049BB133111EB - 2**64


def subkeys(keys: Tensor, counters: Tensor | int) -> Tensor:
    """An unrelated int64 key for each pair of key and counter."""
    mixed = torch.add(keys, torch.as_tensor(counters), alpha=_GOLDEN)
    mixed = _scramble(mixed)
    return mixed.bitwise_xor_(mixed >> 31)


def uniform(keys: Tensor, count: int) -> Tensor:
    """(B,) keys -> (B, count) floats strictly between 0 and 1. Column i is the same for any count."""
    counters = torch.arange(1, count + 1, device=keys.device).mul_(_GOLDEN)
    top_bits = _scramble(keys[:, None] + counters).bitwise_right_shift_(41)
    return top_bits.float().add_(2**22 + 0.5).div_(2**23)


def _scramble(values: Tensor) -> Tensor:
    values.bitwise_xor_(values >> 30).mul_(_FIRST)
    return values.bitwise_xor_(values >> 27).mul_(_SECOND)
