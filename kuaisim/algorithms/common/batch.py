"""A batch of experience, and helpers for its columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from kuaisim.core.host_waits import may_wait

Columns = dict[str, Tensor]
"""The fields of a `Batch` in one flat dict, as they are stored and sent."""

EXTRA = "extra/"


@dataclass(frozen=True)
class Batch:
    """Holds R user-steps. A field that `envs.step.Step` also has means the same there."""

    observation: Tensor
    action: Tensor
    slate: Tensor
    feedback: Tensor
    reward: Tensor
    immediate_reward: Tensor
    discount: Tensor
    """(R,) the weight of the next state's value: zero after a termination, not a truncation."""
    next_observation: Tensor
    terminated: Tensor
    truncated: Tensor
    session_end: Tensor
    return_day: Tensor
    first: Tensor
    """(R,) true where a user's consecutive steps begin. In replay it is always true."""
    extras: dict[str, Tensor]

    def __len__(self) -> int:
        return len(self.reward)

    def sums_ahead(self, values: Tensor, factors: Tensor | float) -> Tensor:
        """Compute `sums[i] = values[i] + factors[i] * sums[i + 1]` along each user's rows.

        With `reward` and `discount`, these are the returns to the end of what the batch holds.
        """
        factors = factors * ~self.first.roll(-1)
        offset = 1
        # Each pass doubles how far ahead a row's sum reaches.
        while factors.any() if may_wait() else offset < len(values):
            values = values + factors * values.roll(-offset)
            factors, offset = factors * factors.roll(-offset), 2 * offset
        return values

    def advantages(self, values: Tensor, next_values: Tensor, gae_lambda: float) -> Tensor:
        """Return the (R,) generalised advantage estimates (Schulman et al., 2016)."""
        errors = self.reward + self.discount * next_values - values
        return self.sums_ahead(errors, gae_lambda * self.discount)

    @classmethod
    def of(cls, columns: Mapping[str, Tensor]) -> Self:
        fields = {name: rows for name, rows in columns.items() if not name.startswith(EXTRA)}
        extras = {name.removeprefix(EXTRA): columns[name] for name in columns if name not in fields}
        fields["feedback"] = fields["feedback"].float()
        return cls(**fields, extras=extras)


def take(columns: Mapping[str, Tensor], rows: Tensor) -> Columns:
    return {name: column.index_select(0, rows) for name, column in columns.items()}


def concatenate(parts: Sequence[Mapping[str, Tensor]]) -> Columns:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def split(columns: Mapping[str, Tensor], cuts: int | list[int]) -> list[Columns]:
    """Split into `cuts` equal parts, or at the rows that `cuts` lists."""
    pieces = zip(*(column.tensor_split(cuts) for column in columns.values()), strict=True)
    return [dict(zip(columns, piece, strict=True)) for piece in pieces]
