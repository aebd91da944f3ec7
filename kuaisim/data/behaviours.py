"""The kinds of feedback that a log records."""

from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

from kuaisim.core.errors import InputError, unknown
from kuaisim.core.settings import Settings

MAX_BEHAVIOURS = 16
"""The limit exists because models keep a table with a row for each of the 2^F feedback patterns."""


class Behaviours(Settings):
    """A data set's F binary behaviours, in the order of every feedback tensor's last dimension."""

    names: tuple[str, ...]
    """The behaviours' names."""
    primary: str
    """The main behaviour, such as a click, which is the session task's default reward."""
    negative: tuple[str, ...] = ()
    """The behaviours that are signs of harm, such as a dislike."""

    def __len__(self) -> int:
        return len(self.names)

    @property
    def primary_index(self) -> int:
        """The position of the primary behaviour in `names`."""
        return self.names.index(self.primary)

    @property
    def positives(self) -> dict[str, float]:
        """A weight of 1 for each behaviour that is not negative, by name."""
        return {name: 1 for name in self.names if name not in self.negative}

    def weights(self, by_name: Mapping[str, float]) -> Tensor:
        """Turn weights by name into an (F,) tensor, with 0 for the other behaviours."""
        for name in by_name:
            if name not in self.names:
                raise unknown("behaviour", name, self.names)
        return torch.tensor([float(by_name.get(name, 0)) for name in self.names])


def check_count(behaviours: int) -> None:
    if behaviours > MAX_BEHAVIOURS:
        raise InputError(
            f"the log has {behaviours} behaviours, and the limit is {MAX_BEHAVIOURS}. "
            "Choose some under `behaviours` in a YAML description."
        )


def pack(feedback: Tensor) -> Tensor:
    """(..., F) zeros and ones -> (...) int32 codes, with behaviour f in bit f."""
    values = _bit_values.__wrapped__ if torch.compiler.is_compiling() else _bit_values
    return (feedback.float() @ values(feedback.shape[-1], feedback.device)).int()


def unpack(codes: Tensor, behaviours: int) -> Tensor:
    """(...) codes -> (..., F) float zeros and ones."""
    return (codes.unsqueeze(-1) >> torch.arange(behaviours, device=codes.device) & 1).float()


@cache
def _bit_values(behaviours: int, device: torch.device) -> Tensor:
    return 2.0 ** torch.arange(behaviours, device=device)
