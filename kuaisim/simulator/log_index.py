"""A log's ids, and the indices that stand for them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kuaisim.data.behaviours import Behaviours
from kuaisim.data.files.sources import check_exact_ids


@dataclass(frozen=True)
class LogIndex:
    """All that is needed to call a ranker in the log's own ids. It takes no fitting."""

    behaviours: Behaviours
    """The F kinds of feedback, as `Behaviours`."""
    user_ids: pd.Index
    """Each user's id in the log, by user index."""
    item_ids: pd.Index
    """Each item's id in the log, by item index."""
    item_counts: Tensor
    """(N,) how often each item was shown."""

    @property
    def n_users(self) -> int:
        """U, the number of users."""
        return len(self.user_ids)

    @property
    def n_items(self) -> int:
        """N, the number of items."""
        return len(self.item_ids)

    def user_indices(self, ids: Iterable[object]) -> Tensor:
        """Look up the log's user ids, given as text or numbers. An unknown id gives -1."""
        return torch.tensor(self._user_texts.get_indexer(as_text(ids)))

    def item_indices(self, ids: Iterable[object]) -> Tensor:
        """Look up the log's item ids, given as text or numbers. An unknown id gives -1."""
        return torch.tensor(self._item_texts.get_indexer(as_text(ids)))

    @cached_property
    def _user_texts(self) -> pd.Index:
        return self.user_ids.astype(str)

    @cached_property
    def _item_texts(self) -> pd.Index:
        return self.item_ids.astype(str)


def as_text(ids: Any) -> pd.Index:
    """Convert ids to text. pandas often turns integers into floats, and 7.0 still means id 7."""
    values = pd.Series(ids)
    check_exact_ids(values)
    values = values.convert_dtypes()
    if values.dtype == object:  # The ids are of mixed types.
        values = values.map(lambda it: f"{it:.0f}" if isinstance(it, float) and it % 1 == 0 else it)
    return pd.Index(values.astype(str).str.strip())
