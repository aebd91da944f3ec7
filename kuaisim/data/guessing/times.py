"""Guessing how a column writes its times: in the one format that fits all of its values."""

import re
from dataclasses import replace
from typing import NoReturn

from kuaisim.core.errors import InputError
from kuaisim.data.files.kinds import NUMBER, TIME, Kind, time_in
from kuaisim.data.files.table import Column, InputTable

_UNITS = {"days": 86_400_000, "hours": 3_600_000, "minutes": 60_000, "seconds": 1000}
"""The `time_format`s of numbers that count from any start, with their lengths in milliseconds."""
YEAR_1990 = 631_152_000_000
_YEAR_1980, _YEAR_2040 = 315_532_800_000, 2_208_988_800_000
_SPREADSHEET_1970 = 25_569
_FIRST_SPREADSHEET_DAY, _LAST_SPREADSHEET_DAY = 25_000, 60_000
"""A spreadsheet's day numbers between these are the years 1968 to 2064."""

_HOURS_12 = ("%I:%M:%S %p", "%I:%M %p", "%I:%M:%S.%f %p", "%I:%M:%S%p", "%I:%M%p", "%I:%M:%S %p %z")
_HOURS_24 = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%H:%M:%S %z")
_CLOCKS = (*(gap + clock for gap in (" ", ", ") for clock in (*_HOURS_24, *_HOURS_12)), "")
_DIGITS = [["%Y%m%d" + clock] for clock in ("", "%H", "%H%M", "%H%M%S")]
_NUMERIC_DATES = (
    ("%d/%m/%y", "%d/%m/%Y", "%d-%m-%y", "%d-%m-%Y", "%d.%m.%y", "%d.%m.%Y"),
    ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%y", "%m-%d-%Y", "%m.%d.%y", "%m.%d.%Y"),
    ("%y/%m/%d", "%y-%m-%d"),
)
_NAMED_MONTHS = ("%d %b %Y", "%d-%b-%Y", "%d/%b/%Y", "%b %d, %Y", "%b %d %Y", "%a, %d %b %Y")
_OTHER_DATES = (
    ("%Y-%m-%d", "%Y/%m/%d"),
    # A year of two digits is tried first, because %Y would read 24 as the year 24.
    *((date.replace("Y", "y"), date, date.replace("b", "B")) for date in _NAMED_MONTHS),
)
_WHOLE_FORMATS = ("%a %b %d %H:%M:%S %Y", "%a %b %d %H:%M:%S %z %Y", "%d/%b/%Y:%H:%M:%S %z")
_COMPACT_DATES = {
    6: ("%y%m%d", "%d%m%y", "%m%d%y"),
    7: ("%d%m%Y", "%m%d%Y"),  # A number loses its leading zero.
    8: ("%y%m%d%H", "%d%m%Y", "%m%d%Y"),
    10: ("%y%m%d%H%M",),
    12: ("%y%m%d%H%M%S",),
}
_TIME = replace(TIME, expected=f"{TIME.expected}, unless a YAML description gives `time_format`")


class UnclearTime(InputError):  # noqa: N818
    """Times can be read in several ways, of which `time_format` is the likeliest."""

    def __init__(self, message: str, time_format: str = "") -> None:
        super().__init__(message)
        self.time_format = time_format


def guess_time_column(
    table: InputTable, name: str, stated: str | None = None, preferred: Kind | None = None
) -> Column:
    """Return the time column, in the `stated` format or else in the one that fits every value.

    If several formats fit and `preferred` is not among them, this raises `UnclearTime`.
    """
    if stated in _UNITS:
        return Column(name, _counting(_UNITS[stated]))
    if stated == "spreadsheet":
        return Column(name, _counting(_UNITS["days"], _SPREADSHEET_1970))
    column = Column(name, time_in([stated]) if stated else _time_kind(table, name, preferred))
    _check_plausible(table, column)
    return column


def _check_plausible(table: InputTable, column: Column) -> None:
    """Refuse times that can be read, but fall in years that suggest another meaning."""
    name, time = column.name, table.value(column)
    ((first, middle, last),) = table.query(
        f"SELECT min(t), approx_quantile(t, 0.5), max(t) FROM (SELECT {time} AS t FROM body)"
    )
    if first is None:
        return
    least_seconds, most_seconds = first / 1000, last / 1000
    if least_seconds > _FIRST_SPREADSHEET_DAY and most_seconds < _LAST_SPREADSHEET_DAY:
        hint = "That looks like a spreadsheet's day number. If so, say `time_format: spreadsheet`."
        _refuse(table, name, hint, "spreadsheet")
    if first < _YEAR_1980 and middle > YEAR_1990:
        hint = "That is decades before the other rows. Correct it, or see if the file was cut off."
        table.reject_first(name, f"{time} < {_YEAR_1980}", hint)
    if column.kind != _TIME:
        return
    _refuse_compact_dates(table, name, is_plausible=YEAR_1990 < middle < _YEAR_2040)
    if first < last and middle < _YEAR_1980 and table.count(f"{NUMBER.of(table.text(name))} > 0"):
        hint = (
            "As Unix time, that is before 1980. Say what the numbers count with `time_format`: "
            f"{', '.join(_UNITS)}. If they only give an order, say `timestamp: null` and "
            "`file_order: true`."
        )
        _refuse(table, name, hint, "days" if most_seconds < _FIRST_SPREADSHEET_DAY else "seconds")


