"""Opening a CSV, Parquet or JSON Lines file, or a DataFrame, as columns of text in DuckDB."""

import csv
import glob
import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO
from unicodedata import normalize

import duckdb
import numpy as np
import pandas as pd
import pyarrow

from kuaisim.core.errors import InputError
from kuaisim.data.files.archive import UnpackLimit
from kuaisim.data.files.kinds import WORDS_FOR_NULL, is_missing_value, literal

Source = Path | pd.DataFrame
SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".pq")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz")
RECBOLE_SUFFIXES = (".inter", ".user", ".item")
MAX_COLUMNS = 1000
JSON_COPY = "rows.json"
"""The name of the scratch copy of a JSON file, which is what DuckDB reads."""
_HEADER_WITHIN = 20
"""A title may precede the header, so the header is searched for in this many lines."""
_LONGEST_HEADER = 100_000
_RECBOLE_TYPE = re.compile(r":(token|float)(_seq)?\s*$")
_EXACT_BITS = {"float16": 11, "float32": 24, "float64": 53}
"""Each type of float holds every whole number below this power of two, and rounds larger ones."""
_QUOTED_WORD = re.compile(b'"(?:NA|%s)"' % "|".join(map(re.escape, WORDS_FOR_NULL)).encode())
# Plain `trim` leaves tabs. Trimming them everywhere would double the time that reading takes.
_TRIMMED = "coalesce(trim(CASE WHEN contains({0}, '\t') THEN trim({0}, ' \t') ELSE {0} END), '')"


@dataclass(frozen=True)
class TextLayout:
    """Describes a text file that has no header."""

    names: Sequence[str]
    separator: str | None = None
    """By default it is found from the first row. A file that is given one has no quotes."""
    encoding: str = "utf-8-sig"


@dataclass(frozen=True)
class OpenedSource:
    """A file or a DataFrame, as the pieces of SQL that read it."""

    relation: str
    """SQL for the source's rows, in order."""
    names: list[str]
    values: list[str]
    """SQL for each column's text, which is never NULL."""
    typed_as_text: Collection[str] = ()
    """The columns that their source declares to be text, even if they hold only digits."""
    semicolons: bool = False
    """Whether `;` separates the values. A comma in a number is then its decimal mark."""
    malformed: str | None = None
    """For a CSV file, SQL that gives a row's fault: 'fewer' or 'more' values than the header,
    'rows' for a stray quote that joins rows, or else NULL."""
    spaced_lists: Collection[str] = ()
    """The columns that a RecBole header declares to hold values that are separated by spaces."""
    typed_lists: Collection[str] = ()
    """The columns that their source declares to be lists."""
    is_sparse: bool = False
    """Whether it leaves out a column that has no value in any of its rows, as JSON does."""
    are_quoted: Sequence[str] = ()
    """SQL for whether each column's value is in quotes. It is left out if that never matters."""

    def quoted_words(self, names: Collection[str]) -> str:
        """Return SQL that lists those of `names` whose value is a word such as None, in quotes."""
        tests = [
            f"CASE WHEN {is_missing_value(value)} AND {is_quoted} THEN {literal(name)} END"
            for name, value, is_quoted in zip(
                self.names, self.values, self.are_quoted, strict=False
            )
            if name in names
        ]
        return f"list_distinct([{', '.join(tests)}])" if tests else "NULL::VARCHAR[]"

    def with_constants(self, constants: Mapping[str, str]) -> "OpenedSource":
        """Add columns that have one value throughout, unless the source has them itself."""
        added = {name: literal(text) for name, text in constants.items() if name not in self.names}
        return replace(self, names=[*self.names, *added], values=[*self.values, *added.values()])


def plain_name(name: object) -> str:
    """Normalise a column name, so that headers match in any case, spacing and punctuation."""
    return "_".join(re.findall(r"[^\W_]+", normalize("NFKC", str(name)).lower()))


def is_table(path: Path) -> bool:
    return path.name.lower().endswith((*SUFFIXES, *JSON_SUFFIXES, *RECBOLE_SUFFIXES))


