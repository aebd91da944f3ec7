"""Reading a user's own semantic ids, from a table, a mapping or MiniOneRec's `index.json`."""

import json
import os
import re
from collections.abc import Mapping
from string import ascii_lowercase
from typing import Any

import numpy as np
import pandas as pd

from kuaisim.core.errors import InputError, first_line
from kuaisim.core.paths import PathLike
from kuaisim.data.files.id_tables import id_columns, open_id_table, table_content
from kuaisim.data.files.kinds import CATEGORY, WORDS_FOR_NULL
from kuaisim.data.files.sources import plain_name
from kuaisim.data.files.table import Column
from kuaisim.simulator.catalogue import as_text

IdSource = PathLike | pd.DataFrame | Mapping[Any, Any]
Tokens = tuple[str, ...]
"""One item's semantic id."""

TOKEN = re.compile(r"<(\w+)_(\d+)>")
"""Its groups are the level's name and the code."""
LEVEL_NAMES = ascii_lowercase
_CODE = re.compile(r"<\w+_\d+>|[^\s,\[\]'\"]+")
_ROW_NUMBERS = tuple(map(plain_name, ["index", "Unnamed: 0", "__index_level_0__"]))
"""The names under which pandas saves an index."""
_LAYOUT = "Give item_id, and then only a column for each level, in order."


def read_ids(given: IdSource) -> dict[str, Tokens]:
    """Return the tokens of each item, by its id as text."""
    if isinstance(given, Mapping):
        rows = list(given.items())
    elif isinstance(given, pd.DataFrame):
        rows = _table_rows(given)
    elif isinstance(given, str | os.PathLike):
        rows = _file_rows(os.fspath(given))
    else:
        raise InputError(f"ids: give a file, a DataFrame or a dict, not a {type(given).__name__}.")
    ids: dict[str, Tokens] = {}
    names: dict[int, str] = {}
    for item, (_, codes) in zip(as_text([item for item, _ in rows]), rows, strict=True):
        tokens = _tokens(item, codes)
        if ids.setdefault(item, tokens) != tokens:
            raise InputError(f"ids: the item {item} has two semantic ids. Keep one.")
        for level, token in enumerate(tokens):
            name = token.rpartition("_")[0]
            if names.setdefault(level, name) != name or (level and name == names[0]):
                raise InputError(
                    f"ids: the item {item} has {token} at level {level + 1}. Give each level a "
                    "name of its own, as in <a_60><b_159>, and keep the levels in order."
                )
    return ids


def _file_rows(name: str) -> list[tuple[Any, Any]]:
    if name.lower().endswith(".json"):
        try:
            # Pairs, because a dict would hide an item that is listed twice.
            document = json.loads(table_content(name, "semantic ids"), object_pairs_hook=tuple)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{name} is not valid JSON: {first_line(error)}.") from None
        if isinstance(document, tuple):
            return list(document)
    return _table_rows(name)


def _table_rows(given: str | pd.DataFrame) -> list[tuple[Any, Any]]:
    with open_id_table(given, "semantic ids", every_column=True) as table:
        item = id_columns(table, ["item"], _LAYOUT)["item"]
        table.check_has_rows()
        levels = [name for name in table.names if name not in (item.name, *_ROW_NUMBERS)]
        if {*levels} <= {*LEVEL_NAMES}:  # The columns of `SemanticIds.table` say their own order.
            levels.sort()
        if not levels:
            raise InputError(f"{table.origin} has no column of codes. {_LAYOUT}")
        columns = {name: Column(name, CATEGORY) for name in levels}
        frame = table.frame({item.name: item} | columns).fillna("")
    rows = []
    for item_id, *cells in frame.itertuples(index=False):
        while cells and cells[-1] in ("", "NA", *WORDS_FOR_NULL):  # Ids may differ in length.
            cells.pop()
        rows.append((item_id, cells if len(levels) > 1 else "".join(cells)))
    return rows


def _tokens(item: str, codes: object) -> Tokens:
    """`codes` is a list of numbers or tokens, or such a list as one text."""
    listed = codes if isinstance(codes, list | tuple | np.ndarray) else _CODE.findall(str(codes))
    if not 1 <= len(listed) <= len(LEVEL_NAMES):
        raise InputError(f"ids: the item {item} has {len(listed)} codes. Give from 1 to 26.")
    tokens = []
    for level, code in zip(LEVEL_NAMES, map(str, listed), strict=False):
        token = f"<{level}_{int(code)}>" if code.isdecimal() else code
        if not TOKEN.fullmatch(token):
            raise InputError(
                f"ids: the item {item} has the code {code!r}. A code is a whole number from 0, or "
                f"a token such as <a_60>. {_LAYOUT}"
            )
        tokens.append(token)
    return tuple(tokens)
