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
    JSON_COPY,
    MAX_COLUMNS,
    OpenedSource,
    Source,
    TextLayout,
    open_source,
    plain_names,
)

EMPTY_ROWS = "empty"
"""The reason under which rows without any value are dropped."""
_MALFORMED = {
    "fewer": "fewer values than the header. Close any open quote in it, or if the file was cut "
    "off, download or export it again",
    "more": "more values than the header. Put quotes around a value that holds the separator",
    "rows": "a quoted value that seems to hold the rows after it. Remove the stray quote, or if "
    "the quote is intended, remove the value's line breaks",
}


class MissingColumns(InputError):  # noqa: N818
    """A table lacks the columns that are named in `missing`."""

    def __init__(self, message: str, missing: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.missing = missing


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
    """The arguments of `open_table` that choose the columns."""

    required: Collection[str]
    optional: Collection[str] | None
    missing_hint: str
    spellings: Collection[str]


class _LoadedSource(NamedTuple):
    label: str
    """What messages call it."""
    is_csv: bool


class InputTable:
    """Rows of text in an on-disk database, so that a log larger than memory can be read.

    Queries read the view `body`, which leaves out the dropped rows of the table `all_rows`. Its
    `rowid` is the row of the files, and `ordinal` orders its own rows. The column `content` is a
    hash of the whole row, including the columns that are not read.
    """

    def __init__(self, database: duckdb.DuckDBPyConnection, scratch: Path, wanted: _Wanted) -> None:
        self._database = database
        self._scratch = scratch
        self._wanted = wanted
        self._sources: list[_LoadedSource] = []
        self.names: list[str] = []
        self.header: list[str] = []
        """The names of all the sources' columns, whether or not they are loaded."""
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
        """What messages call the table."""
        first = self._sources[0].label
        others = len(self._sources) - 1
        return f"{first} (and {others} more)" if others else first

    def text(self, name: str) -> str:
        """Return SQL for a column's raw text. `value` returns SQL for its parsed value."""
        return f"c{self.names.index(name)}"

    def value(self, column: Value) -> str:
        if isinstance(column, Expression):
            parts = (part if isinstance(part, str) else self.value(part) for part in column.parts)
            return f"({' '.join(parts)})"
        return column.kind.of(self.text(column.name))

    def is_marked_as_text(self, name: str) -> str:
        """Return SQL for whether a word such as None is text, by its quotes or by its type."""
        if name in self.typed_as_text:
            return "true"
        return f"coalesce(list_contains(quoted, {literal(name)}), false)"

    def query(self, sql: str) -> list[tuple[Any, ...]]:
        return self._database.execute(sql).fetchall()

    def count(self, where: str = "true") -> int:
        return int(self.query(f"SELECT count(*) FROM body WHERE {where}")[0][0])

    def has_row(self, where: str = "true") -> bool:
        """Whether the SQL `where` holds in any row. Unlike `count`, it stops at the first."""
        return bool(self.query(f"FROM body WHERE {where} LIMIT 1"))

    def check_has_rows(self) -> None:
        if self.has_row():
            return
        reasons = sorted(name for name, rows in self.dropped.items() if rows and name != EMPTY_ROWS)
        if reasons:
            raise InputError(f"every row of {self.origin} is dropped: {', '.join(reasons)}.")
        raise InputError(f"{self.origin} has a header but no rows. Download or export it again.")

    def is_among(self, column: Value, ids: pd.Index) -> str:
        """Return SQL for whether a row's value is one of `ids`."""
        name = f"ids_{id(ids)}"
        self._database.register(name, pd.DataFrame({"id": ids.astype(str)}))
        return f"{self.value(column)}::VARCHAR IN (FROM {name})"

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
        """Refuse the first row, among those that match `where`, whose value cannot be parsed."""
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
        """Return the message that `reject_first` would raise, or None if no row is wrong."""
        found = self._first(self.text(name), wrong)
        if found is None:
            return None
        row, text = found
        fault = f"{text[:80]!r}. {hint}" if text else f"empty. {hint} {empty_hint}".rstrip()
        return f"{row}: {name} is {fault}"

    def add(self, source: Source, layout: TextLayout | None, partitions: Mapping[str, str]) -> None:
        """Append a source's rows. `partitions` are the columns that its folders' names give."""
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
            cause = _library_cause(error, self._scratch / JSON_COPY, label)
            raise InputError(
                f"{label} cannot be read ({cause}). Save it whole, as Parquet, or as CSV or JSON "
                "Lines in UTF-8."
            ) from None
        last = len(self._sources) - 1
        found = self._first("malformed", f"source = {last} AND malformed > ''")
        if found:
            row, fault = found
            raise InputError(f"{row}, has {_MALFORMED[fault]}.")

    def finish(self) -> None:
        """Check what only all the sources together show."""
        if self._sparse_names:
            self._check_required(self.origin, self._sparse_names)
        self.dropped[EMPTY_ROWS] = self.query("SELECT count(*) FROM all_rows WHERE dropped")[0][0]

    def _with_absent_keys(self, opened: OpenedSource) -> OpenedSource:
        """Give a JSON source and the earlier ones each other's columns, as empty ones."""
        optional = self._wanted.optional
        self._sparse_names = list(dict.fromkeys([*self._sparse_names, *opened.names]))
        for name in opened.names:
            is_wanted = name and (optional is None or name in optional)
            if self._sources and is_wanted and name not in self.names:
                self.names.append(name)
                self.query(f"ALTER TABLE all_rows ADD COLUMN {self.text(name)} VARCHAR DEFAULT ''")
        return opened.with_constants(dict.fromkeys([*self._wanted.required, *self.names], ""))

    def _check_required(self, label: str, names: list[str]) -> None:
        required = self._wanted.required
        missing = [name for name in required if name not in names]
        if missing:
            found = textwrap.shorten(", ".join(filter(None, names)), 400, placeholder=" and more")
            message = (
                f"{label} has no column {', '.join(missing)}. Its header row must name "
                f"{', '.join(required)}, and it names {found}. {self._wanted.missing_hint}"
            )
            raise MissingColumns(message.rstrip(), missing)

    def _chosen(self, label: str, names: list[str]) -> list[str]:
        """Check a source's header, and return the names of the columns to load."""
        if len(names) > MAX_COLUMNS:
            raise InputError(
                f"{label} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}. "
                "Give a row for each user and item, not a matrix."
            )
        self._check_required(label, names)
        chosen = [name for name in names if name]
        if self._wanted.optional is not None:
            wanted = {*self._wanted.required, *self._wanted.optional}
            chosen = [name for name in chosen if name in wanted]
        twice = [name for name in chosen if chosen.count(name) > 1]
        if twice:
            raise InputError(f"{label} has two columns named {twice[0]}. Remove one.")
        unshared = {*chosen} ^ {*self.names}
        if self._sources and unshared:
            raise InputError(
                f"only one of {self._sources[0].label} and {label} has the column {min(unshared)}. "
                "Give a log's files the same columns, and keep other files out of its folder."
            )
        return chosen

    def _load(self, label: str, opened: OpenedSource, names: list[str]) -> None:
        command = "INSERT INTO all_rows" if self._sources else "CREATE TABLE all_rows AS"
        self.names = self.names or names
        self.header = list(dict.fromkeys([*self.header, *filter(None, opened.names)]))
        self.typed_as_text |= {*opened.typed_as_text}
        self.spaced_lists |= {*opened.spaced_lists}
        self.typed_lists |= {*opened.typed_lists}

        texts = ", ".join(f"{text} AS t{index}" for index, text in enumerate(opened.values))
        places = range(len(opened.names))
        # A row's hash must not depend on the order of its file's columns.
        by_name = ", ".join(f"t{place}" for place in sorted(places, key=opened.names.__getitem__))
        in_file = ", ".join(
            f"t{place}" for place in places if opened.names[place] not in self.partitions
        )
        kept = "".join(f", t{opened.names.index(name)} AS {self.text(name)}" for name in self.names)
        self._database.execute(
            f"{command} SELECT {len(self._sources)} AS source, {opened.semicolons} AS semicolons, "
            f"malformed, quoted, hash({by_name}) AS content, concat({in_file}) = '' AS dropped"
            f"{kept} FROM (SELECT {opened.malformed or 'NULL'}::VARCHAR AS malformed, {texts}, "
            f"{opened.quoted_words(self.names)} AS quoted FROM {opened.relation})"
        )
        self._database.execute(
            "CREATE OR REPLACE VIEW body AS "
            "SELECT rowid, rowid AS ordinal, * FROM all_rows WHERE NOT dropped"
        )
        self._sources.append(_LoadedSource(label, is_csv=opened.malformed is not None))

    def _first(self, what: str, where: str) -> tuple[str, str] | None:
        """Return the location of the first row that matches `where`, and its value of `what`."""
        sql = f"SELECT rowid, source, {what} FROM body WHERE {where} ORDER BY 1 LIMIT 1"
        found = self.query(sql)
        if not found:
            return None
        ((index, source, value),) = found
        ((start,),) = self.query(f"SELECT min(rowid) FROM all_rows WHERE source = {source}")
        label, is_csv = self._sources[source]
        below = " below the header" if is_csv else ""
        return f"{label}, row {index - start + 1}{below}", value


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
    """Load some columns of all the sources into one table, which lasts as long as the block.

    Args:
        sources: The files or DataFrames. They must have the same columns.
        required: The columns without which `MissingColumns` is raised.
        optional: The columns to load if they are there. None loads every column.
        layout: The names of the columns, if the files have no header row.
        time_zone: The zone of the times that name none.
        missing_hint: The advice with which the message of `MissingColumns` ends.
        root: The log's folder. The `key=value` folders below it become columns.
        spellings: Names that the header may have, for use when every column is loaded. They
            help to find the header row, and turn a name such as `userId` into `user_id`.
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


def hide_progress_bar(database: duckdb.DuckDBPyConnection) -> None:
    # In a notebook without ipywidgets it is off already, and setting it would raise an error.
    if database.execute("SELECT current_setting('enable_progress_bar')").fetchall()[0][0]:
        database.execute("SET enable_progress_bar = false")


def _partitions(sources: Sequence[Source], root: Path | None) -> list[dict[str, str]]:
    """Read the folders that Hive, Spark and Athena name as `key=value`, if every file has them."""
    by_source = []
    for source in sources:
        folders = source.relative_to(root).parent.parts if root and isinstance(source, Path) else ()
        values = {}
        for folder in folders:
            if "=" in folder:
                key, value = map(unquote, folder.split("=", 1))
                values[key] = value.replace("__HIVE_DEFAULT_PARTITION__", "").strip()
        by_source.append(values)
    shared = [key for key in by_source[0] if all(key in values for values in by_source)]
    return [{key: values[key] for key in shared} for values in by_source]


def _library_cause(error: Exception, copy: Path, label: str) -> str:
    """Quote why DuckDB or pyarrow could not read a file, which only their message says.

    DuckDB goes on to advise options of its own and to show our SQL. Those parts are cut, because
    the user can act on neither.
    """
    message = str(error).replace(str(copy), label)
    cause = re.split("Possible|Try |LINE ", message)[0]
    return " ".join(cause.split())[:300]