def open_source(
    database: duckdb.DuckDBPyConnection,
    source: Source,
    wanted: Collection[str],
    scratch: Path,
    layout: TextLayout | None,
) -> OpenedSource:
    """Open a source. A CSV file's header row is found by looking for the `wanted` names."""
    if isinstance(source, pd.DataFrame):
        indexed = [name for name in source.index.names if name and name not in source.columns]
        frame = source.reset_index(indexed) if indexed else source
        names = plain_names(frame.columns, wanted)
        frame = frame.set_axis([f"c{index}" for index in range(frame.shape[1])], axis=1)
        casts = {name: "string" for name, kind in frame.dtypes.items() if _is_unsupported(kind)}
        database.register("frame", frame.astype(casts))
        return _open_typed(database, "frame", names, [*map(_exact_bits, frame.dtypes)])
    if source.suffix.lower() in (".parquet", ".pq"):
        path = literal(glob.escape(str(source)))
        relation = f"read_parquet({path}, hive_partitioning = false)"
        names = plain_names(database.sql(f"FROM {relation}").columns, wanted)
        return _open_typed(database, relation, names)
    if source.name.lower().endswith(JSON_SUFFIXES):
        return _open_json(database, source, wanted, scratch)
    return _open_csv(source, wanted, scratch, layout)


def _open_typed(
    database: duckdb.DuckDBPyConnection, source: str, names: list[str], bits: Sequence[int] = ()
) -> OpenedSource:
    """Cast a typed source to text, so that every source is validated by the same rules.

    `bits` gives the precision of each column before DuckDB read it.
    """
    relation = f"{source} AS typed({', '.join(f'c{index}' for index in range(len(names)))})"
    types = database.sql(f"FROM {relation}").types
    kinds = [kind.id for kind in types]
    values = []
    for index, kind in enumerate(types):
        text = f"c{index}"
        floats = re.fullmatch(r"(FLOAT|DOUBLE)(\[\d*\])?", str(kind))
        if floats:
            exact = min(24 if floats[1] == "FLOAT" else 53, bits[index] if bits else 53)
            in_list = f"list_transform({text}, lambda x: {_float_text('x', exact)})"
            text = in_list if floats[2] else _float_text(text, exact)
        values.append(_TRIMMED.format(f"(({text})::VARCHAR)"))
    texts = {name for name, kind in zip(names, kinds, strict=True) if kind in ("varchar", "enum")}
    lists = {name for name, kind in zip(names, kinds, strict=True) if kind in ("list", "array")}
    return OpenedSource(relation, names, values, texts, typed_lists=lists)


def _float_text(value: str, bits: int) -> str:
    """Return SQL that writes a float. pandas uses floats for integers with missing values.

    A number that may have been rounded gets an exponent, with which it is no id and no time.
    """
    return (
        f"CASE WHEN isnan({value}) THEN NULL "
        f"WHEN abs({value}) >= 2 ** {bits} THEN printf('%.{bits // 3}e', {value}::DOUBLE) "
        f"WHEN {value} = trunc({value}) THEN {value}::BIGINT::VARCHAR ELSE {value}::VARCHAR END"
    )


def _exact_bits(kind: object) -> int:
    kind = kind.categories.dtype if isinstance(kind, pd.CategoricalDtype) else kind
    return _EXACT_BITS.get(str(getattr(kind, "numpy_dtype", kind)), 53)


def check_exact_ids(ids: pd.Series) -> None:
    """Refuse ids that are floats so large that one may have been rounded to another."""
    if isinstance(ids.dtype, pd.CategoricalDtype):
        ids = ids.cat.categories.to_series()
    if ids.dtype == object:
        floats = ids[ids.map(lambda value: isinstance(value, float | np.floating))]
        rounded = [id_ for id_ in floats if abs(id_) >= 2 ** _exact_bits(np.asarray(id_).dtype)]
    elif pd.api.types.is_float_dtype(ids):
        rounded = ids[ids.abs() >= 2 ** _exact_bits(ids.dtype)].tolist()
    else:
        return
    if rounded:
        raise InputError(
            f"the id {rounded[0]:.0f} is a float that may have lost digits to rounding. Give ids "
            "as integers or text."
        )


