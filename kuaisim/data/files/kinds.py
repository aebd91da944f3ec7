"""The kinds of column. Each one is a DuckDB SQL expression that parses a value's text.

In all of this SQL, `{}` stands for the text.
"""

from dataclasses import dataclass, replace
from typing import Literal

Operator = Literal[">=", "<=", "==", "!=", ">", "<"]

WORDS_FOR_NULL = (
    *("NULL", "null", "Null", "(null)", r"\N", "None", "NaN", "nan", "<NA>", "N/A", "#N/A"),
    *("undefined", "NONE", "NAN", "n/a", "nil", "(not set)"),
)
"""What databases, pandas and spreadsheets write for a missing value."""
NULL_WORDS = "('', " + ", ".join(f"'{word}'" for word in WORDS_FOR_NULL) + ")"
MISSING = f"({{}} IN {NULL_WORDS} OR {{}} = 'NA')"
"""R writes NA. That is also a possible id, so an id column is checked for it separately."""


@dataclass(frozen=True)
class Kind:
    sql: str
    """SQL that parses the trimmed text `{}`. It gives NULL if the text is not of this kind."""
    expected: str
    """What an error says that the text must be, such as "a whole number"."""
    optional: bool = False
    """Whether an empty text is allowed."""
    reads: Literal["number", "text", "other"] = "other"
    """What the text is read as. A test such as `rating >= 4` reads a number."""

    def of(self, text: str) -> str:
        """Return SQL that parses the value of the SQL `text`."""
        return f"({self.sql.replace('{}', text)})"

    def or_else(self, value: str) -> "Kind":
        """Give the SQL `value` where the text is missing."""
        return replace(self, sql=f"CASE WHEN {MISSING} THEN {value} ELSE {self.sql} END")

    @property
    def or_nothing(self) -> "Kind":
        return replace(self, expected=f"{self.expected}, or nothing", optional=True)


def is_missing_value(text: str) -> str:
    """Return SQL for whether the SQL `text` is empty, or is a word such as NULL or NA."""
    return MISSING.replace("{}", text)


def literal(text: str) -> str:
    """Quote a user's text for SQL, in hex, so that no quote or `{}` in it takes effect."""
    return f"decode(from_hex('{text.encode(errors='replace').hex()}'))"


# A spreadsheet writes 7.0 for 7. Its 1.65E+12 has lost digits, so it cannot be an id or a time.
_WITHOUT_ZERO_DECIMALS = r"regexp_replace({}, '^(-?\d+)[.,]0+$', '\1')"
_ROUNDED = r"regexp_full_match({}, '-?\d(([.,]\d+)?[eE]\+|\.\d+E)\d+')"
# The comma in 1,5 is always decimal. In 1,500 it is decimal only if the file's separator is `;`.
_DOTTED = (
    r"CASE WHEN contains({}, ',') AND (semicolons OR NOT regexp_matches({}, ',\d{3}$')) "
    "THEN replace({}, ',', '.') ELSE {} END"
)

ID = Kind(
    "CASE WHEN contains({}, '+') OR contains({}, '.') "
    f"THEN CASE WHEN NOT {_ROUNDED} THEN {{}} END ELSE nullif({{}}, '') END",
    "an id, with no digits lost to rounding. Store ids as integers or text, and never as floats",
)
INTEGER = Kind(
    r"CASE WHEN regexp_full_match({}, '-?\d+([.,]0+)?') "
    "THEN try_cast(replace({}, ',', '.') AS BIGINT) END",
    "a whole number in plain digits",
)
LABEL = Kind(
    "CASE WHEN {} = '0' THEN false WHEN {} = '1' THEN true "
    f"WHEN lower({_WITHOUT_ZERO_DECIMALS}) IN ('1', 'true', 'yes', 't', 'y') THEN true "
    f"WHEN lower({_WITHOUT_ZERO_DECIMALS}) IN ('0', 'false', 'no', 'f', 'n') THEN false "
    "WHEN regexp_full_match({}, '[01]([.,]0*)?[eE][-+]?0+') THEN prefix({}, '1') END",
    "0 or 1",
)
NUMBER = Kind(
    f"CASE WHEN isfinite(try_cast({_DOTTED} AS DOUBLE)) THEN try_cast({_DOTTED} AS DOUBLE) END",
    "a number such as 8700.5",
    reads="number",
)
PROPENSITY = Kind(
    f"CASE WHEN {NUMBER.sql} > 0 AND {NUMBER.sql} <= 1 THEN {NUMBER.sql} END",
    "a probability above 0 and at most 1",
)
CATEGORY = Kind(f"nullif({_WITHOUT_ZERO_DECIMALS}, '')", "any text", optional=True, reads="text")
DAY = Kind(
    f"try_strptime({_WITHOUT_ZERO_DECIMALS}, ['%Y%m%d', '%Y-%m-%d'])::DATE - DATE '1970-01-01'",
    "a date such as 20220425 or 2022-04-25",
)
"""Parses a date into days since 1970."""

# Between 1973 and 2100, the size of a Unix time tells whether it is in s, ms, us or ns.
_UNIX = r"try_cast(replace({}, ',', '.') AS DOUBLE)"
# Snowflake, Ruby and Go write a space before the offset. Go and Java add the zone's name after it.
_JOINED_OFFSET = (
    r"regexp_replace({}, '(:\d\d(?:\.\d+)?) ?(Z|[+-]\d\d(?::?\d\d)?)(?: [A-Z]+|\[.*\])?$', '\1\2')"
)
# Each of these abbreviations names several zones.
_UNCLEAR_ZONE = r"(suffix({}, 'ST') AND regexp_matches({}, ':[\d.]+ [ABCI]ST$'))"
TIME = Kind(
    rf"""CASE WHEN regexp_full_match({{}}, '\d+([.,]\d+)?') THEN CASE
        WHEN {_UNIX} < 4.2e9 THEN {_UNIX} * 1e3 WHEN {_UNIX} BETWEEN 1e11 AND 4.2e12 THEN {_UNIX}
        WHEN {_UNIX} BETWEEN 1e14 AND 4.2e15 THEN {_UNIX} / 1e3
        WHEN {_UNIX} BETWEEN 1e17 AND 4.2e18 THEN {_UNIX} / 1e6 END::BIGINT
    WHEN regexp_matches({{}}, '^(19|20)\d\d[-/]') AND NOT {_UNCLEAR_ZONE}
    THEN epoch_ms(try_cast({_JOINED_OFFSET} AS TIMESTAMPTZ)) END""",
    "a time such as 2022-04-25 18:30:00 or 2022-04-25 18:30:00+01:00, or Unix seconds or "
    "milliseconds in plain digits",
)
"""Parses a time into Unix milliseconds. A time without a zone is in the table's time zone."""


def time_in(formats: list[str]) -> Kind:
    """Like `TIME`, but for text in any of these strptime formats."""
    listed = ", ".join(map(literal, formats))
    text = _WITHOUT_ZERO_DECIMALS
    if any(form.endswith(" %z") for form in formats):
        text = f"regexp_replace({text}, ' (GMT|UTC)$', ' +0000')"
    return Kind(
        f"epoch_ms(try_strptime({text}, [{listed}])::TIMESTAMPTZ)",
        f"a time written as {formats[0]}",
    )


def threshold(operator: Operator, limit: float) -> Kind:
    """Read a number, and give whether it passes a test such as `>= 4`."""
    return replace(NUMBER, sql=f"{NUMBER.sql} {operator} {float(limit)!r}::DOUBLE")
