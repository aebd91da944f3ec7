"""Reading the item tables: for the log's items, and then in the same way for new items."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import pandas as pd

from kuaisim.core.errors import InputError
from kuaisim.data.custom.content import read_texts, read_vectors
from kuaisim.data.custom.description import Description, FeatureTable, VectorTable
from kuaisim.data.custom.features import read_custom_features, read_features_like, read_titles
from kuaisim.data.items import Content, ItemLayout, NewItems

T = TypeVar("T", pd.Series, pd.DataFrame)


class LoggedItems(NamedTuple):
    features: pd.DataFrame
    titles: pd.Series | None
    content: Content | None
    layout: ItemLayout


def read_logged_items(
    description: Description, table: FeatureTable | None, ids: pd.Index, notes: list[str]
) -> LoggedItems:
    """Read what the tables say of the log's `ids`. `table` is that of the items' features."""
    key, vectors = description.columns.item_id, description.item_vectors
    layout = ItemLayout()
    content: Content | None = None
    if description.item_text:
        if table is None:
            raise InputError("item_text names columns of item_features. Give that table too.")
        layout = ItemLayout(text=description.item_text, encoder=description.text_encoder)
        content = _of_log(read_texts(table.file, table.id or key, layout.text, ids), ids, notes)
    elif vectors is not None:
        numbers, columns = read_vectors(vectors, key, ids)
        layout, content = ItemLayout(vectors=columns), _of_log(numbers, ids, notes)
        source = columns[0] if len(columns) == 1 else f"{columns[0]} to {columns[-1]}"
        notes.append(f"The items' vectors have {numbers.shape[1]:,} numbers, from {source}.")

    titles = read_titles(table, key, ids, notes)
    used = [*layout.text] if titles is None else [*layout.text, str(titles.name)]
    skipped = layout.vectors if table and vectors and _is_same_file(table, vectors) else ()
    features = read_custom_features(table, key, ids, notes, used, skipped)
    layout = replace(layout, lists=features.lists, bins=features.bins)
    return LoggedItems(features.table, titles, content, layout)


def _of_log(content: T, ids: pd.Index, notes: list[str]) -> T:
    """Count the log's items that `content` lacks, and give its ids their type."""
    key, what = ("item_text", "text") if content.ndim == 1 else ("item_vectors", "vector")
    if not len(content):
        raise InputError(
            f"{key}: no item of the log, whose first is {ids.astype(str)[0]!r}, has a {what}. "
            "Check the columns, and write the ids alike in both tables."
        )
    if len(content) < len(ids):
        notes.append(
            f"{len(ids) - len(content):,} of the log's {len(ids):,} items have no {what}, and get "
            "the average vector."
        )
    return content.set_axis(content.index.astype(ids.dtype))


def _is_same_file(table: FeatureTable, vectors: VectorTable) -> bool:
    if isinstance(table.file, Path) and isinstance(vectors.file, Path):
        return table.file.samefile(vectors.file)
    return table.file is vectors.file


def read_new_items(
    table: FeatureTable | None,
    vectors: VectorTable | None,
    key: str,
    layout: ItemLayout,
    columns: Collection[str],
) -> NewItems:
    """Read every item of these tables. `columns` are the features that the log's items have."""
    features, titles = pd.DataFrame(), None
    content: Content | None = None
    if table is not None:
        features = read_features_like(table.file, table.id or key, columns, layout)
        titles = read_titles(table, key, None, notes=[])
        if layout.text:
            content = read_texts(table.file, table.id or key, layout.text, None)
    ids = {*features.index}
    if vectors is not None:
        content, _ = read_vectors(vectors.model_copy(update={"columns": layout.vectors}), key, None)
        ids.update(content.index)
    # This is the order of a log's ids, and it does not depend on that of the rows.
    ordered = sorted(ids, key=lambda text: (len(text), text))
    return NewItems(pd.Index(ordered, dtype=str), features, titles, content)
