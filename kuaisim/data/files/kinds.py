"""The types of column, as DuckDB's SQL on a cell's text."""

from dataclasses import dataclass, replace
from typing import Literal

Operator = Literal[">=", "<=", "==", "!=", ">", "<"]


@dataclass(frozen=True)
class Kind:
    sql: str
    """The value of the trimmed text `{}`, or NULL where it is not of this kind."""
    expected: str
    optional: bool = False

    def of(self, cell: str) -> str:
        return f"({self.sql.replace('{}', cell)})"

    @property
    def or_nothing(self) -> "Kind":
        return replace(self, expected=f"{self.expected}, or nothing", optional=True)


def literal(text: str) -> str:
    """A user's text as a constant. In hex, so that neither SQL nor `Kind` reads anything in it."""
    return f"decode(from_hex('{text.encode(errors='replace').hex()}'))"


# A spreadsheet writes 7.0 for 7. Its 1.65E+12 has lost digits, so that is no id and no time.
_PLAIN = r"regexp_replace({}, '^(-?\d+)[.,]0+$', '\1')"
_ROUNDED = r"regexp_full_match({}, '\d([.,]\d+)?[eE]\+\d+')"
# 1,5 can only be a decimal comma. 1,500 is one only in a file that has `;` between its cells.
_POINTED = (
    r"CASE WHEN contains({}, ',') AND (semicolons OR NOT regexp_matches({}, ',\d{3}$')) "
    "THEN replace({}, ',', '.') ELSE {} END"
)

ID = Kind(
    f"CASE WHEN {{}} <> '' AND NOT (contains({{}}, '+') AND {_ROUNDED}) THEN {{}} END",
    "an id, with no digits lost to rounding",
)
WHOLE = Kind(
    r"CASE WHEN regexp_full_match({}, '-?\d+([.,]0+)?') "
    "THEN try_cast(replace({}, ',', '.') AS BIGINT) END",
    "a whole number in plain digits",
)
LABEL = Kind(
    "CASE WHEN {} = '0' THEN false WHEN {} = '1' THEN true "
    f"WHEN lower({_PLAIN}) IN ('1', 'true', 'yes') THEN true "
    f"WHEN lower({_PLAIN}) IN ('0', 'false', 'no') THEN false END",
    "0 or 1",
)
NUMBER = Kind(
    f"CASE WHEN isfinite(try_cast({_POINTED} AS DOUBLE)) THEN try_cast({_POINTED} AS DOUBLE) END",
    "a number such as 8700.5",
)
CATEGORY = Kind(f"nullif({_PLAIN}, '')", "any text", optional=True)
DAY = Kind(
    f"try_strptime({_PLAIN}, ['%Y%m%d', '%Y-%m-%d'])::DATE - DATE '1970-01-01'",
    "a date such as 20220425 or 2022-04-25",
)
"""In days since 1970."""

# Each unit's times from 1973 to 2100 have numbers of digits that no other's have.
_UNIX = r"try_cast(replace({}, ',', '.') AS DOUBLE)"
TIME = Kind(
    rf"""CASE WHEN regexp_full_match({{}}, '\d+([.,]\d+)?') THEN CASE
        WHEN {_UNIX} < 4.2e9 THEN {_UNIX} * 1e3 WHEN {_UNIX} BETWEEN 1e11 AND 4.2e12 THEN {_UNIX}
        WHEN {_UNIX} BETWEEN 1e14 AND 4.2e15 THEN {_UNIX} / 1e3
        WHEN {_UNIX} BETWEEN 1e17 AND 4.2e18 THEN {_UNIX} / 1e6 END::BIGINT
    WHEN regexp_matches({{}}, '^(19|20)\d\d[-/]')
    THEN epoch_ms(try_cast({{}} AS TIMESTAMPTZ)) END""",
    "a time such as 2022-04-25 18:30:00, or Unix seconds or milliseconds in plain digits",
)
"""In Unix milliseconds. One that names no zone is in the table's."""


def time_in(formats: list[str]) -> Kind:
    """As `TIME`, for text in any of these strptime formats."""
    listed = ", ".join(map(literal, formats))
    return Kind(
        f"epoch_ms(try_strptime({_PLAIN}, [{listed}])::TIMESTAMPTZ)",
        f"a time written as {formats[0]}",
    )


def threshold(operator: Operator, limit: float) -> Kind:
    """Whether a number stands in this relation to the limit."""
    return Kind(f"{NUMBER.sql} {operator} {float(limit)!r}::DOUBLE", NUMBER.expected)
