"""A row's context: what is known before its item is chosen, such as the page of an app."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Self
from unicodedata import normalize

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.errors import InputError, unknown

MAX_VALUES = 256


@dataclass(frozen=True)
class Contexts:
    """The values of C context columns, as text. A missing value is the empty text.

    Each column lists first its value in the commonest context. That value has code 0, and every
    other value of any column has a code of its own. Values that differ only in case or in their
    Unicode form are one value, which is listed in its commonest spelling.
    """

    values: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, table: pd.DataFrame) -> Self:
        """List the values in a table that has a categorical column of text for each context."""
        values: dict[str, list[str]] = {}
        if not len(table.columns):
            return cls(values)
        # The counts are in a column without a name, since any name could be a context's.
        counts = table.groupby(list(table.columns), observed=True).size().reset_index(name="")
        counts = counts.astype(dict.fromkeys(table.columns, str))
        for name in table.columns:
            spellings = counts.groupby(name)[""].sum().sort_values(kind="stable").index
            usual = {_folded(text): text for text in spellings}
            counts[name] = [usual[_folded(text)] for text in counts[name]]
        counts = counts.groupby(list(table.columns), as_index=False).sum()
        commonest = counts.nlargest(1, "").iloc[0]
        for name in map(str, table.columns):
            others = sorted({*counts[name]} - {commonest[name]}, key=lambda text: (len(text), text))
            if len(others) >= MAX_VALUES:
                raise InputError(
                    f"the context column {name} has {len(others) + 1:,} different values, and the "
                    f"limit is {MAX_VALUES}. Group them, or remove the column from `context`."
                )
            values[name] = [commonest[name], *others]
        return cls(values)

    @property
    def n_codes(self) -> int:
        return 1 + sum(len(values) - 1 for values in self.values.values())

    @property
    def commonest(self) -> dict[str, str]:
        return {name: values[0] for name, values in self.values.items()}

    def encode(self, table: pd.DataFrame) -> Tensor:
        """Return the (R, C) codes of a table's rows. A value that is not listed gets -1.

        A column that the table lacks has its value in the commonest context.
        """
        offsets = accumulate((len(values) - 1 for values in self.values.values()), initial=0)
        codes = np.zeros((len(table), len(self.values)), np.int32)
        for column, (name, offset) in enumerate(zip(self.values, offsets, strict=False)):
            if name in table:
                rows, texts = pd.factorize(table[name])
                listed = pd.Index([*map(_folded, self.values[name])])
                places = listed.get_indexer(pd.Index([*map(_folded, texts)]))[rows]
                codes[:, column] = np.where(places > 0, places + offset, places)
        return torch.from_numpy(codes)

    def codes_of(self, given: Mapping[str, object]) -> Tensor:
        """Return the (C,) codes of one context. A column left out has its commonest value."""
        chosen = self.commonest
        for name, value in given.items():
            if not self.values:
                raise InputError(
                    f"context: this simulator was fitted without context columns, so it has no "
                    f"{name}. Name them under `context` in the log's description, and fit again."
                )
            if name not in self.values:
                raise InputError(f"context: {unknown('context column', name, self.values)}")
            chosen[name] = self._listed(name, value)
        return self.encode(pd.DataFrame([chosen]))[0]

    def _listed(self, name: str, value: object) -> str:
        """Find a value as YAML gives it: 1.0 is 1, true is the log's True, and null is missing."""
        text = "" if value is None else str(value).strip()
        text = text.removesuffix(".0") if isinstance(value, float) else text
        spellings = {True: ("true", "yes", "on"), False: ("false", "no", "off")}
        wanted = spellings[value] if isinstance(value, bool) else (_folded(text),)
        for listed in self.values[name]:
            if _folded(listed) in wanted:
                return listed
        raise InputError(f"context: {unknown(name, text, self.values[name])}")


def _folded(text: str) -> str:
    return normalize("NFKC", text).casefold()