def _open_json(
    database: duckdb.DuckDBPyConnection, path: Path, wanted: Collection[str], scratch: Path
) -> OpenedSource:
    """Read every value as text, since warehouses put large integers in quotes."""
    copy = scratch / JSON_COPY
    with _copied(path, "utf-8-sig", copy) as (lines, stream):
        stream.writelines(lines)
    objects = f"read_json_objects({literal(glob.escape(str(copy)))}, format = 'auto')"
    found = database.execute(
        f"SELECT DISTINCT unnest(json_keys(json)) FROM {objects} ORDER BY 1 LIMIT {MAX_COLUMNS + 1}"
    )
    keys = [key for (key,) in found.fetchall()]
    if not keys:
        raise InputError(f"{path} holds no JSON objects. Write one object for each row.")
    pointers = [literal("/" + key.replace("~", "~0").replace("/", "~1")) for key in keys]
    texts = f"json_extract_string(json, [{', '.join(pointers)}])"
    relation = f"(SELECT json, {texts} AS texts FROM {objects})"
    values = [_TRIMMED.format(f"texts[{place}]") for place in range(1, len(keys) + 1)]
    quoted = [f"json_type(json, {pointer}) = 'VARCHAR'" for pointer in pointers]
    names = plain_names(keys, wanted)
    return OpenedSource(relation, names, values, is_sparse=True, are_quoted=quoted)


@contextmanager
def _copied(path: Path, encoding: str, copy: Path) -> Iterator[tuple[list[str], TextIO]]:
    """Copy a text file as UTF-8. The caller gets its first lines, and writes those it wants.

    The copy has uniform line endings. DuckDB accepts mixed ones only in its lenient mode, where a
    stray quote merges rows without an error.
    """
    with _text(path, encoding) as text, copy.open("w", encoding="utf-8") as stream:
        lines = _first_lines(text)
        if not "".join(lines).strip():
            raise InputError(f"{path} is empty. Download or export it again.")
        yield lines, stream
        limit = UnpackLimit(path)
        for piece in iter(lambda: text.read(2**22), ""):
            limit.add(stream.write(piece))


def _text(path: Path, encoding: str) -> TextIO:
    compression = "gzip" if path.suffix.lower() == ".gz" else "detect"
    return io.TextIOWrapper(pyarrow.input_stream(path, compression), encoding)


def _first_lines(text: TextIO) -> list[str]:
    return [text.readline(_LONGEST_HEADER) for _ in range(_HEADER_WITHIN)]


def first_two_rows(source: Source, wanted: Collection[str]) -> tuple[list[str], list[str]] | None:
    """Return the row that would be a CSV file's header, and the next. Other sources give None."""
    if isinstance(source, pd.DataFrame):
        return None
    if source.name.lower().endswith((".parquet", ".pq", *JSON_SUFFIXES)):
        return None
    with _text(source, "utf-8-sig") as text:
        lines = _first_lines(text)
    start, separator, first = _header(lines, wanted)
    second = next(csv.reader(lines[start:], delimiter=separator), [])
    if len(first) == 1:
        first, second = (re.split("::| ", "".join(row).strip()) for row in (first, second))
    return first, second


def _open_csv(
    path: Path, wanted: Collection[str], scratch: Path, layout: TextLayout | None
) -> OpenedSource:
    encoding = layout.encoding if layout else "utf-8-sig"
    copy = scratch / "rows.csv"
    with _copied(path, encoding, copy) as (lines, stream):
        if layout:
            separator = layout.separator or _separator(path, lines, len(layout.names))
            start = 0
            header = list(layout.names)
        else:
            start, separator, header = _header(lines, wanted)
        stream.writelines(lines[start:])
    names = plain_names(header, wanted)

    # One spare column catches a row that is too long. No value equals `nullstr`, so NULL means that
    # the row ended early.
    width = len(names)
    quote = "''" if layout and layout.separator else "'\"'"
    columns = ", ".join(f"'c{index}': 'VARCHAR'" for index in range(width + 1))
    read = (
        f"read_csv({literal(glob.escape(str(copy)))}, delim = {literal(separator)}, "
        f"columns = {{{columns}}}, quote = {quote}, escape = {quote}, header = false, "
        "auto_detect = false, null_padding = true, parallel = false, hive_partitioning = false"
    )
    relation = f"{read}, nullstr = chr(1))"
    quoted = []
    if _has_quoted_words(copy):  # A second reading finds them, by making the bare ones NULL.
        words = ", ".join(map(literal, (*WORDS_FOR_NULL, "NA")))
        second = ", ".join(f"q{index}" for index in range(width + 1))
        relation += f" POSITIONAL JOIN {read}, nullstr = [{words}], allow_quoted_nulls = false) "
        relation += f"AS second({second})"
        quoted = [f"q{index} = trim(q{index})" for index in range(width)]
    values = [_TRIMMED.format(f"c{index}") for index in range(width)]
    malformed = (
        f"CASE WHEN c{width - 1} IS NULL THEN 'fewer' WHEN trim(c{width}) <> '' THEN 'more' "
        f"WHEN {_spans_rows(width, separator)} THEN 'rows' END"
    )
    spaced_lists = {
        name for name, written in zip(names, header, strict=True) if written.endswith(":token_seq")
    }
    return OpenedSource(
        relation,
        names,
        values,
        semicolons=separator == ";",
        malformed=malformed,
        spaced_lists=spaced_lists,
        are_quoted=quoted,
    )


