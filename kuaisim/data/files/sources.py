"""A CSV file, a Parquet file or a DataFrame, as columns of text in DuckDB."""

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
from kuaisim.data.files.archive import Allowance
from kuaisim.data.files.kinds import literal

Source = Path | pd.DataFrame
SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".pq")
MAX_COLUMNS = 1000
_HEADER_WITHIN = 20
"""A title may stand above the header, which must be among this many first rows."""
_LONGEST_HEADER = 100_000
# The plain `trim` leaves tabs, and the other takes as long as all the rest of the reading.
_TRIMMED = "coalesce(trim(CASE WHEN contains({0}, '\t') THEN trim({0}, ' \t') ELSE {0} END), '')"


@dataclass(frozen=True)
class Layout:
    """Of a text file that has no header and no quotes."""

    names: Sequence[str]
    separator: str
    encoding: str


@dataclass(frozen=True)
class Opened:
    relation: str
    """SQL for its rows, in order."""
    names: list[str]
    cells: list[str]
    """SQL for each column's text, which is never NULL."""
    typed_as_text: Collection[str] = ()
    """The columns that their source declares to be text, even if they hold only digits."""
    semicolons: bool = False
    misshapen: str = "NULL"
    """SQL for whether a row has 'fewer' or 'more' cells than the header, or holds other 'rows'."""


def plain_name(name: object) -> str:
    """Headers match in any case, spacing and punctuation."""
    return "_".join(re.findall(r"[^\W_]+", normalize("NFKC", str(name)).lower()))


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def open_source(
    database: duckdb.DuckDBPyConnection,
    source: Source,
    wanted: Collection[str],
    scratch: Path,
    layout: Layout | None,
) -> Opened:
    """`wanted` are the plain names by which a CSV's header row is found."""
    if isinstance(source, pd.DataFrame):
        indexed = [name for name in source.index.names if name and name not in source.columns]
        frame = source.reset_index(indexed) if indexed else source
        names = plain_names(frame.columns, wanted)
        frame = frame.set_axis([f"c{place}" for place in range(frame.shape[1])], axis=1)
        foreign = {name: "string" for name, kind in frame.dtypes.items() if _is_foreign(kind)}
        database.register("frame", frame.astype(foreign))
        return _typed(database, "frame", names)
    if source.suffix.lower() in (".parquet", ".pq"):
        path = literal(glob.escape(str(source)))
        relation = f"read_parquet({path}, hive_partitioning = false)"
        return _typed(
            database, relation, plain_names(database.sql(f"FROM {relation}").columns, wanted)
        )
    return _text(source, wanted, scratch, layout)


def _typed(database: duckdb.DuckDBPyConnection, source: str, names: list[str]) -> Opened:
    """Everything becomes text, so that one set of rules judges every source."""
    relation = f"{source} AS typed({', '.join(f'c{place}' for place in range(len(names)))})"
    kinds = [kind.id for kind in database.sql(f"FROM {relation}").types]
    cells = []
    for place, kind in enumerate(kinds):
        cell, text = f"c{place}", f"c{place}::VARCHAR"
        if kind in ("float", "double"):  # pandas turns whole numbers into these at the first gap.
            text = (
                f"CASE WHEN {cell} = trunc({cell}) AND abs({cell}) < 2 ** 53 "
                f"THEN {cell}::BIGINT::VARCHAR WHEN NOT isnan({cell}) THEN {text} END"
            )
        cells.append(_TRIMMED.format(f"({text})"))
    texts = {name for name, kind in zip(names, kinds, strict=True) if kind in ("varchar", "enum")}
    return Opened(relation, names, cells, texts)


