"""Reading tables of user or item features."""

from collections.abc import Mapping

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
    features = table.frame(columns, where).drop_duplicates().set_index(key.name)
    if not features.index.is_unique:
        twice = features.index[features.index.duplicated()][0]
        raise InputError(
            f"{table.origin} has two different rows for {key.name} {twice}. Remove one."
        )
    return features


def quantile_bins(numbers: pd.Series) -> pd.Series:
    """Turn numbers into `BINS` categories of about equal size. Equal numbers share one."""
    share_lower = (numbers.rank(method="min") - 1) / numbers.count()
    return (share_lower * BINS // 1).astype("Int64")


def listed_numbers(texts: pd.Series) -> pd.Series:
    """Split text such as `39,2` or `[27, 9]` into lists."""
    return texts.astype("string").str.findall(r"[^][,\s]+")
