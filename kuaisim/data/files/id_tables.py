"""Reading a table in the log's own ids, such as a ranker's scores or an env's candidates."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten

import pandas as pd

from kuaisim.core.errors import InputError
from kuaisim.core.paths import Location
from kuaisim.core.temporary import temporary_folder
from kuaisim.data.files.sources import Source
from kuaisim.data.files.table import Column, InputTable, open_table


def table_name(given: str | pd.DataFrame) -> str:
    return given if isinstance(given, str) else "the DataFrame"


def table_content(name: str, what: str) -> bytes:
    """Read the file at a path or URI. `what` says in an error what the table should hold."""
    content = Location.of(name).read()
    if content is None:
        raise InputError(f"there is no table of {what} {name}. Give the path of one file.")
    return content


def content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@contextmanager
def open_id_table(
    given: str | pd.DataFrame, what: str, required: Collection[str] = (), every_column: bool = False
) -> Iterator[InputTable]:
    """Open a DataFrame, a path or a URI, with the `required` columns and any columns of ids."""
    ids = ["user_id", "item_id", "user", "item"]
    with (
        _local_source(given, what) as source,
        open_table([source], required, None if every_column else ids, spellings=ids) as table,
    ):
        yield table


def id_columns(table: InputTable, required: Collection[str], hint: str) -> dict[str, Column]:
    """Find the columns of `user` and `item` ids. Their names may end in `_id` or not."""
    columns = {}
    for key in ("user", "item"):
        name = f"{key}_id" if f"{key}_id" in table.names else key
        if name in table.names:
            columns[key] = table.ids(name)
        elif key in required:
            raise InputError(
                f"{table.origin} has no column {key}_id. {hint} Its columns are "
                f"{shorten(', '.join(table.header), 400)}. Rename the one with the {key}s' ids to "
                f"{key}_id."
            )
    return columns


@contextmanager
def _local_source(given: str | pd.DataFrame, what: str) -> Iterator[Source]:
    """Yield something that DuckDB can read. A remote file is copied to a temporary folder."""
    if isinstance(given, pd.DataFrame):
        yield given
        return
    location = Location.of(given)
    if location.local is not None and location.is_file():
        yield Path(location.path)
        return
    with temporary_folder() as folder:
        copy = folder / Path(location.path).name
        copy.write_bytes(table_content(given, what))
        yield copy
