"""Reading and validating typed columns from one or more files, with DuckDB."""

import csv
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import duckdb
import pandas as pd

from kuaisim.core.errors import InputError
from kuaisim.data.files.kinds import ID, Kind, literal
from kuaisim.data.files.sources import MAX_COLUMNS, OpenedSource, Source, TextLayout, open_source

_MALFORMED = {
    "fewer": "fewer values than the header. Close any open quote in it, or if the file was cut "
    "off, download or export it again",
    "more": "more values than the header. Put quotes around a value that holds the separator",
    "rows": "a quoted value that seems to hold the rows after it. Remove the stray quote, or if "
    "the quote is intended, remove the value's line breaks",
}


class Column(NamedTuple):
    name: str
    kind: Kind


class _Wanted(NamedTuple):
    required: Collection[str]
    optional: Collection[str] | None
    missing_hint: str


class InputTable:
    """Rows of text in an on-disk database, so that a log larger than memory can be read.

    Queries read the view `body`, which leaves out the empty rows of the table `all_rows`. The
    column `content` is a hash of the whole row, including the columns that are not read.
    """

    def __init__(self, database: duckdb.DuckDBPyConnection, scratch: Path, wanted: _Wanted) -> None:
        self._database, self._scratch, self._wanted = database, scratch, wanted
        self._sources: list[tuple[str, str]] = []
        self.names: list[str] = []
        self.typed_as_text: set[str] = set()

    @property
    def origin(self) -> str:
        first, others = self._sources[0][0], len(self._sources) - 1
        return f"{first} (and {others} more)" if others else first

    def text(self, name: str) -> str:
        """Return SQL for a column's raw text. `value` returns SQL for its parsed value."""
        return f"c{self.names.index(name)}"

    def value(self, column: Column) -> str:
        return column.kind.of(self.text(column.name))

    def query(self, sql: str) -> list[tuple[Any, ...]]:
        return self._database.execute(sql).fetchall()

    def register(self, name: str, frame: pd.DataFrame) -> None:
        self._database.register(name, frame)

    def frame(
        self, columns: Mapping[str, Column], where: str = "true", **others: str
    ) -> pd.DataFrame:
        """Read and validate `columns`, and also `others`, which are SQL expressions."""
        values = [*map(self.value, columns.values()), *others.values()]
        listed = ", ".join(f"{value} AS v{index}" for index, value in enumerate(values))
        found = self._database.sql(f"SELECT {listed} FROM body WHERE {where}").to_arrow_table()
        for column, read in zip(columns.values(), found.columns, strict=False):
            if read.null_count:
                self.check(column, where)
        frame: pd.DataFrame = found.rename_columns([*columns, *others]).to_pandas()
        return frame

    def ids(self, name: str) -> Column:
        """Return an id column. If all of a file's ids look like 7.0, the `.0` is removed."""
        text = self.text(name)
        if name not in self.typed_as_text:
            self.query(
                f"UPDATE all_rows SET {text} = left({text}, -2) WHERE source IN "
                f"(SELECT source FROM body WHERE {text} <> '' GROUP BY source HAVING bool_and("
                f"suffix({text}, '.0') AND regexp_full_match({text}, '-?(0|[1-9][0-9]*)[.]0')))"
            )
        return Column(name, ID)

    def check(self, column: Column, where: str = "true") -> None:
        given = f"{self.text(column.name)} <> ''" if column.kind.optional else "true"
        wrong = f"({where}) AND {given} AND {self.value(column)} IS NULL"
        self.reject_first(column.name, wrong, f"It must be {column.kind.expected}.")

    def reject_first(self, name: str, wrong: str, hint: str) -> None:
        """Raise an InputError that names the first row for which the SQL `wrong` holds, if any."""
        if found := self._first(self.text(name), wrong):
            row, text = found
            raise InputError(f"{row}: {name} is {repr(text[:80]) if text else 'empty'}. {hint}")

    def add(self, source: Source, layout: TextLayout | None) -> None:
        label = "the DataFrame" if isinstance(source, pd.DataFrame) else str(source)
        try:
            wanted = [*self._wanted.required, *(self._wanted.optional or ())]
            opened = open_source(self._database, source, wanted, self._scratch, layout)
            self._load(label, opened, self._chosen(label, opened.names))
        except (duckdb.Error, csv.Error, UnicodeDecodeError, OSError) as error:
            cause = " ".join(str(error).partition("Possible")[0].split())[:300]
            raise InputError(
                f"{label} cannot be read ({cause}). Save it whole, as Parquet or as CSV in UTF-8."
            ) from None
        last = len(self._sources) - 1
        if found := self._first("malformed", f"source = {last} AND malformed > ''"):
            raise InputError(f"{found[0]}, has {_MALFORMED[found[1]]}.")

    def _chosen(self, label: str, names: list[str]) -> list[str]:
        required, optional, hint = self._wanted
        if len(names) > MAX_COLUMNS:
            raise InputError(
                f"{label} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}. "
                "Give a row for each user and item, not a matrix."
            )
        if missing := [name for name in required if name not in names]:
            found = ", ".join(names[:30])[:400]
            raise InputError(
                f"{label} has no column {', '.join(missing)}. Its header row must name "
                f"{', '.join(required)}, and it names {found}. {hint}".rstrip()
            )
        chosen = [n for n in names if n and (optional is None or n in required or n in optional)]
        if twice := [name for name in chosen if chosen.count(name) > 1]:
            raise InputError(f"{label} has two columns named {twice[0]}. Remove one.")
        if self._sources and (unshared := sorted({*chosen} ^ {*self.names})):
            raise InputError(
                f"only one of {self._sources[0][0]} and {label} has the column {unshared[0]}. "
                "Give a log's files the same columns, and keep other files out of its folder."
            )
        return chosen

    def _load(self, label: str, opened: OpenedSource, names: list[str]) -> None:
        command = "INSERT INTO all_rows" if self._sources else "CREATE TABLE all_rows AS"
        self.names = self.names or names
        self.typed_as_text |= {*opened.typed_as_text}
        texts = ", ".join(f"{text} AS t{index}" for index, text in enumerate(opened.values))
        every = ", ".join(f"t{p}" for _, p in sorted((n, p) for p, n in enumerate(opened.names)))
        kept = ", ".join(f"t{opened.names.index(n)} AS {self.text(n)}" for n in self.names)
        self._database.execute(
            f"{command} SELECT {len(self._sources)} AS source, {opened.semicolons} AS semicolons, "
            f"malformed, hash({every}) AS content, concat({every}) = '' AS empty, {kept} "
            f"FROM (SELECT {opened.malformed}::VARCHAR AS malformed, {texts} "
            f"FROM {opened.relation})"
        )
        self._database.execute(
            "CREATE OR REPLACE VIEW body AS SELECT rowid, * FROM all_rows WHERE NOT empty"
        )
        self._sources.append((label, "" if opened.malformed == "NULL" else " below the header"))

    def _first(self, what: str, where: str) -> tuple[str, str] | None:
        """Return the location of the first row that matches `where`, and its value of `what`."""
        sql = f"SELECT rowid, source, {what} FROM body WHERE {where} ORDER BY 1 LIMIT 1"
        if not (found := self.query(sql)):
            return None
        ((index, source, value),) = found
        ((start,),) = self.query(f"SELECT min(rowid) FROM all_rows WHERE source = {source}")
        label, below = self._sources[source]
        return f"{label}, row {index - start + 1}{below}", value


@contextmanager
def open_table(
    sources: Sequence[Source],
    required: Collection[str],
    optional: Collection[str] | None = (),
    layout: TextLayout | None = None,
    time_zone: str = "UTC",
    missing_hint: str = "",
) -> Iterator[InputTable]:
    """Load the named columns of all the sources. With `optional=None`, load every column."""
    settings: Any = {"autoinstall_known_extensions": False, "memory_limit": "1GB", "threads": 2}
    with (
        TemporaryDirectory(prefix="kuaisim-") as scratch,
        duckdb.connect(Path(scratch, "table.duckdb"), config=settings) as database,
    ):
        database.execute(f"SET enable_progress_bar = false; SET TimeZone = {literal(time_zone)}")
        table = InputTable(database, Path(scratch), _Wanted(required, optional, missing_hint))
        for source in sources:
            table.add(source, layout)
        yield table
