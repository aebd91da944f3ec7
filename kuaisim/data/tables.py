"""Typed columns from a CSV file, however it was saved. DuckDB does the reading."""

import glob
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pandas as pd

from kuaisim.errors import InputError

_HEADER_WITHIN = 20
"""A title may stand above the header, which must be among this many first rows."""


@dataclass(frozen=True)
class Kind:
    """A column's type."""

    sql: str
    """The value of the trimmed text `{0}`, or NULL where it is not of this kind."""
    expected: str
    optional: bool = False


# A spreadsheet writes 7.0 for 7. Its 1.65E+12 has lost digits, so that is no whole number.
_PLAIN = r"regexp_replace({0}, '^(-?\d+)[.,]0+$', '\1')"
WHOLE = Kind(
    rf"CASE WHEN regexp_full_match({_PLAIN}, '-?\d+') THEN try_cast({_PLAIN} AS BIGINT) END",
    "a whole number in plain digits",
)
LABEL = Kind(
    f"CASE WHEN lower({_PLAIN}) IN ('1', 'true') THEN true "
    f"WHEN lower({_PLAIN}) IN ('0', 'false') THEN false END",
    "0 or 1",
)
DAY = Kind(
    f"try_strptime({_PLAIN}, ['%Y-%m-%d', '%Y%m%d'])::DATE - DATE '1970-01-01'",
    "a date such as 20220425 or 2022-04-25",
)
NUMBER = Kind(
    f"CASE WHEN isfinite(try_cast({_PLAIN} AS DOUBLE)) THEN try_cast({_PLAIN} AS DOUBLE) END",
    "a number such as 8700.5, or nothing",
    optional=True,
)
CATEGORY = Kind(f"nullif({_PLAIN}, '')", "any text", optional=True)


@dataclass(frozen=True)
class Table:
    rows: pd.DataFrame
    duplicates: int
    """How many rows repeat an earlier one in every column of the file."""


def read_table(path: Path, columns: Mapping[str, Kind]) -> Table:
    """Read the named columns. Headers match in any case and spacing, and blank rows are skipped."""
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        _load(database, path)
        header_row, header = _find_header(database, path, columns)
        cells = [f'trim("{column}")' for column in header]
        database.execute(
            f"CREATE VIEW body AS SELECT rowid - {header_row} AS place, * FROM cells "
            f"WHERE rowid > {header_row} AND concat({', '.join(cells)}) <> ''"
        )
        _check_row_lengths(database, path, header)
        texts = {name: cell for cell, name in zip(cells, header.values(), strict=True)}
        values = [f'{kind.sql.format(texts[name])} AS "{name}"' for name, kind in columns.items()]
        rows = database.sql(f"SELECT {', '.join(values)} FROM body").df()
        for name, kind in columns.items():
            if rows[name].hasnans:
                _check_values(database, path, name, texts[name], kind)
        distinct = database.sql(f"SELECT count(DISTINCT ({', '.join(cells)})) FROM body")
        return Table(rows, len(rows) - distinct.fetchall()[0][0])


def _load(database: duckdb.DuckDBPyConnection, path: Path) -> None:
    """Every cell as text. With a `nullstr` that no cell holds, NULL means that the row ended."""
    try:
        database.execute("SET enable_progress_bar = false")
        database.execute(
            "CREATE TABLE cells AS FROM read_csv(?, header = false, all_varchar = true, skip = 0, "
            "null_padding = true, nullstr = chr(1), quote = '\"', escape = '\"', comment = '', "
            "hive_partitioning = false, parallel = false)",
            [glob.escape(str(path))],
        )
    except duckdb.Error as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"{path} cannot be read ({cause}). Save it whole, as CSV in UTF-8."
        ) from None


def _find_header(
    database: duckdb.DuckDBPyConnection, path: Path, wanted: Mapping[str, Kind]
) -> tuple[int, dict[str, str]]:
    """The header's row, and the name that it gives each of DuckDB's columns."""
    top = database.sql(f"FROM cells LIMIT {_HEADER_WITHIN}")
    rows = [["_".join((cell or "").lower().split()) for cell in row] for row in top.fetchall()]
    if not rows:
        raise InputError(f"{path} is empty. Download or export it again.")
    names = max(rows, key=lambda row: len(wanted.keys() & set(row)))
    if missing := [name for name in wanted if name not in names]:
        raise InputError(
            f"{path} has no column {', '.join(missing)}. "
            f"Its header row must name: {', '.join(wanted)}."
        )
    if twice := [name for name in wanted if names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}. Remove one.")
    return rows.index(names), dict(zip(top.columns, names, strict=True))


def _check_row_lengths(
    database: duckdb.DuckDBPyConnection, path: Path, header: Mapping[str, str]
) -> None:
    columns = list(header)
    last = max(place for place, name in enumerate(header.values()) if name)
    beyond = " OR ".join(f"trim(\"{column}\") <> ''" for column in columns[last + 1 :]) or "false"
    short = f'"{columns[last]}" IS NULL'
    found = database.sql(
        f"SELECT place, {short} FROM body WHERE {short} OR {beyond} ORDER BY place LIMIT 1"
    ).fetchall()
    if found:
        place, is_short = found[0]
        problem = (
            "fewer cells than the header. If the file was cut off, download or export it again"
            if is_short
            else "more cells than the header. Put quotes around a cell that holds the separator"
        )
        raise InputError(f"{path}, row {place} below the header, has {problem}.")


def _check_values(
    database: duckdb.DuckDBPyConnection, path: Path, name: str, text: str, kind: Kind
) -> None:
    given = f"{text} <> ''" if kind.optional else "true"
    found = database.sql(
        f"SELECT place, {text} FROM body WHERE {given} AND ({kind.sql.format(text)}) IS NULL "
        "ORDER BY place LIMIT 1"
    ).fetchall()
    if found:
        place, value = found[0]
        raise InputError(
            f"{path}, row {place} below the header: {name} is {repr(value) if value else 'empty'}. "
            f"It must be {kind.expected}."
        )
