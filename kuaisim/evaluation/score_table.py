"""A ranker given as a table of user, item and score."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.paths import Location
from kuaisim.data.files.kinds import NUMBER
from kuaisim.data.files.sources import Source
from kuaisim.data.files.table import Column, open_table
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.observation import HISTORY, ITEMS, PADDING, USER
from kuaisim.simulator.catalogue import Catalogue

_MAX_POPULAR = 3 * HISTORY
"""A slate needs at most this many popular items, since it skips the history and scored items."""


class ScoreTable:
    """Shows a user's best unseen items. Where those run out, the most popular fill the slate."""

    def __init__(self, given: str | pd.DataFrame, catalogue: Catalogue) -> None:
        self._name = given if isinstance(given, str) else "the DataFrame"
        rows = _read(given)
        users, items = catalogue.user_indices(rows["user"]), catalogue.item_indices(rows["item"])
        known = (users >= 0) & (items >= 0)
        self._rows, self._unknown = len(rows), int((~known).sum())
        if not known.any():
            raise InputError(
                f"no row of {self._name} has both a user and an item of the simulator, such as "
                f"{catalogue.user_ids[0]} and {catalogue.item_ids[0]}. Use the log's own ids."
            )
        scores = rows["score"].to_numpy()[known.numpy()]
        users, items = users[known], items[known]
        order = np.lexsort([items, -scores, users])
        self._counts = users.bincount(minlength=catalogue.n_users)
        self._starts, self._items = self._counts.cumsum(0) - self._counts, items[order]
        self._popular = catalogue.item_counts.argsort(descending=True, stable=True)[:_MAX_POPULAR]
        self._filled = self._shown = 0

    def slates(self, env: TaskEnv, observation: Tensor) -> Tensor:
        users, size = observation[:, USER].long(), env.settings.slate_size
        ranks = torch.arange(HISTORY + size)
        scored = self._items[(self._starts[users, None] + ranks).clamp_max(len(self._items) - 1)]
        scored = scored.where(ranks < self._counts[users, None], PADDING)
        popular = self._popular[: HISTORY + 2 * size].expand(len(users), -1)
        seen = observation[:, ITEMS]
        is_repeat = _within(popular, seen) | _within(popular, scored)
        skip = [_within(scored, seen) | (scored < 0), is_repeat]
        candidates = torch.cat([scored, popular], 1)
        # In a catalogue too small to avoid them, seen items come before the padding.
        chosen = (torch.cat(skip, 1).int() + (candidates < 0)).argsort(stable=True)[:, :size]
        self._filled += int((chosen[env.active] >= len(ranks)).sum())
        self._shown += chosen[env.active].numel()
        return candidates.gather(1, chosen)

    def notes(self) -> list[str]:
        unknown = (
            f"{self._unknown:,} of the {self._rows:,} rows of {self._name} have a user or an item "
            "that is not in the simulator, and are not used."
        )
        filled = (
            f"{self._filled / max(1, self._shown):.1%} of the items shown are popular ones, where "
            f"{self._name} had no unseen item left for the user."
        )
        return [unknown] * bool(self._unknown) + [filled] * bool(self._filled)


def table_content(name: str) -> bytes:
    if (content := Location.of(name).read()) is None:
        raise InputError(f"there is no table of scores {name}. Give the path of one file.")
    return content


def _within(items: Tensor, others: Tensor) -> Tensor:
    return (items[:, :, None] == others[:, None]).any(2)


def _read(given: str | pd.DataFrame) -> pd.DataFrame:
    if isinstance(given, pd.DataFrame):
        return _rows(given)
    location = Location.of(given)
    if location.local is not None and location.is_file():
        return _rows(location.local)
    with TemporaryDirectory(prefix="kuaisim-") as folder:
        (copy := Path(folder, Path(location.path).name)).write_bytes(table_content(given))
        return _rows(copy)


def _rows(source: Source) -> pd.DataFrame:
    with open_table([source], ["score"], ["user_id", "item_id", "user", "item"]) as table:
        columns = {"score": Column("score", NUMBER)}
        for key in ("user", "item"):
            name = f"{key}_id" if f"{key}_id" in table.names else key
            if name not in table.names:
                raise InputError(
                    f"{table.origin} has no column {key}_id. "
                    "A table of scores has user_id, item_id and score."
                )
            columns[key] = table.ids(name)
        rows = table.frame(columns).drop_duplicates()
        if len(duplicates := rows[rows.duplicated(["user", "item"])]):
            user, item = duplicates[["user", "item"]].iloc[0]
            raise InputError(
                f"{table.origin} has two scores for user {user} and item {item}. Remove one."
            )
        return rows
