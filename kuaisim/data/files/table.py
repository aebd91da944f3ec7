"""Reading and validating typed columns from one or more files, with DuckDB."""

import csv
import re
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import duckdb
import pandas as pd

from kuaisim.core.errors import InputError
from kuaisim.core.temporary import reporting_full_disk, temporary_folder
from kuaisim.data.files.kinds import ID, Kind, literal
from kuaisim.data.files.sources import (
    MAX_COLUMNS,
    OpenedSource,
    Source,
    TextLayout,
    open_source,
    plain_names,
)


def hide_progress_bar(database: duckdb.DuckDBPyConnection) -> None:
    # In a notebook without ipywidgets it is off already, and setting it would raise an error.
    if database.execute("SELECT current_setting('enable_progress_bar')").fetchall()[0][0]:
        database.execute("SET enable_progress_bar = false")


_MALFORMED = {
    "fewer": "fewer values than the header. Close any open quote in it, or if the file was cut "
    "off, download or export it again",
    "more": "more values than the header. Put quotes around a value that holds the separator",
    "rows": "a quoted value that seems to hold the rows after it. Remove the stray quote, or if "
    "the quote is intended, remove the value's line breaks",
}


class MissingColumns(InputError):  # noqa: N818
    """A table lacks the columns that are named in `missing`."""

    missing: Sequence[str] = ()


class Column(NamedTuple):
    name: str
    kind: Kind


class Expression(NamedTuple):
    """A value that is computed from any number of columns."""

    parts: tuple[str | Column, ...]
    """Pieces of SQL, and the columns whose parsed values stand between them."""
    hint: str = ""
    """What an error says if the columns are valid, and the result is not."""
    empty_hint: str = ""
    """What an error adds if a column is empty."""

    @property
    def columns(self) -> list[Column]:
        return [part for part in self.parts if isinstance(part, Column)]

    @property
    def name(self) -> str:
        return next((column.name for column in self.columns), "")


Value = Column | Expression


class _Wanted(NamedTuple):
    required: Collection[str]
    optional: Collection[str] | None
    missing_hint: str
    spellings: Collection[str]