def _counting(unit_ms: int, start: int = 0) -> Kind:
    """Read numbers of a unit, in which `start` is when 1970 began in the table's zone."""
    time = f"({NUMBER.sql} - {start}) * {unit_ms}"
    local = f"epoch_ms(epoch_ms(({time})::BIGINT)::TIMESTAMPTZ)"
    return Kind(
        f"CASE WHEN {time} BETWEEN -2e12 AND 7e12 THEN {local} END",
        "a number that counts at most 200 years in the unit of `time_format`",
    )


def _refuse(table: InputTable, name: str, hint: str, time_format: str) -> NoReturn:
    fault = table.first_fault(name, f"{table.text(name)} <> ''", hint)
    raise UnclearTime(fault or hint, time_format)


def _refuse_compact_dates(table: InputTable, name: str, is_plausible: bool) -> None:
    """Refuse numbers such as 24030109, if all are dates that Unix times would not be by chance."""
    value = table.text(name)
    ((width, distinct),) = table.query(
        f"SELECT max(length(split_part({value}, '.', 1))), approx_count_distinct({value}) FROM body"
    )
    if is_plausible and distinct < 30:
        return
    padded = f"lpad(split_part({value}, '.', 1), {width + width % 2}, '0')"
    for form in _COMPACT_DATES.get(width, ()):
        if not table.has_row(f"{time_in([form]).of(padded)} ISNULL"):
            hint = f"That looks like a date. Give `time_format`, as in '{form}'."
            _refuse(table, name, hint, form)


def _time_kind(table: InputTable, name: str, preferred: Kind | None) -> Kind:
    """Choose a family of formats by the column's first value, and then one that fits them all."""
    value = table.text(name)
    found = table.query(f"SELECT {value} FROM body WHERE {value} <> '' LIMIT 1")
    first = found[0][0] if found else ""
    if re.fullmatch(r"(19|20)(\d\d){3,6}(\.0+)?", first):  # As in 20240301 or 202403011830.
        for formats in _DIGITS:
            if _fits(table, name, formats):
                return time_in(formats)
    elif re.match(r"\d\d?[-/.]\d\d?[-/.]", first):  # As in 01/03/2024.
        return _numeric_date_kind(table, name, preferred)
    elif re.search(r"(?i)^\W*\d{0,2}\W*[a-z]{3}|\d ?[ap]m\b", first):  # As in 1 Mar 2024, or 6 PM.
        for formats in (*map(_with_clocks, _OTHER_DATES), [*_WHOLE_FORMATS]):
            if _fits(table, name, formats, first_only=True):
                return time_in(formats)
    return _TIME


def _numeric_date_kind(table: InputTable, name: str, preferred: Kind | None) -> Kind:
    """Find the order of the day, the month and the year."""
    value = table.text(name)
    orders = [each for each in map(_with_clocks, _NUMERIC_DATES) if _fits(table, name, each)]
    if preferred and preferred in map(time_in, orders):
        return preferred
    hint = "Give `time_format` in a YAML description, as in '%d/%m/%Y %H:%M'."
    if not orders:
        table.reject_first(name, f"{value} <> ''", f"No one format reads all rows. {hint}")
    if len(orders) > 1:
        cause = f"Its day, month and year can be read in two orders. {hint}"

        def span(formats: list[str]) -> int:
            times = f"SELECT {time_in(formats).of(value)} AS t FROM body"
            return int(table.query(f"SELECT max(t) - min(t) FROM ({times})")[0][0])

        # The order that puts the rows closest together in time is the likeliest.
        for form in min(orders, key=span):
            if _fits(table, name, [form]):
                _refuse(table, name, cause, form)
        table.reject_first(name, f"{value} <> ''", cause)
    return time_in(orders[0])


def _fits(table: InputTable, name: str, formats: list[str], first_only: bool = False) -> bool:
    """Whether each of a column's values, or just its first, is in one of these formats."""
    value = table.text(name)
    rows = f"FROM body WHERE {value} <> ''"
    if first_only:
        rows += " LIMIT 1"
    return not table.query(f"FROM ({rows}) WHERE {time_in(formats).of(value)} ISNULL LIMIT 1")


def _with_clocks(dates: tuple[str, ...]) -> list[str]:
    return [date + clock for clock in _CLOCKS for date in dates]