def _text(path: Path, wanted: Collection[str], scratch: Path, layout: Layout | None) -> Opened:
    encoding = layout.encoding if layout else "utf-8-sig"
    packing = "gzip" if path.suffix.lower() == ".gz" else "detect"
    # A copy with one kind of line end. DuckDB takes a mixture only in its lax mode, in which a
    # stray quote swallows rows without an error.
    copy = scratch / "rows.csv"
    with (
        io.TextIOWrapper(pyarrow.input_stream(path, packing), encoding) as text,
        copy.open("w", encoding="utf-8") as stream,
    ):
        lines = [text.readline(_LONGEST_HEADER) for _ in range(_HEADER_WITHIN)]
        if not "".join(lines).strip():
            raise InputError(f"{path} is empty. Download or export it again.")
        start, separator, names = (
            (0, layout.separator, list(layout.names)) if layout else _header(lines, wanted)
        )
        stream.writelines(lines[start:])
        allowance = Allowance(path)
        while piece := text.read(2**22):
            allowance.spend(stream.write(piece))

    # One spare column catches a row that is too long. With a `nullstr` that no cell holds, NULL
    # means that the row had ended.
    width, quote = len(names), "''" if layout else "'\"'"
    columns = ", ".join(f"'c{place}': 'VARCHAR'" for place in range(width + 1))
    relation = (
        f"read_csv({literal(glob.escape(str(copy)))}, delim = {literal(separator)}, "
        f"columns = {{{columns}}}, quote = {quote}, escape = {quote}, header = false, "
        "auto_detect = false, null_padding = true, nullstr = chr(1), parallel = false, "
        "hive_partitioning = false)"
    )
    return Opened(
        relation,
        names,
        cells=[_TRIMMED.format(f"c{place}") for place in range(width)],
        semicolons=separator == ";",
        misshapen=f"CASE WHEN c{width - 1} IS NULL THEN 'fewer' "
        f"WHEN trim(c{width}) <> '' THEN 'more' WHEN {_swallows(width, separator)} THEN 'rows' END",
    )


def _swallows(width: int, separator: str) -> str:
    """SQL for whether a cell holds the end of its own row, and the start of a later one.

    Two stray quotes in one column make that, and leave a file that is valid CSV.
    """
    text = f"[^{separator[0]}\\n]*"
    cell = f"(?:{text}[{separator[0]}])"
    return " OR ".join(
        f"(contains(c{place}, chr(10)) AND regexp_full_match(c{place}, "
        f"'(?s){cell}{{{width - 1 - place}}}{text}\\n(?:.*\\n)?{cell}{{{place}}}{text}'))"
        for place in range(width)
    )


def _header(lines: list[str], wanted: Collection[str]) -> tuple[int, str, list[str]]:
    """The first line of rows, the separator and the names: those that hold the most wanted.

    DuckDB's own guess goes by the rows' lengths, which a title or one wrong row upsets.
    """
    candidates = (
        (above + 1, separator, plain_names(cells, wanted))
        for above, line in enumerate(lines)
        for separator in ",;\t|"
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
    )
    start, separator, names = max(
        candidates, key=lambda found: (len({*wanted} & {*found[2]}), sum(map(bool, found[2])))
    )
    while len(names) > 1 and not names[-1]:
        names.pop()
    return start, separator, names


def plain_names(header: Collection[object], wanted: Collection[str]) -> list[str]:
    """With userId as user_id, if that is wanted."""
    spellings = {name.replace("_", ""): name for name in wanted}
    names = [plain_name(cell) or _numbered(cell, place) for place, cell in enumerate(header, 1)]
    return [n if n in wanted else spellings.get(n.replace("_", ""), n) for n in names]


def _numbered(cell: object, place: int) -> str:
    """For a header such as `%`. One that is blank stays so, and is not read."""
    return f"column_{place}" if str(cell).strip() else ""


def _is_foreign(kind: object) -> bool:
    """DuckDB knows no periods and no intervals."""
    kind = kind.categories.dtype if isinstance(kind, pd.CategoricalDtype) else kind
    return isinstance(kind, pd.PeriodDtype | pd.IntervalDtype)
