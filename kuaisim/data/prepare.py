"""From a raw log to a Dataset: filter, index and sort."""

from bisect import bisect_left

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from kuaisim.data.attributes import Attributes
from kuaisim.data.dataset import Dataset, RawLog
from kuaisim.data.history import Histories
from kuaisim.errors import InputError

MIN_INTERACTIONS = 5


def prepare(log: RawLog, min_interactions: int = MIN_INTERACTIONS) -> Dataset:
    """Keep the users and items that have `min_interactions` rows among each other."""
    rows = log.rows[_core_of(log, min_interactions)]
    names = list(log.behaviours.names)
    # Rows that share a timestamp are ordered by content, so the order in the file decides nothing.
    rows = rows.sort_values(["user_id", "time", "item_id", "day", *names])
    users, user_ids = pd.factorize(rows["user_id"], sort=True)
    items, item_ids = pd.factorize(rows["item_id"], sort=True)
    feedback = torch.tensor(rows[names].to_numpy(bool)).contiguous()
    return Dataset(
        name=log.name,
        behaviours=log.behaviours,
        user_ids=user_ids,
        item_ids=item_ids,
        user_attributes=Attributes.encode(log.user_features.reindex(user_ids)),
        item_attributes=Attributes.encode(log.item_features.reindex(item_ids)),
        rows=Histories(len(user_ids), torch.tensor(users), torch.tensor(items), feedback),
        times=torch.tensor(rows["time"].to_numpy(np.int64)),
        days=torch.tensor(rows["day"].to_numpy(np.int64)),
    )


def core(users: NDArray[np.intp], items: NDArray[np.intp], least: int) -> NDArray[np.intp]:
    """The rows left by dropping users and items with fewer than `least`, until none has."""
    rows = np.arange(len(users))
    while True:
        enough = (np.bincount(users)[users] >= least) & (np.bincount(items)[items] >= least)
        if enough.all():
            return rows
        rows, users, items = rows[enough], users[enough], items[enough]


def _core_of(log: RawLog, least: int) -> NDArray[np.bool_]:
    users, items = pd.factorize(log.rows["user_id"])[0], pd.factorize(log.rows["item_id"])[0]
    kept = np.zeros(len(users), bool)
    kept[core(users, items, least)] = True
    if not kept.any():
        limits = range(1, min(least, len(users) + 1))
        highest = bisect_left(limits, True, key=lambda limit: not len(core(users, items, limit)))
        raise InputError(
            f"no rows of {log.name} are left once users and items with fewer than {least} "
            f"interactions are dropped. Use --min-interactions {highest} or lower."
        )
    return kept
