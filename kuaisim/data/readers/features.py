"""Reading tables of user or item features."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from kuaisim.core.errors import InputError
from kuaisim.data.files.kinds import Kind
from kuaisim.data.files.sources import Source, TextLayout
from kuaisim.data.files.table import Column, InputTable, open_table

BINS = 16


def read_features(
    source: Source,
    key: Column,
    kinds: Mapping[str, Kind],
    among: pd.Index | None = None,
    layout: TextLayout | None = None,
) -> pd.DataFrame:
    with open_table([source], [key.name, *kinds], layout=layout) as table:
        return features_of(table, key, kinds, among)


def features_of(
    table: InputTable, key: Column, kinds: Mapping[str, Kind], among: pd.Index | None
) -> pd.DataFrame:
    """Return the features indexed by id. If `among` is given, keep only those ids."""
    table.check(key)
    where = "true" if among is None else table.is_among(key, among)
    columns = {key.name: key} | {name: Column(name, kind) for name, kind in kinds.items()}
    return one_row_each(table.frame(columns, where), key.name, table.origin)


def one_row_each(rows: pd.DataFrame, key: str, origin: str) -> pd.DataFrame:
    """Index the rows by their column of ids, and refuse two that differ for one id."""
    rows = rows.drop_duplicates().set_index(key)
    if not rows.index.is_unique:
        twice = rows.index[rows.index.duplicated()][0]
        raise InputError(f"{origin} has two different rows for {key} {twice}. Remove one.")
    return rows


def quantile_bins(numbers: pd.Series) -> pd.Series:
    """Turn numbers into `BINS` categories of about equal size. Equal numbers share one."""
    share_lower = (numbers.rank(method="min") - 1) / numbers.count()
    return (share_lower * BINS // 1).astype("Int64")


def bin_starts(numbers: pd.Series) -> list[float]:
    """Return the lowest number of each of the `quantile_bins`. An empty bin has the next one's."""
    lowest = numbers.groupby(quantile_bins(numbers)).min()
    return [float(start) for start in lowest.reindex(range(BINS)).bfill().dropna()]


def in_bins(numbers: pd.Series, starts: list[float]) -> pd.Series:
    """Put other numbers into the bins that have these `bin_starts`."""
    bins = np.searchsorted(starts[1:], numbers.to_numpy(float, na_value=np.nan), side="right")
    return pd.Series(bins, numbers.index, "Int64").where(numbers.notna())


def listed_numbers(texts: pd.Series) -> pd.Series:
    """Split text such as `39,2` or `[27, 9]` into lists."""
    return texts.astype("string").str.findall(r"[^][,\s]+")
