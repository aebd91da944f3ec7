"""Opening a CSV file, a Parquet file or a DataFrame as columns of text in DuckDB."""

import csv
import glob
import io
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

import duckdb
import pandas as pd
import pyarrow

from kuaisim.core.errors import InputError
from kuaisim.data.files.archive import UnpackLimit
from kuaisim.data.files.kinds import literal

Source = Path | pd.DataFrame
SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".pq")
MAX_COLUMNS = 1000
_HEADER_WITHIN = 20
"""A title may precede the header, so the header is searched for in this many lines."""
_LONGEST_HEADER = 100_000
# Plain `trim` leaves tabs. Trimming them everywhere would double the time that reading takes.
_TRIMMED = "coalesce(trim(CASE WHEN contains({0}, '\t') THEN trim({0}, ' \t') ELSE {0} END), '')"


@dataclass(frozen=True)
class TextLayout:
    """Describes a text file that has no header and no quotes."""

    names: Sequence[str]
    separator: str
    encoding: str


@dataclass(frozen=True)
class OpenedSource:
    relation: str
    """SQL for the source's rows, in order."""
    names: list[str]
    values: list[str]
    """SQL for each column's text, which is never NULL."""
    typed_as_text: Collection[str] = ()
    """The columns that their source declares to be text, even if they hold only digits."""
    semicolons: bool = False
    malformed: str = "NULL"
    """SQL that gives 'fewer' or 'more' values than the header, 'rows' (a stray quote) or NULL."""


def plain_name(name: object) -> str:
    """Normalise a column name, so that headers match in any case, spacing and punctuation."""
    return "_".join(re.findall(r"[^\W_]+", normalize("NFKC", str(name)).lower()))


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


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
        return _open_typed(database, "frame", names)
    if source.suffix.lower() in (".parquet", ".pq"):
        path = literal(glob.escape(str(source)))
        relation = f"read_parquet({path}, hive_partitioning = false)"
        names = plain_names(database.sql(f"FROM {relation}").columns, wanted)
        return _open_typed(database, relation, names)
    return _open_csv(source, wanted, scratch, layout)


def _open_typed(database: duckdb.DuckDBPyConnection, source: str, names: list[str]) -> OpenedSource:
    """Cast a typed source to text, so that every source is validated by the same rules."""
    relation = f"{source} AS typed({', '.join(f'c{index}' for index in range(len(names)))})"
    kinds = [kind.id for kind in database.sql(f"FROM {relation}").types]
    values = []
    for index, kind in enumerate(kinds):
        value, text = f"c{index}", f"c{index}::VARCHAR"
        if kind in ("float", "double"):  # pandas uses these for integers with missing values.
            text = (
                f"CASE WHEN {value} = trunc({value}) AND abs({value}) < 2 ** 53 "
                f"THEN {value}::BIGINT::VARCHAR WHEN NOT isnan({value}) THEN {text} END"
            )
        values.append(_TRIMMED.format(f"({text})"))
    texts = {name for name, kind in zip(names, kinds, strict=True) if kind in ("varchar", "enum")}
    return OpenedSource(relation, names, values, texts)


def _open_csv(
    path: Path, wanted: Collection[str], scratch: Path, layout: TextLayout | None
) -> OpenedSource:
    encoding = layout.encoding if layout else "utf-8-sig"
    compression = "gzip" if path.suffix.lower() == ".gz" else "detect"
    # Copy the file with uniform line endings. DuckDB accepts mixed ones only in its lenient mode,
    # where a stray quote merges rows without an error.
    copy = scratch / "rows.csv"
    with (
        io.TextIOWrapper(pyarrow.input_stream(path, compression), encoding) as text,
        copy.open("w", encoding="utf-8") as stream,
    ):
        lines = [text.readline(_LONGEST_HEADER) for _ in range(_HEADER_WITHIN)]
        if not "".join(lines).strip():
            raise InputError(f"{path} is empty. Download or export it again.")
        start, separator, names = (
            (0, layout.separator, list(layout.names)) if layout else _header(lines, wanted)
        )
        stream.writelines(lines[start:])
        limit = UnpackLimit(path)
        while piece := text.read(2**22):
            limit.add(stream.write(piece))

    # One spare column catches a row that is too long. No value equals `nullstr`, so NULL means that
    # the row ended early.
    width, quote = len(names), "''" if layout else "'\"'"
    columns = ", ".join(f"'c{index}': 'VARCHAR'" for index in range(width + 1))
    relation = (
        f"read_csv({literal(glob.escape(str(copy)))}, delim = {literal(separator)}, "
        f"columns = {{{columns}}}, quote = {quote}, escape = {quote}, header = false, "
        "auto_detect = false, null_padding = true, nullstr = chr(1), parallel = false, "
        "hive_partitioning = false)"
    )
    values = [_TRIMMED.format(f"c{index}") for index in range(width)]
    malformed = (
        f"CASE WHEN c{width - 1} IS NULL THEN 'fewer' WHEN trim(c{width}) <> '' THEN 'more' "
        f"WHEN {_spans_rows(width, separator)} THEN 'rows' END"
    )
    return OpenedSource(relation, names, values, semicolons=separator == ";", malformed=malformed)


def _spans_rows(width: int, separator: str) -> str:
    """Return SQL for whether a value holds the end of its row and the start of a later row.

    Two stray quotes in one column cause that, and the file is still valid CSV.
    """
    text = f"[^{separator[0]}\\n]*"
    value = f"(?:{text}[{separator[0]}])"
    return " OR ".join(
        f"(contains(c{index}, chr(10)) AND regexp_full_match(c{index}, "
        f"'(?s){value}{{{width - 1 - index}}}{text}\\n(?:.*\\n)?{value}{{{index}}}{text}'))"
        for index in range(width)
    )


def _header(lines: list[str], wanted: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the first data line, the separator and the names that match `wanted` best.

    DuckDB's sniffer relies on the rows' lengths, so a title or one malformed row misleads it.
    """
    candidates = (
        (above + 1, separator, plain_names(values, wanted))
        for above, line in enumerate(lines)
        for separator in ",;\t|"
        for values in csv.reader([line], delimiter=separator, skipinitialspace=True)
    )
    start, separator, names = max(
        candidates, key=lambda found: (len({*wanted} & {*found[2]}), sum(map(bool, found[2])))
    )
    while len(names) > 1 and not names[-1]:
        names.pop()
    return start, separator, names


def plain_names(header: Collection[object], wanted: Collection[str]) -> list[str]:
    """Normalise a header. A name such as userId becomes user_id if that is among `wanted`."""
    spellings = {name.replace("_", ""): name for name in wanted}
    names = [plain_name(value) or _numbered(value, index) for index, value in enumerate(header, 1)]
    return [n if n in wanted else spellings.get(n.replace("_", ""), n) for n in names]


def _numbered(value: object, index: int) -> str:
    """Name a column whose header has no letters, such as `%`. A blank one is not read."""
    return f"column_{index}" if str(value).strip() else ""


def _is_unsupported(kind: object) -> bool:
    """Whether this is a period or interval dtype, which DuckDB cannot read from pandas."""
    kind = kind.categories.dtype if isinstance(kind, pd.CategoricalDtype) else kind
    return isinstance(kind, pd.PeriodDtype | pd.IntervalDtype)
