"""Random numbers that are a pure function of the seed, the episode, the request and their use.

These are common random numbers. A user's noise must not depend on who else is in the batch, or two
policies could not be compared in pairs. So the generator is counter-based: each number is a hash of
its counter, with SplitMix64's constants (Steele, Lea and Flood, 2014), in wrapping int64.
"""

from enum import IntEnum
from functools import cache

import torch
from torch import Tensor

from kuaisim.core.native.calls import array, call, can_use, empty
from kuaisim.simulator.observation import WIDTH


def _int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


_GOLDEN = 0x9E3779B97F4A7C15
_FIRST = _int64(0xBF58476D1CE4E5B9)
_SECOND = _int64(0x94D049BB133111EB)
# A counter has room for 2^16 numbers a use, 8 uses a request and 2^12 requests an episode.
_USE = 2**16 + 1
_REQUEST = 2**19 + 9
_EPISODE = 2**32 + 1


class Purpose(IntEnum):
    """What a request's random numbers are used for. Each use has numbers of its own."""

    FEEDBACK = 0
    DRIFT = 1
    POLICY = 2
    ENDINGS = 3
    POOL = 4
    SCENARIO = 5
    AMOUNTS = 6
    USER = 7


def episode_keys(seed: int | Tensor, episodes: Tensor) -> Tensor:
    """Return the (B,) keys of these episodes' first requests. `seed` must already be hashed."""
    return (episodes * _int64(_EPISODE * _GOLDEN)).add_(seed)


def next_request(keys: Tensor) -> Tensor:
    return keys + _int64(_REQUEST * _GOLDEN)


def uniform(keys: Tensor, use: Purpose, count: int) -> Tensor:
    """Return (B, count) floats strictly between 0 and 1. Column i is the same for any count."""
    if can_use(keys):
        users, numbers = len(keys), empty(torch.float32, len(keys), count)
        call("uniform", (array(keys, torch.int64, users), numbers), users, use, count)
        return numbers
    bits = keys[:, None] + _offsets(use, count, keys.device)
    bits.bitwise_xor_(bits >> 30).mul_(_FIRST)
    bits.bitwise_xor_(bits >> 27).mul_(_SECOND)
    # The top 23 bits are a signed integer, which is shifted and scaled to lie inside (0, 1).
    return bits.bitwise_right_shift_(41).float().add_(2**22 + 0.5).mul_(2.0**-23)


def from_observation(observation: Tensor, count: int) -> Tensor:
    """Hash each observation to `count` uniform numbers, so that a stochastic policy repeats."""
    columns = _offsets(Purpose.POLICY, WIDTH, observation.device)
    keys = (observation[:, :WIDTH] * (columns ^ columns >> 31)).sum(1)
    return uniform(keys, Purpose.POLICY, count)


def _offsets(use: Purpose, count: int, device: torch.device) -> Tensor:
    if not torch.compiler.is_compiling():
        return _cached_offsets(use, count, device)
    # The compiler would treat a product with `arange` as an index, and fold it without wrapping.
    return (torch.arange(count, device=device) + use * _USE).bitwise_xor(0).mul(_int64(_GOLDEN))


@cache
def _cached_offsets(use: Purpose, count: int, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device) + use * _USE) * _int64(_GOLDEN)
