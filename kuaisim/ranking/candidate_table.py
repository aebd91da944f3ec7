"""The `candidates` setting: a table of the log's ids, or the items of the log's last days."""

import os
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import pandas as pd
import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.settings import Settings
from kuaisim.data.files.id_tables import (
    content_digest,
    id_columns,
    open_id_table,
    table_content,
    table_name,
)
from kuaisim.ranking.candidates import Candidates
from kuaisim.simulator.catalogue import Catalogue

Given = str | pd.DataFrame | dict[str, int] | None


class _RecentDays(Settings):
    last_days: int = Field(ge=1, le=100_000)


def _check_setting(given: object) -> Given:
    if isinstance(given, dict):
        return _RecentDays.parse(given).model_dump()
    given = os.fspath(given) if isinstance(given, os.PathLike) else given
    if given is None or isinstance(given, pd.DataFrame) or (isinstance(given, str) and given):
        return given
    raise InputError(
        "expected the path of a CSV or Parquet file with item_id and optionally user_id, "
        f"or {{last_days: N}}, or in Python a DataFrame, not {given!r:.60}."
    )


CandidatesSetting = Annotated[Any, AfterValidator(_check_setting)]
"""A path or URI as text, a DataFrame, `{"last_days": N}`, or None."""


class CandidateTable(NamedTuple):
    candidates: Candidates | None
    notes: list[str]
    """They count the rows and the users that are not used."""


def read_candidates(given: Given, catalogue: Catalogue, slate_size: int) -> CandidateTable:
    """Read the setting's table. A user who has too few candidates for a slate is given none."""
    if given is None:
        return CandidateTable(None, [])
    if isinstance(given, dict):
        return CandidateTable(_recent_items(given["last_days"], catalogue, slate_size), [])
    name = table_name(given)
    rows = _cached_rows(given, candidates_digest(given)) if isinstance(given, str) else _rows(given)
    if rows.empty:
        raise InputError(f"{name} has no rows below its header. List the candidates there.")
    by_user = "user" in rows
    notes = []
    distinct = rows.drop_duplicates()
    if len(distinct) < len(rows) and not by_user:
        notes.append(
            f"{name} repeats items and has no user_id column, so its items are every user's "
            "candidates. If they differ by user, name that column user_id."
        )
    rows = distinct
    items = _indices(rows["item"], catalogue.item_indices)
    users = _indices(rows["user"], catalogue.user_indices) if by_user else torch.zeros_like(items)
    known = (users >= 0) & (items >= 0)
    if not known.any():
        wanted = f"an item of the simulator, such as {catalogue.item_ids[0]}"
        if by_user:
            wanted += f", and one of its users, such as {catalogue.user_ids[0]}"
        raise InputError(f"no row of {name} has {wanted}. Use the log's own ids.")

    # The rows are distinct, so these are counts of distinct items.
    counts = users[known].bincount(minlength=catalogue.n_users)
    if counts.max() < slate_size:
        raise InputError(
            f"{name} gives no user more than {int(counts.max())} of the simulator's items, and a "
            f"slate needs {slate_size}. List more candidates, or lower slate_size."
        )
    unknown = int((~known).sum())
    if unknown:
        what = "a user or an item" if by_user else "an item"
        notes.append(
            f"{unknown:,} of the {len(rows):,} candidates in {name} have "
            f"{what} that is not in the simulator, and are not used."
        )
    listed = users[users >= 0].unique()
    left_out = int((counts[listed] < slate_size).sum())
    if left_out:
        notes.append(
            f"{left_out:,} of the simulator's {len(listed):,} users in {name} have fewer than "
            f"{slate_size} known candidates, which a slate needs, and are left out."
        )
    used = known & (counts[users] >= slate_size)
    owners = users[used] if by_user else None
    candidates = Candidates.of_pairs(owners, items[used], catalogue.n_users, catalogue.n_items)
    return CandidateTable(candidates, notes)


def _recent_items(days: int, catalogue: Catalogue, slate_size: int) -> Candidates:
    if catalogue.item_ages is None:
        raise InputError(
            "candidates: this simulator does not record when its items were last shown. Fit a new "
            "one, to a log with timestamps."
        )
    items = (catalogue.item_ages < days).nonzero()[:, 0]
    if len(items) < slate_size:
        raise InputError(
            f"candidates: only {len(items)} items have a row in the log's last {days} day(s), and "
            f"a slate needs {slate_size}. Raise last_days."
        )
    return Candidates.of_pairs(None, items, catalogue.n_users, catalogue.n_items)


def candidates_digest(name: str) -> str:
    return content_digest(table_content(name, "candidates"))


@lru_cache(maxsize=1)
def _cached_rows(name: str, digest: str) -> pd.DataFrame:
    """A trial or a comparison builds many envs from one file. An edit changes its `digest`."""
    return _rows(name)


def _rows(given: str | pd.DataFrame) -> pd.DataFrame:
    with open_id_table(given, "candidates") as table:
        hint = "A table of candidates has a header row with item_id, and optionally user_id."
        return table.frame(id_columns(table, ["item"], hint)).astype("category")


def _indices(ids: pd.Series, look_up: Callable[[pd.Index], Tensor]) -> Tensor:
    return look_up(ids.cat.categories)[torch.tensor(ids.cat.codes.to_numpy()).long()]
