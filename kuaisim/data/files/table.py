"""Typed columns from one or more files, however they were saved. DuckDB does the reading."""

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
from kuaisim.data.files.sources import MAX_COLUMNS, Layout, Opened, Source, open_source

_MISSHAPEN = {
    "fewer": "fewer cells than the header. Close any open quote in it, or if the file was cut off, "
    "download or export it again",
    "more": "more cells than the header. Put quotes around a cell that holds the separator",
    "rows": "a quoted cell that seems to hold the rows after it. Remove the stray quote, or if the "
    "cell is meant so, its line breaks",
}


class Column(NamedTuple):
    name: str
    kind: Kind


class InputTable:
    """Rows of text, kept on disk: a log far larger than memory can be checked and cut.

    In SQL it is `body`. `content` is a hash of a whole row, unread columns included.
    """

    def __init__(self, database: duckdb.DuckDBPyConnection, scratch: Path) -> None:
        self._database, self._scratch = database, scratch
        self._sources: list[tuple[str, str]] = []
        self.names: list[str] = []
        self.typed_as_text: set[str] = set()

    @property
    def origin(self) -> str:
        """For a message about the whole table."""
        first, others = self._sources[0][0], len(self._sources) - 1
        return f"{first} (and {others} more)" if others else first

    def cell(self, name: str) -> str:
        return f"c{self.names.index(name)}"

    def value(self, column: Column) -> str:
        return column.kind.of(self.cell(column.name))

    def ask(self, query: str) -> list[tuple[Any, ...]]:
        return self._database.execute(query).fetchall()

    def lend(self, name: str, frame: pd.DataFrame) -> None:
        """Make a DataFrame known to SQL."""
        self._database.register(name, frame)

    def frame(
        self, columns: Mapping[str, Column], where: str = "true", **others: str
    ) -> pd.DataFrame:
        """These columns of the rows, and `others` that are given as SQL."""
        values = [*map(self.value, columns.values()), *others.values()]
        listed = ", ".join(f"{value} AS v{place}" for place, value in enumerate(values))
        found = self._database.sql(f"SELECT {listed} FROM body WHERE {where}").to_arrow_table()
        for column, read in zip(columns.values(), found.columns, strict=False):
            if read.null_count:
                self.check(column, where)
        frame: pd.DataFrame = found.rename_columns([*columns, *others]).to_pandas()
        return frame

    def ids(self, name: str) -> Column:
        """A column of any text. Where a file has 7.0 and the like in every row, they are floats."""
        cell = self.cell(name)
        if name not in self.typed_as_text:
            self.ask(
                f"UPDATE cells SET {cell} = left({cell}, -2) WHERE source IN (SELECT source FROM "
                f"body WHERE {cell} <> '' GROUP BY source HAVING bool_and(suffix({cell}, '.0') "
                f"AND regexp_full_match({cell}, '-?(0|[1-9][0-9]*)[.]0')))"
            )
        return Column(name, ID)

    def check(self, column: Column, where: str = "true") -> None:
        given = f"{self.cell(column.name)} <> ''" if column.kind.optional else "true"
        wrong = f"({where}) AND {given} AND {self.value(column)} IS NULL"
        self.refuse(column.name, wrong, f"It must be {column.kind.expected}.")

    def refuse(self, name: str, wrong: str, hint: str) -> None:
        """The first row for which the SQL `wrong` holds, if there is one."""
        if found := self._first(self.cell(name), wrong):
            row, text = found
            raise InputError(f"{row}: {name} is {repr(text[:80]) if text else 'empty'}. {hint}")

    def add(
        self,
        source: Source,
        required: Collection[str],
        optional: Collection[str] | None,
        **how: Any,
    ) -> None:
        """See `open_table`."""
        label = "the DataFrame" if isinstance(source, pd.DataFrame) else str(source)
        try:
            opened = open_source(
                self._database, source, [*required, *(optional or ())], self._scratch, **how
            )
            self._load(label, opened, self._chosen(label, opened.names, required, optional))
        except (duckdb.Error, csv.Error, UnicodeDecodeError, OSError) as error:
            cause = " ".join(str(error).partition("Possible")[0].split())[:300]
            raise InputError(
                f"{label} cannot be read ({cause}). Save it whole, as Parquet or as CSV in UTF-8."
            ) from None
        if found := self._first(
            "misshapen", f"source = {len(self._sources) - 1} AND misshapen > ''"
        ):
            raise InputError(f"{found[0]}, has {_MISSHAPEN[found[1]]}.")

    def _chosen(
        self,
        label: str,
        names: list[str],
        required: Collection[str],
        optional: Collection[str] | None,
    ) -> list[str]:
        if len(names) > MAX_COLUMNS:
            raise InputError(
                f"{label} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}. "
                "Give a row for each user and item, not a matrix."
            )
        if missing := [name for name in required if name not in names]:
            raise MissingColumnError(
                f"{label} has no column {', '.join(missing)}. Its header row must name "
                f"{', '.join(required)}, and it names {', '.join(names[:30])[:400]}."
            )
        chosen = [n for n in names if n and (optional is None or n in required or n in optional)]
        if twice := [name for name in chosen if chosen.count(name) > 1]:
            raise InputError(f"{label} has two columns named {twice[0]}. Remove one.")
        if self._sources and (odd := sorted({*chosen} ^ {*self.names})):
            raise InputError(
                f"only one of {self._sources[0][0]} and {label} has the column {odd[0]}. "
                "Give a log's files the same columns, and keep other files out of its folder."
            )
        return chosen

    def _load(self, label: str, opened: Opened, names: list[str]) -> None:
        command = "INSERT INTO cells" if self._sources else "CREATE TABLE cells AS"
        self.names = self.names or names
        self.typed_as_text |= {*opened.typed_as_text}
        texts = ", ".join(f"{cell} AS t{place}" for place, cell in enumerate(opened.cells))
        every = ", ".join(f"t{p}" for _, p in sorted((n, p) for p, n in enumerate(opened.names)))
        kept = ", ".join(f"t{opened.names.index(n)} AS {self.cell(n)}" for n in self.names)
        self._database.execute(
            f"{command} SELECT {len(self._sources)} AS source, {opened.semicolons} AS semicolons, "
            f"misshapen, hash({every}) AS content, concat({every}) = '' AS empty, {kept} "
            f"FROM (SELECT {opened.misshapen}::VARCHAR AS misshapen, {texts} "
            f"FROM {opened.relation})"
        )
        self._database.execute(
            "CREATE OR REPLACE VIEW body AS SELECT rowid, * FROM cells WHERE NOT empty"
        )
        self._sources.append((label, "" if opened.misshapen == "NULL" else " below the header"))

    def _first(self, what: str, where: str) -> tuple[str, str] | None:
        """Where the first such row is, and its `what`."""
        found = self.ask(f"SELECT rowid, source, {what} FROM body WHERE {where} ORDER BY 1 LIMIT 1")
        if not found:
            return None
        ((place, source, value),) = found
        ((start,),) = self.ask(f"SELECT min(rowid) FROM cells WHERE source = {source}")
        label, below = self._sources[source]
        return f"{label}, row {place - start + 1}{below}", value


class MissingColumnError(InputError):
    """For a reader that knows a better cure."""


@contextmanager
def open_table(
    sources: Sequence[Source],
    required: Collection[str],
    optional: Collection[str] | None = (),
    layout: Layout | None = None,
    time_zone: str = "UTC",
) -> Iterator[InputTable]:
    """The columns with these plain names, or with `optional=None`, all that there are."""
    settings: Any = {"autoinstall_known_extensions": False, "memory_limit": "1GB", "threads": 2}
    with (
        TemporaryDirectory(prefix="kuaisim-") as scratch,
        duckdb.connect(Path(scratch, "table.duckdb"), config=settings) as database,
    ):
        database.execute(f"SET enable_progress_bar = false; SET TimeZone = {literal(time_zone)}")
        table = InputTable(database, Path(scratch))
        for source in sources:
            table.add(source, required, optional, layout=layout)
        yield table