class InputTable:
    """Rows of text in an on-disk database, so that a log larger than memory can be read.

    Queries read the view `body`, which leaves out the dropped rows of the table `all_rows`. Its
    `rowid` is the row of the files, and `ordinal` orders its own rows. The column `content` is a
    hash of the whole row, including the columns that are not read.
    """

    def __init__(self, database: duckdb.DuckDBPyConnection, scratch: Path, wanted: _Wanted) -> None:
        self._database, self._scratch, self._wanted = database, scratch, wanted
        self._sources: list[tuple[str, str]] = []
        self.names: list[str] = []
        self.typed_as_text: set[str] = set()
        self.spaced_lists: set[str] = set()
        self.typed_lists: set[str] = set()
        self._sparse_names: list[str] = []
        self.partitions: set[str] = set()
        """The columns that come from folders' names, such as `day=2024-03-01`."""
        self.dropped: Counter[str] = Counter()
        """The numbers of rows that `body` leaves out, by reason."""

    @property
    def origin(self) -> str:
        first, others = self._sources[0][0], len(self._sources) - 1
        return f"{first} (and {others} more)" if others else first

    def text(self, name: str) -> str:
        """Return SQL for a column's raw text. `value` returns SQL for its parsed value."""
        return f"c{self.names.index(name)}"

    def value(self, column: Value) -> str:
        if isinstance(column, Expression):
            parts = (it if isinstance(it, str) else self.value(it) for it in column.parts)
            return f"({' '.join(parts)})"
        return column.kind.of(self.text(column.name))

    def is_marked_as_text(self, name: str) -> str:
        """Return SQL for whether a word such as None is text, by its quotes or by its type."""
        if name in self.typed_as_text:
            return "true"
        return f"coalesce(list_contains(quoted, {literal(name)}), false)"

    def query(self, sql: str) -> list[tuple[Any, ...]]:
        return self._database.execute(sql).fetchall()

    def register(self, name: str, frame: pd.DataFrame) -> None:
        self._database.register(name, frame)

    def count(self, where: str = "true") -> int:
        return int(self.query(f"SELECT count(*) FROM body WHERE {where}")[0][0])

    def drop(self, reason: str, where: str) -> None:
        """Leave out the rows for which the SQL `where` holds. Call this before `reshape`."""
        changed = self.query(f"UPDATE all_rows SET dropped = true WHERE NOT dropped AND ({where})")
        self.dropped[reason] += changed[0][0]

    def reshape(self, select: str) -> None:
        """Replace `body` by the result of a query, which must keep its columns."""
        self.query(f"CREATE TABLE reshaped AS {select}")
        self.query("CREATE OR REPLACE VIEW body AS FROM reshaped")

    def frame(
        self, columns: Mapping[str, Value], where: str = "true", **others: str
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
        if name in self.typed_as_text or not self.count(f"suffix({text}, '.0')"):
            return Column(name, ID)
        floats = (
            f"source IN (SELECT source FROM body WHERE {text} <> '' GROUP BY source HAVING "
            f"bool_and(regexp_full_match({text}, '-?(0|[1-9][0-9]*)[.]0')))"
        )
        size = f"abs(try_cast({text} AS DOUBLE))"
        # Only one in four such ids fits a float32 by chance.
        ((were_float32,),) = self.query(
            f"SELECT count(DISTINCT x) >= 5 AND bool_and(x = try_cast(x AS FLOAT)) FROM "
            f"(SELECT {size} AS x FROM body WHERE {floats}) WHERE x >= 2 ** 25"
        )
        rounded = f"{floats} AND {size} >= 2 ** {24 if were_float32 else 53}"
        self.reject_first(name, rounded, f"It must be {ID.expected}.")
        self.query(f"UPDATE all_rows SET {text} = left({text}, -2) WHERE {floats}")
        return Column(name, ID)

    def check(self, column: Value, where: str = "true", empty_hint: str = "") -> None:
        if isinstance(column, Expression):
            wrong = f"({where}) AND {self.value(column)} IS NULL"
            for operand in column.columns:
                self.check(operand, wrong, column.empty_hint)
            if column.hint:
                self.reject_first(column.name, wrong, column.hint)
            return
        given = f"{self.text(column.name)} <> ''" if column.kind.optional else "true"
        wrong = f"({where}) AND {given} AND {self.value(column)} IS NULL"
        self.reject_first(column.name, wrong, f"It must be {column.kind.expected}.", empty_hint)

    def reject_first(self, name: str, wrong: str, hint: str, empty_hint: str = "") -> None:
        """Raise an InputError that names the first row for which the SQL `wrong` holds, if any."""
        fault = self.first_fault(name, wrong, hint, empty_hint)
        if fault:
            raise InputError(fault)

    def first_fault(self, name: str, wrong: str, hint: str, empty_hint: str = "") -> str | None:
        found = self._first(self.text(name), wrong)
        if found is None:
            return None
        row, text = found
        fault = f"{text[:80]!r}. {hint}" if text else f"empty. {hint} {empty_hint}".rstrip()
        return f"{row}: {name} is {fault}"

    def add(self, source: Source, layout: TextLayout | None, partitions: Mapping[str, str]) -> None:
        label = "the DataFrame" if isinstance(source, pd.DataFrame) else str(source)
        try:
            wanted = [*self._wanted.required, *(self._wanted.optional or self._wanted.spellings)]
            opened = open_source(self._database, source, wanted, self._scratch, layout)
            constants = dict(zip(plain_names(partitions, wanted), partitions.values(), strict=True))
            self.partitions |= constants.keys() - {*opened.names}
            opened = opened.with_constants(constants)
            if opened.is_sparse:
                opened = self._with_absent_keys(opened)
            self._load(label, opened, self._chosen(label, opened.names))
        except (duckdb.Error, csv.Error, UnicodeDecodeError, OSError) as error:
            cause = str(error).replace(str(self._scratch / "rows.json"), label)
            cause = " ".join(re.split("Possible|Try |LINE ", cause)[0].split())[:300]
            raise InputError(
                f"{label} cannot be read ({cause}). Save it whole, as Parquet, or as CSV or JSON "
                "Lines in UTF-8."
            ) from None
        last = len(self._sources) - 1
        if found := self._first("malformed", f"source = {last} AND malformed > ''"):
            raise InputError(f"{found[0]}, has {_MALFORMED[found[1]]}.")

    def finish(self) -> None:
        """Check what only all the sources together show."""
        if self._sparse_names:
            self._check_required(self.origin, self._sparse_names)
        self.dropped["empty"] = self.query("SELECT count(*) FROM all_rows WHERE dropped")[0][0]

    def _with_absent_keys(self, opened: OpenedSource) -> OpenedSource:
        """Give this source the earlier ones' columns, and them its own, with no values."""
        required, optional = self._wanted.required, self._wanted.optional
        self._sparse_names = list(dict.fromkeys([*self._sparse_names, *opened.names]))
        for name in opened.names if self._sources else ():
            if name and name not in self.names and (optional is None or name in optional):
                self.names.append(name)
                self.query(f"ALTER TABLE all_rows ADD COLUMN {self.text(name)} VARCHAR DEFAULT ''")
        return opened.with_constants(dict.fromkeys([*required, *self.names], ""))

    def _check_required(self, label: str, names: list[str]) -> None:
        required, hint = self._wanted.required, self._wanted.missing_hint
        if missing := [name for name in required if name not in names]:
            found = textwrap.shorten(", ".join(filter(None, names)), 400, placeholder=" and more")
            error = MissingColumns(
                f"{label} has no column {', '.join(missing)}. Its header row must name "
                f"{', '.join(required)}, and it names {found}. {hint}".rstrip()
            )
            error.missing = missing
            raise error

    def _chosen(self, label: str, names: list[str]) -> list[str]:
        required, optional = self._wanted.required, self._wanted.optional
        if len(names) > MAX_COLUMNS:
            raise InputError(
                f"{label} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}. "
                "Give a row for each user and item, not a matrix."
            )
        self._check_required(label, names)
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
        self.spaced_lists |= {*opened.spaced_lists}
        self.typed_lists |= {*opened.typed_lists}
        texts = ", ".join(f"{text} AS t{index}" for index, text in enumerate(opened.values))
        every = ", ".join(f"t{p}" for _, p in sorted((n, p) for p, n in enumerate(opened.names)))
        own = ", ".join(f"t{p}" for p, n in enumerate(opened.names) if n not in self.partitions)
        kept = "".join(f", t{opened.names.index(n)} AS {self.text(n)}" for n in self.names)
        self._database.execute(
            f"{command} SELECT {len(self._sources)} AS source, {opened.semicolons} AS semicolons, "
            f"malformed, quoted, hash({every}) AS content, concat({own}) = '' AS dropped{kept} "
            f"FROM (SELECT {opened.malformed}::VARCHAR AS malformed, {texts}, "
            f"{opened.quoted_words(self.names)} AS quoted "
            f"FROM {opened.relation})"
        )
        self._database.execute(
            "CREATE OR REPLACE VIEW body AS "
            "SELECT rowid, rowid AS ordinal, * FROM all_rows WHERE NOT dropped"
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


def _partitions(sources: Sequence[Source], root: Path | None) -> list[dict[str, str]]:
    """Read the folders that Hive, Spark and Athena name as `key=value`, if every file has them."""
    found = []
    for source in sources:
        folders = source.relative_to(root).parent.parts if root and isinstance(source, Path) else ()
        pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
        found.append({key: it.replace("__HIVE_DEFAULT_PARTITION__", "") for key, it in pairs})
    shared = [key for key in found[0] if all(key in it for it in found)]
    return [{key: it[key].strip() for key in shared} for it in found]


@contextmanager
def open_table(
    sources: Sequence[Source],
    required: Collection[str],
    optional: Collection[str] | None = (),
    layout: TextLayout | None = None,
    time_zone: str = "UTC",
    missing_hint: str = "",
    root: Path | None = None,
    spellings: Collection[str] = (),
) -> Iterator[InputTable]:
    """Load the named columns of all the sources. With `optional=None`, load every column.

    Partition folders below `root` become columns. `spellings` are names that the header may have.
    """
    settings: Any = {"autoinstall_known_extensions": False, "memory_limit": "1GB", "threads": 2}
    settings["scheduler_process_partial"] = True  # Without it, a long query can ignore Ctrl-C.
    with (
        temporary_folder() as scratch,
        duckdb.connect(scratch / "table.duckdb", config=settings) as database,
        reporting_full_disk(),
    ):
        hide_progress_bar(database)
        database.execute(f"SET TimeZone = {literal(time_zone)}")
        wanted = _Wanted(required, optional, missing_hint, spellings)
        table = InputTable(database, scratch, wanted)
        for source, partitions in zip(sources, _partitions(sources, root), strict=True):
            table.add(source, layout, partitions)
        table.finish()
        yield table
