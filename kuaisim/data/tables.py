"""Typed columns from a CSV file, however it was saved. DuckDB does the reading."""

import csv
import glob
import io
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import pandas as pd
import pyarrow

from kuaisim.errors import InputError

_HEADER_WITHIN = 20
"""A title may stand above the header, which must be among this many first rows."""
_LONGEST_HEADER = 100_000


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


@dataclass(frozen=True)
class _Header:
    lines_above: int
    separator: str
    names: list[str]


def read_table(path: Path, columns: Mapping[str, Kind]) -> Table:
    """Read the named columns. Headers match in any case and spacing, and blank rows are skipped."""
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        try:
            header = _find_header(path, columns)
            _load(database, path, header)
        except (duckdb.Error, csv.Error, UnicodeDecodeError, OSError) as error:
            cause = " ".join(str(error).partition("Possible")[0].split())[:300]
            raise InputError(
                f"{path} cannot be read ({cause}). Save it whole, as CSV in UTF-8."
            ) from None
        cells = [f"trim(c{place})" for place in range(len(header.names))]
        database.execute(
            "CREATE VIEW body AS SELECT rowid + 1 AS place, * FROM cells "
            f"WHERE concat({', '.join(cells)}) <> ''"
        )
        _check_row_lengths(database, path, len(cells))
        texts = dict(zip(header.names, cells, strict=True))
        values = [f'{kind.sql.format(texts[name])} AS "{name}"' for name, kind in columns.items()]
        rows = database.sql(f"SELECT {', '.join(values)} FROM body").df()
        for name, kind in columns.items():
            if rows[name].hasnans:
                _check_values(database, path, name, texts[name], kind)
        distinct = database.sql(f"SELECT count(DISTINCT row({', '.join(cells)})) FROM body")
        return Table(rows, len(rows) - distinct.fetchall()[0][0])


def _open(path: Path) -> io.TextIOWrapper:
    return io.TextIOWrapper(pyarrow.input_stream(path), encoding="utf-8-sig")


def _find_header(path: Path, wanted: Mapping[str, Kind]) -> _Header:
    """The line and separator that name the most wanted columns.

    DuckDB's own guess goes by the rows' lengths, which a title or one wrong row upsets.
    """
    with _open(path) as stream:
        lines = [stream.readline(_LONGEST_HEADER) for _ in range(_HEADER_WITHIN)]
    if not "".join(lines).strip():
        raise InputError(f"{path} is empty. Download or export it again.")
    candidates = (
        _Header(above, separator, ["_".join(cell.lower().split()) for cell in cells])
        for above, line in enumerate(lines)
        for separator in ",;\t|"
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
    )
    header = max(candidates, key=lambda candidate: len(wanted.keys() & set(candidate.names)))
    if missing := [name for name in wanted if name not in header.names]:
        raise InputError(
            f"{path} has no column {', '.join(missing)}. "
            f"Its header row must name: {', '.join(wanted)}."
        )
    if twice := [name for name in wanted if header.names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}. Remove one.")
    while not header.names[-1]:
        header.names.pop()
    return header


def _load(database: duckdb.DuckDBPyConnection, path: Path, header: _Header) -> None:
    """Every cell as text. With a `nullstr` that no cell holds, NULL means that the row ended."""
    # One spare column, to catch a row that is too long.
    columns = {f"c{place}": "VARCHAR" for place in range(len(header.names) + 1)}
    database.execute("SET enable_progress_bar = false")
    with TemporaryDirectory(prefix="kuaisim-") as folder:
        # A copy with one kind of line end. DuckDB takes a mixture only in its lax mode, in which
        # a stray quote swallows rows without an error.
        copy = Path(folder) / "table.csv"
        with _open(path) as text, copy.open("w", encoding="utf-8") as stream:
            shutil.copyfileobj(text, stream)
        database.execute(
            "CREATE TABLE cells AS FROM read_csv(?, delim = ?, skip = ?, columns = ?, "
            "header = false, auto_detect = false, null_padding = true, nullstr = chr(1), "
            "quote = '\"', escape = '\"', hive_partitioning = false, parallel = false)",
            [glob.escape(str(copy)), header.separator, header.lines_above + 1, columns],
        )


def _check_row_lengths(database: duckdb.DuckDBPyConnection, path: Path, width: int) -> None:
    short = f"c{width - 1} IS NULL"
    found = database.sql(
        f"SELECT place, {short} FROM body WHERE {short} OR trim(c{width}) <> '' "
        "ORDER BY place LIMIT 1"
    ).fetchall()
    if found:
        place, is_short = found[0]
        problem = (
            "fewer cells than the header. Close any open quote in it, or if the file was cut off, "
            "download or export it again"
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
