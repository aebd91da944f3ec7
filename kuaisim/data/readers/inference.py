"""What a user's log shows of itself: which columns are behaviours, and how times are written."""

from collections.abc import Sequence

from kuaisim.data.files.kinds import LABEL, TIME, Kind, time_in
from kuaisim.data.files.table import Column, Table

_CLOCKS = (" %H:%M:%S", " %H:%M", "", " %I:%M:%S %p", " %I:%M %p", " %H:%M:%S.%f")
_DIGITS = [["%Y%m%d"], ["%Y%m%d%H%M%S"]]
_ORDERS = [
    [
        mark.join([*order, year]) + clock
        for year in ("%y", "%Y")
        for mark in "/.-"
        for clock in _CLOCKS
    ]
    for order in (("%d", "%m"), ("%m", "%d"))
]
_1980, _1990 = 315_532_800_000, 631_152_000_000


def label_columns(table: Table, names: Sequence[str]) -> list[str]:
    """Those of zeros and ones, and those so nearly so that the other values must be mistakes."""
    labels = []
    for name in names:
        cell = table.cell(name)
        ((good, others, distinct),) = table.ask(
            "SELECT coalesce(sum(n) FILTER (known), 0), coalesce(sum(n) FILTER (NOT known), 0), "
            f"count(*) FILTER (NOT known) FROM (SELECT {LABEL.of(cell)} IS NOT NULL AS known, "
            f"count(*) AS n FROM body WHERE {cell} <> '' GROUP BY {cell})"
        )
        if good > others and distinct <= 3 and others <= max(1, good / 20):
            labels.append(name)
    return labels


def time_column(table: Table, name: str, stated: str | None) -> Column:
    """A format is taken from the values only where one alone reads them all."""
    column = Column(name, time_in([stated]) if stated else _time_kind(table, name))
    time = table.value(column)
    ((first, middle, last),) = table.ask(
        f"SELECT min(t), approx_quantile(t, 0.5), max(t) FROM (SELECT {time} AS t FROM body)"
    )
    if first is not None and 25_000 < first / 1000 <= last / 1000 < 60_000:
        cure = (
            "That looks like a spreadsheet's day number. Format the column as a date, and save it."
        )
        table.refuse(name, "true", cure)
    if first is not None and first < _1980 and middle > _1990:
        cure = "That is decades before the other rows. Correct it, or see if the file was cut off."
        table.refuse(name, f"{time} < {_1980}", cure)
    return column


def _time_kind(table: Table, name: str) -> Kind:
    cell = table.cell(name)

    def reading(kinds: list[Kind], rows: str) -> list[Kind]:
        unread = f"FROM ({rows}) WHERE {{}} IS NULL LIMIT 1"
        return [kind for kind in kinds if not table.ask(unread.format(kind.of(cell)))]

    rows = f"FROM body WHERE {cell} <> ''"
    if table.ask(
        f"FROM ({rows} LIMIT 1) WHERE regexp_full_match({cell}, '(19|20)\\d{{6}}(\\d{{6}})?')"
    ):
        return next(iter(reading([*map(time_in, _DIGITS)], rows)), TIME)
    if not table.ask(
        f"FROM ({rows} LIMIT 1) WHERE regexp_matches({cell}, '^\\d\\d?[-/.]\\d\\d?[-/.]')"
    ):
        return TIME
    kinds = reading([*map(time_in, _ORDERS)], rows)
    if len(kinds) != 1:
        cause = (
            "may have its day or its month first" if kinds else "fits no one format with the rest"
        )
        cure = f"It {cause}. Give `time_format` in a YAML description, as in '%d/%m/%Y %H:%M'."
        table.refuse(name, f"{cell} <> ''", cure)
    return kinds[0]
