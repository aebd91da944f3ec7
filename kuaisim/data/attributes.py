"""Categorical features of users or items, as codes into one vocabulary."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

MAX_VALUES = 256
"""A column keeps this many of its commonest values; the rest count as empty."""
MAX_NAMES = 4096
"""With over 16 columns, each keeps fewer, so that there are no more than this in all."""
_ALL = slice(None)


@dataclass(frozen=True)
class Attributes:
    """Each row's features, such as `tag=39`: code c stands for `names[c - 1]`, and 0 pads."""

    codes: Tensor
    names: tuple[str, ...]

    @classmethod
    def encode(cls, table: pd.DataFrame) -> Self:
        """From a table whose cells each hold a value, a list of values or nothing."""
        names: list[str] = []
        blocks = []
        for column, cells in table.reset_index(drop=True).items():
            values = cells.explode().dropna().astype(str)
            counts = values.value_counts().sort_index().sort_values(ascending=False, kind="stable")
            kept = counts.index[: min(MAX_VALUES, MAX_NAMES // table.shape[1])]
            values = values[values.isin(kept)]
            if values.empty:
                continue
            places = values.groupby(level=0).cumcount().to_numpy()
            block = np.zeros((len(table), places.max() + 1), np.int32)
            block[values.index, places] = len(names) + 1 + kept.get_indexer(pd.Index(values))
            blocks.append(block)
            names += [f"{column}={value}" for value in kept]
        codes = np.hstack(blocks) if blocks else np.zeros((len(table), 1), np.int32)
        return cls(torch.from_numpy(codes), tuple(names))

    def one_hot(self, rows: slice = _ALL) -> Tensor:
        """(rows, len(names)) floats."""
        codes = self.codes[rows].long()
        return torch.zeros(len(codes), len(self.names) + 1).scatter_(1, codes, 1.0)[:, 1:]
