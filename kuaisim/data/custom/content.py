"""Reading what the items are about: their text, or vectors that the user computed."""

import numpy as np
import pandas as pd

from kuaisim.core.errors import InputError
from kuaisim.data.custom.description import VectorTable
from kuaisim.data.custom.features import ID_HINT
from kuaisim.data.files.kinds import NUMBER, is_missing_value
from kuaisim.data.files.sources import Source
from kuaisim.data.files.table import Column, InputTable, open_table
from kuaisim.data.readers.features import one_row_each

_ROW_NUMBERS = ("unnamed_0", "index")
"""pandas writes its index under these names."""
_NO_VECTOR = "To give an item no vector, leave out its row."


def read_texts(source: Source, key: str, columns: list[str], ids: pd.Index | None) -> pd.Series:
    """Return each item's columns as one text, if it has any. Without `ids`, all items are read."""
    with open_table([source], [key, *columns], missing_hint="Check `item_text`.") as table:
        texts = [table.text(name) for name in columns]
        parts = [f"CASE WHEN NOT {is_missing_value(text)} THEN {text} END" for text in texts]
        joined = rf"trim(regexp_replace(concat_ws('. ', {', '.join(parts)}), '\s+', ' ', 'g'))"
        id_column, where = _selection(table, key, ids)
        found = table.frame({key: id_column}, f"{where} AND {joined} <> ''", _text=joined)
        return one_row_each(found, key, table.origin)["_text"]


def read_vectors(
    given: VectorTable, key: str, ids: pd.Index | None
) -> tuple[pd.DataFrame, list[str]]:
    """Return each item's vector, and the columns that held it. Without `ids`, all are read."""
    key = given.id or key
    required, optional = [key, *(given.columns or ())], () if given.columns else None
    with open_table([given.file], required, optional, missing_hint=ID_HINT) as table:
        table.check_has_rows()
        names = given.columns or _vector_columns(table, key)
        id_column, where = _selection(table, key, ids)
        if len(names) == 1 and _holds_lists(table, names[0]):
            vector = _checked_list(table, names[0], where)
        else:
            vector = _checked_columns(table, names, where)
        found = table.frame({key: id_column}, where, _vector=vector)
        origin = table.origin
    numbers = np.stack(found["_vector"].tolist()) if len(found) else np.zeros((0, 1), np.float32)
    vectors = pd.DataFrame(numbers, pd.Index(found[key], name=key))
    if not vectors.index.is_unique:
        vectors = one_row_each(vectors.reset_index(), key, origin)
    return vectors, names


def _selection(table: InputTable, key: str, ids: pd.Index | None) -> tuple[Column, str]:
    column = table.ids(key)
    table.check(column)
    return column, "true" if ids is None else table.is_among(column, ids)


def _vector_columns(table: InputTable, key: str) -> list[str]:
    names = [name for name in table.names if name not in (key, *_ROW_NUMBERS)]
    lists = [name for name in names if _holds_lists(table, name)]
    if len(lists) > 1 or not names:
        found = f"several columns of lists: {', '.join(lists)}" if lists else "only ids"
        raise InputError(
            f"{table.origin} has {found}. Give it one column of vectors, or name that under the "
            "`columns` of item_vectors."
        )
    return lists or names


def _entries(table: InputTable, name: str) -> str:
    """Return SQL that splits a list, as JSON, Python, NumPy or a database writes it."""
    text = rf"regexp_replace({table.text(name)}, 'np\.float\d+', '', 'g')"
    return rf"""regexp_extract_all({text}, '[^][(){{}}\s,;|"'']+')"""


def _numbers(table: InputTable, name: str) -> str:
    return f"try_cast({_entries(table, name)} AS FLOAT[])"


def _holds_lists(table: InputTable, name: str) -> bool:
    """Whether most of the first values have several numbers. A decimal comma makes no list."""
    is_list = f"list_count({_numbers(table, name)}) > 1 AND {NUMBER.of(table.text(name))} IS NULL"
    sample = f"(FROM body WHERE NOT {is_missing_value(table.text(name))} LIMIT 20)"
    return bool(table.query(f"SELECT avg(({is_list})::INT) >= 0.5 FROM {sample}")[0][0])


def _checked_list(table: InputTable, name: str, where: str) -> str:
    vector = _numbers(table, name)
    is_cut = f"contains({table.text(name)}, '...')"
    hint = "NumPy cut it short when it was written. Save the vectors as Parquet."
    table.reject_first(name, f"{where} AND {is_cut}", hint)
    hint = f"It must be a list of finite numbers. {_NO_VECTOR}"
    table.reject_first(name, f"{where} AND NOT {_is_finite(vector)}", hint)
    ((length,),) = table.query(f"SELECT mode(len({vector})) FROM body WHERE {where}")
    hint = f"Most vectors have {length} numbers, and this one does not. Give all the same length."
    table.reject_first(name, f"{where} AND len({vector}) <> {length or 0}", hint)
    return vector


def _checked_columns(table: InputTable, names: list[str], where: str) -> str:
    texts = ", ".join(map(table.text, names))
    vector = f"list_transform([{texts}], lambda x: try_cast({NUMBER.of('x')} AS FLOAT))"
    if table.has_row(f"{where} AND NOT {_is_finite(vector)}"):
        hint = (
            f"It must be a finite number. {_NO_VECTOR} If this column is no part of the vectors, "
            "list the others under the `columns` of item_vectors."
        )
        for name in names:
            number = f"try_cast({NUMBER.of(table.text(name))} AS FLOAT)"
            table.reject_first(name, f"{where} AND NOT {_is_finite(f'[{number}]')}", hint)
    return vector


def _is_finite(vector: str) -> str:
    each = f"list_transform({vector}, lambda y: coalesce(isfinite(y), false))"
    return f"coalesce(list_bool_and({each}), false)"
