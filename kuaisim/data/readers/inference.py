"""Inferring which columns of a custom log are behaviours, and how its times are written."""

import re
from collections.abc import Sequence
from dataclasses import replace

from kuaisim.data.files.kinds import LABEL, TIME, Kind, time_in
from kuaisim.data.files.table import Column, InputTable

_CLOCKS = (" %H:%M:%S", " %H:%M", "", " %I:%M:%S %p", " %I:%M %p", " %H:%M:%S.%f")
_DIGITS = [["%Y%m%d" + clock] for clock in ("", "%H", "%H%M", "%H%M%S")]
_DATES = (
    ("%d/%m/%y", "%d/%m/%Y", "%d-%m-%y", "%d-%m-%Y", "%d.%m.%y", "%d.%m.%Y"),
    ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%y", "%m-%d-%Y", "%m.%d.%y", "%m.%d.%Y"),
    ("%y/%m/%d", "%y-%m-%d"),
)
_ORDERS = [[date + clock for date in dates for clock in _CLOCKS] for dates in _DATES]
_TIME = replace(TIME, expected=f"{TIME.expected}, unless a YAML description gives `time_format`")
_1980, _1990 = 315_532_800_000, 631_152_000_000


def label_columns(table: InputTable, names: Sequence[str]) -> list[str]:
    """Find the columns of zeros and ones. A few other values are taken to be mistakes."""
    labels = []
    for name in names:
        value = table.text(name)
        ((good, others, distinct),) = table.query(
            "SELECT coalesce(sum(n) FILTER (known), 0), coalesce(sum(n) FILTER (NOT known), 0), "
            f"count(*) FILTER (NOT known) FROM (SELECT {LABEL.of(value)} IS NOT NULL AS known, "
            f"count(*) AS n FROM body WHERE {value} <> '' GROUP BY {value})"
        )
        if good > others and distinct <= 3 and others <= max(1, good / 20):
            labels.append(name)
    return labels


def time_column(
    table: InputTable, name: str, stated: str | None, preferred: Kind | None = None
) -> Column:
    """Return the time column, in the one format that fits every value, or else in `preferred`."""
    column = Column(name, time_in([stated]) if stated else _time_kind(table, name, preferred))
    time = table.value(column)
    ((first, middle, last),) = table.query(
        f"SELECT min(t), approx_quantile(t, 0.5), max(t) FROM (SELECT {time} AS t FROM body)"
    )
    if first is not None and 25_000 < first / 1000 <= last / 1000 < 60_000:
        hint = (
            "That looks like a spreadsheet's day number. Format the column as a date, and save it."
        )
        table.reject_first(name, "true", hint)
    if first is not None and first < _1980 and middle > _1990:
        hint = "That is decades before the other rows. Correct it, or see if the file was cut off."
        table.reject_first(name, f"{time} < {_1980}", hint)
    return column


def _time_kind(table: InputTable, name: str, preferred: Kind | None) -> Kind:
    value = table.text(name)
    rows = f"FROM body WHERE {value} <> ''"
    first = next((text for (text,) in table.query(f"SELECT {value} {rows} LIMIT 1")), "")

    def matching_kinds(families: list[list[str]]) -> list[Kind]:
        kinds = map(time_in, families)
        return [
            kind for kind in kinds if not table.query(f"{rows} AND {kind.of(value)} ISNULL LIMIT 1")
        ]

    if re.fullmatch(r"(19|20)(\d\d){3,6}(\.0+)?", first):
        return next(iter(matching_kinds(_DIGITS)), _TIME)
    if not re.match(r"\d\d?[-/.]\d\d?[-/.]", first):
        return _TIME
    kinds = matching_kinds(_ORDERS)
    if preferred and preferred in kinds:
        return preferred
    if len(kinds) != 1:
        cause = (
            "Its day, month and year can be read in two orders"
            if kinds
            else "No one format reads all rows"
        )
        hint = "Give `time_format` in a YAML description, as in '%d/%m/%Y %H:%M'."
        table.reject_first(name, f"{value} <> ''", f"{cause}. {hint}")
    return kinds[0]
