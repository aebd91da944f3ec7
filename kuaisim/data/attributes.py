"""Categorical features of users or items, as codes into one vocabulary."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from kuaisim.core.errors import unknown

MAX_VALUES = 256
"""A column keeps this many of its commonest values. The rest count as missing."""
MAX_NAMES = 4096
"""With over 16 columns, each column keeps fewer values, so that the total stays within this."""
_ALL = slice(None)


@dataclass(frozen=True)
class Attribute:
    """One feature of N items, such as their tags. An item may have several values, or none.

    Get one from `catalogue.item_attribute(name)`, and index its tensors with item indices.

    Example:
        ```python
        tags = kuaisim.load_simulator("sims/kuairand").catalogue.item_attribute("tag")
        slates = torch.tensor([[0, 1, 2], [3, 4, 5]])
        print(tags.values, tags.first[slates], tags.has(3)[slates])
        ```
    """

    name: str
    """The feature's name in the log."""
    values: tuple[str, ...]
    """The V values, as text."""
    first: Tensor
    """(N,) the index of each item's first value, or V if it has none."""
    multi_hot: Tensor
    """(N, V) booleans that mark all of each item's values."""

    def has(self, value: object) -> Tensor:
        """Return (N,) booleans that are true for the items with this value."""
        if str(value) not in self.values:
            raise unknown(f"value of {self.name}", str(value), self.values)
        return self.multi_hot[:, self.values.index(str(value))]


@dataclass(frozen=True)
class Attributes:
    """The features of all users or of all items, such as `tag=39`.

    `codes` has a row for each of them. Code c stands for `names[c - 1]`, and 0 is padding.
    """

    codes: Tensor
    names: tuple[str, ...]
    vectors: Tensor | None = None
    """(N, up to 64) the principal components of the items' text or vectors, if the log has any."""

    @classmethod
    def encode(cls, table: pd.DataFrame) -> Self:
        """Encode a table in which each entry is a value, a list of values or missing."""
        names: list[str] = []
        blocks = []
        for column, entries in table.reset_index(drop=True).items():
            values = entries.explode().dropna().astype(str)
            counts = values.value_counts().sort_index().sort_values(ascending=False, kind="stable")
            kept = counts.index[: min(MAX_VALUES, MAX_NAMES // table.shape[1])]
            values = values[values.isin(kept)]
            if values.empty:
                continue
            codes = len(names) + 1 + kept.get_indexer(pd.Index(values))
            blocks.append(_block(pd.Series(codes, values.index), len(table)))
            names += [f"{column}={value}" for value in kept]
        return cls(_side_by_side(blocks, len(table)), tuple(names))

    def encode_alike(self, table: pd.DataFrame) -> Self:
        """Encode another table with these names. Any other value counts as missing."""
        blocks = []
        for column, entries in table.reset_index(drop=True).items():
            labels = f"{column}=" + entries.explode().dropna().astype(str)
            codes = pd.Series(1 + pd.Index(self.names).get_indexer(pd.Index(labels)), labels.index)
            if codes.any():
                blocks.append(_block(codes[codes > 0], len(table)))
        return type(self)(_side_by_side(blocks, len(table)), self.names)

    def select(self, rows: Tensor | slice) -> Self:
        vectors = None if self.vectors is None else self.vectors[rows]
        return replace(self, codes=self.codes[rows], vectors=vectors)

    def joined(self, other: Self) -> Self:
        """Return these rows, and then those of `other`, which has the same names."""
        width = max(self.codes.shape[1], other.codes.shape[1])
        codes = [pad(part.codes, (0, width - part.codes.shape[1])) for part in (self, other)]
        vectors = [part.vectors for part in (self, other) if part.vectors is not None]
        return type(self)(torch.cat(codes), self.names, torch.cat(vectors) if vectors else None)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name.partition("=")[0] for name in self.names))

    def column(self, name: str) -> Attribute:
        prefix = f"{name}="
        positions = [place for place, label in enumerate(self.names) if label.startswith(prefix)]
        values = tuple(self.names[place].removeprefix(prefix) for place in positions)
        indices = self.codes.long() - 1 - positions[0]  # A column's codes are consecutive.
        is_own = (indices >= 0) & (indices < len(values))
        indices = indices.where(is_own, len(values))
        first = indices.gather(1, is_own.int().argmax(1, keepdim=True))[:, 0]
        marks = is_own.new_zeros(len(indices), len(values) + 1).scatter_(1, indices, True)
        return Attribute(name, values, first, marks[:, :-1])

    def one_hot(self, rows: slice = _ALL) -> Tensor:
        codes = self.codes[rows].long()
        return torch.zeros(len(codes), len(self.names) + 1).scatter_(1, codes, 1.0)[:, 1:]


def _block(codes: pd.Series, size: int) -> NDArray[np.int32]:
    """Lay out codes, which are indexed by their owners' positions, with a row for each owner."""
    positions = codes.groupby(level=0).cumcount().to_numpy()
    block = np.zeros((size, positions.max() + 1), np.int32)
    block[codes.index, positions] = codes
    return block


def _side_by_side(blocks: list[NDArray[np.int32]], size: int) -> Tensor:
    return torch.from_numpy(np.hstack(blocks) if blocks else np.zeros((size, 1), np.int32))