def _has_quoted_words(path: Path) -> bool:
    with path.open("rb") as file:
        pieces = iter(lambda: file.read(2**22) + file.readline(), b"")
        return any(map(_QUOTED_WORD.search, pieces))


def _separator(path: Path, lines: list[str], width: int) -> str:
    first = next(line for line in lines if line.strip())
    for separator in "\t,;| ":
        if len(next(csv.reader([first], delimiter=separator))) == width:
            return separator
    if len(first.split("::")) == width:
        return "::"
    raise InputError(
        f"`header` names {width} columns, and the first row of {path} has another number of "
        f"values: {first.strip()[:80]!r}. Name every column."
    )


def _spans_rows(width: int, separator: str) -> str:
    """Return SQL for whether a value holds the end of its row and the start of a later row.

    Two stray quotes in one column cause that, and the file is still valid CSV. Prose has line
    breaks and commas too, so the later row must begin as this one does, such as with a number.
    """
    text = f"[^{separator[0]}\\n]*"
    value = f"(?:{text}[{separator[0]}])"
    alike = (
        "CASE WHEN regexp_full_match(c0, '\\d+') THEN '\\n[ -]*\\d+ *[{0}][^\\n]*$' "
        "WHEN NOT contains(c0, ' ') THEN '\\n *[^ {0}\\n]* *[{0}][^\\n]*$' ELSE '' END"
    ).format(separator[0])
    return " OR ".join(
        f"(contains(c{index}, chr(10)) AND regexp_full_match(c{index}, "
        f"'(?s){value}{{{width - 1 - index}}}{text}\\n(?:.*\\n)?{value}{{{index}}}{text}')"
        + (f" AND regexp_matches(c{index}, {alike}))" if index else ")")
        for index in range(width)
    )


def _header(lines: list[str], wanted: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the first data line, the separator and the header that matches `wanted` best.

    DuckDB's sniffer relies on the rows' lengths, so a title or one malformed row misleads it.
    """

    def fit(found: tuple[int, str, list[str]]) -> tuple[int, int]:
        names = plain_names(found[2], wanted)
        return len({*wanted} & {*names}), sum(map(bool, names))

    possible_headers = (
        (above + 1, separator, values)
        for above, line in enumerate(lines)
        for separator in ",;\t|"
        for values in csv.reader([line], delimiter=separator, skipinitialspace=True)
    )
    start, separator, header = max(possible_headers, key=fit)
    while len(header) > 1 and not header[-1].strip():
        header.pop()
    return start, separator, header


def plain_names(header: Collection[object], wanted: Collection[str]) -> list[str]:
    """Normalise a header. A name such as userId becomes user_id if that is among `wanted`.

    RecBole's `user_id:token` loses its type, unless the name is wanted with it.
    """
    spellings = {name.replace("_", ""): name for name in wanted}
    names = []
    for index, value in enumerate(header, 1):
        name = plain_name(value)
        if name not in wanted:
            name = plain_name(_RECBOLE_TYPE.sub("", str(value))) or _numbered(value, index)
        names.append(name if name in wanted else spellings.get(name.replace("_", ""), name))
    return names


def _numbered(value: object, index: int) -> str:
    """Name a column whose header has no letters, such as `%`. A blank one is not read."""
    return f"column_{index}" if str(value).strip() else ""


def _is_unsupported(kind: object) -> bool:
    """Whether this is a period or interval dtype, which DuckDB cannot read from pandas."""
    kind = kind.categories.dtype if isinstance(kind, pd.CategoricalDtype) else kind
    return isinstance(kind, pd.PeriodDtype | pd.IntervalDtype)
