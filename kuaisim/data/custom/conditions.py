"""Parsing a description's conditions, such as `rating >= 4`, and its amounts, such as `a * b`.

The user's text never becomes SQL as it is: names become columns, and values become literals.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import pandas as pd
import pyparsing as pp

from kuaisim.core.errors import InputError
from kuaisim.data.files.kinds import LABEL, NUMBER, TIME, Kind, Operator, literal, threshold
from kuaisim.data.files.sources import plain_name
from kuaisim.data.files.table import Column, Expression, InputTable
from kuaisim.data.readers.rows import amount_of

_MAX_LENGTH = 4000
_MAX_NESTING = 20
_EMPTY = "If an empty cell means 0, set `empty_as_zero: true`."
_DATE = re.compile(r"\d{4}-(0\d|1[012])-[0-3]\d([ T]\d\d:\d\d(:\d\d)?)?")
_COMPARISON = re.compile(r"([^<>=!]+)(>=|<=|==|!=|>|<|=)([^<>=]+)", re.DOTALL)

Parts = tuple[str | Column, ...]


@dataclass(frozen=True)
class Formula:
    """A condition or an amount, with every way in which its text can be read.

    `like or share` may be the name of one column, or a test of two. The table's header decides.
    """

    text: str
    readings: Sequence[Expression]

    @property
    def possible(self) -> list[str]:
        """The columns that some reading needs."""
        names = (column.name for reading in self.readings for column in reading.columns)
        return list(dict.fromkeys(names))

    @property
    def required(self) -> list[str]:
        """The columns that every reading needs."""
        needs = [{column.name for column in reading.columns} for reading in self.readings]
        return [name for name in self.possible if all(name in needed for needed in needs)]

    def on(self, table: InputTable, empty_as_zero: bool) -> Expression:
        """Return the first reading whose columns the table has."""
        readings = self._readings_for(table)
        for reading in readings:
            if all(column.name in table.names for column in reading.columns):
                return _lenient(reading) if empty_as_zero else reading._replace(empty_hint=_EMPTY)
        fullest = max(reversed(readings), key=lambda reading: len(reading.columns))
        name = next(column.name for column in fullest.columns if column.name not in table.names)
        raise InputError(f"{table.origin} has no column {name}, which `{self.text}` needs.")

    def _readings_for(self, table: InputTable) -> Sequence[Expression]:
        return self.readings


@dataclass(frozen=True)
class Condition(Formula):
    verbatim: tuple[str, str] | None = None
    """The column and the value, if the last reading compares with a value that could also be a
    formula, as in `genre == rock and roll`. That reading is used only if a row has the value."""

    @property
    def plain_readings(self) -> Sequence[Expression]:
        """The readings that do not depend on the table's values."""
        return self.readings[:-1] if self.verbatim else self.readings

    def _readings_for(self, table: InputTable) -> Sequence[Expression]:
        if self.verbatim:
            name, value = self.verbatim
            if name in table.names and table.count(f"lower({table.text(name)}) = {literal(value)}"):
                return [self.readings[-1], *self.plain_readings]
        if not self.plain_readings:
            raise _not_a_condition(self.text)
        return self.plain_readings


@dataclass(frozen=True)
class Amount(Formula):
    has_condition: bool
    """Whether it ends with `if` and a condition."""


def parse_condition(text: str) -> Condition:
    """Read a 0/1 column, or comparisons that are joined by `and`, `or` and `not`."""
    _check_size(text)
    readings: list[Parts] = []
    # The whole text may be the name of a 0/1 column.
    if not re.search(r"[<>=!~&|]", text.replace(" & ", " ")) and plain_name(text):
        readings.append((Column(plain_name(text), LABEL),))
    with suppress(pp.ParseBaseException):
        readings.append(_GRAMMAR.parse_string(text, parse_all=True)[0].parts)
    # It may also be one comparison, whose name or value holds `and` or brackets.
    verbatim = None
    match = _COMPARISON.fullmatch(text)
    if match:
        name, operator, value = match.groups()
        parts = _comparison(name, operator, value)
        if parts and parts not in readings:
            readings.append(parts)
            if re.search(r"(?i)[][(),&|]|\s(and|or)\b", value):
                verbatim = (plain_name(name), _unquoted(value))
    if not readings:
        raise _not_a_condition(text)
    return Condition(text, [Expression(parts) for parts in dict.fromkeys(readings)], verbatim)


def parse_amount(text: str) -> Amount:
    """Read columns and numbers that are joined by `*` and `/`, and any `if` with a condition."""
    _check_size(text)
    product, *after_if = re.split(r"(?i)\s+if\s+", text, maxsplit=1)
    products: list[Parts] = []
    # The whole text may be the name of a column, as `price/unit` is.
    if not re.search(r"[*+]|/\s*[(\d]|^-", product) and re.search(r"[^\W\d]", product):
        products.append((Column(plain_name(product), NUMBER),))
    factors = _product(product)
    if factors and factors not in products:
        products.append(factors)
    if not products:
        raise InputError(
            f"{text!r} is not an amount. Give a column, or a product without brackets, such as "
            "`quantity * price` or `play_ms / 1000`."
        )
    amounts = [amount_of(parts) for parts in products]
    if not after_if:
        return Amount(text, amounts, has_condition=False)

    tests = parse_condition(after_if[0]).plain_readings
    if not tests:
        raise _not_a_condition(after_if[0])
    readings = [
        amount._replace(parts=("CASE WHEN", *test.parts, "THEN", *amount.parts, "ELSE 0 END"))
        for amount in amounts
        for test in tests
    ]
    return Amount(text, readings, has_condition=True)


def equals(name: str, value: str) -> str:
    """Write the condition that a column has this text."""
    if re.fullmatch(r"[^\W\d]\w*", value) and value not in ("true", "false", "and", "or"):
        return f"{name} == {value}"
    return f'{name} == "{value}"' if "'" in value else f"{name} == '{value}'"


def _product(text: str) -> Parts | None:
    """Read a product that has at least one column. Return None if the text is anything else."""
    parts: list[str | Column] = []
    for piece in map(str.strip, re.split("([*/])", text)):
        number = pd.to_numeric(piece, errors="coerce")
        has_whole_brackets = piece.count("(") == piece.count(")")
        is_sum = re.search(r"^-|\s[-+]|\+", piece)
        if piece in ("*", "/"):
            parts.append(piece)
        elif math.isfinite(number):
            parts.append(f"{float(number)!r}::DOUBLE")
        elif plain_name(piece) and has_whole_brackets and not is_sum:
            parts.append(Column(plain_name(piece), NUMBER))
        else:
            return None
    return tuple(parts) if any(isinstance(part, Column) for part in parts) else None


def _lenient(reading: Expression) -> Expression:
    """Make a missing number 0, and a test of a missing label or number false. Text stays text."""
    parts: list[str | Column] = []
    for part in reading.parts:
        if isinstance(part, str) or part.kind.reads == "text":
            parts.append(part)
        else:
            default = "0" if part.kind == NUMBER else "false"
            parts.append(Column(part.name, part.kind.or_else(default)))
    return reading._replace(parts=tuple(parts))


def _not_a_condition(text: str) -> InputError:
    return InputError(
        f"{text!r} is not a condition. Compare a column with a value, as in `rating >= 4` or "
        "`event in [cart, purchase]`, and join comparisons with `and`, `or` and `not`. Only "
        "numbers and ISO dates have an order."
    )


def _unquoted(value: str) -> str:
    return value.strip().strip("'\"").lower()


def _check_size(text: str) -> None:
    if len(text) > _MAX_LENGTH or len(re.findall(r"(?i)\(|\bnot\b", text)) > _MAX_NESTING:
        raise InputError(
            f"a condition or an amount may have at most {_MAX_LENGTH:,} characters, and "
            f"{_MAX_NESTING} of `(` and `not`. Shorten it."
        )


def _comparison(name: str, operator: str, value: str) -> Parts | None:
    """Read a comparison of a column with a value. Return None if that is not a valid one."""
    name = plain_name(name)
    value = value.strip()
    is_equality = operator in ("=", "==", "!=")
    # A double would round a long id, and in an id 007 is not 7.
    is_id = re.fullmatch(r"\d{16,}|0\d+" if name.endswith("id") else r"\d{16,}", value)
    number = pd.to_numeric(value, errors="coerce")
    if math.isfinite(number) and not (is_equality and is_id):
        kind = threshold(cast(Operator, operator), number)
    elif not is_equality:
        date = value.strip("'\"")
        if not _DATE.fullmatch(date):
            return None
        limit = TIME.of(literal(date))
        kind = Kind(f"{TIME.sql} {operator} {limit}", TIME.expected)
    elif value.lower() in ("true", "false"):
        kind = Kind(f"{LABEL.sql} {operator} {value}", LABEL.expected)
    else:
        text = literal(_unquoted(value))
        kind = Kind(f"lower({{}}) {operator} {text}", "any text", reads="text")
    return (Column(name, kind),) if name else None


def _joined(word: str, operands: Sequence[Expression]) -> Expression:
    parts = [part for operand in operands for part in (word, *operand.parts)][1:]
    return operands[0] if len(operands) == 1 else Expression(("(", *parts, ")"))


def _negated(operand: Expression) -> Expression:
    return Expression(("(NOT", *operand.parts, ")"))


def _compared(name: str, operator: str, value: str) -> Expression:
    parts = _comparison(name, operator, value)
    if parts is None:
        raise pp.ParseFatalException("only numbers have an order")
    return Expression(parts)


def _member(tokens: Any) -> Expression:
    name, is_negated, *values = tokens
    among = _joined("OR", [_compared(name, "==", value) for value in values])
    return _negated(among) if is_negated else among


def _grammar() -> pp.ParserElement:
    """Build the parser of conditions. `not` binds most tightly, then `and`, and then `or`."""
    and_, or_, not_, in_ = map(pp.CaselessKeyword, ("and", "or", "not", "in"))
    word = pp.Regex(r"(?![&|~])[^\s<>=!(),\[\]]+")
    quoted = pp.Regex("\"[^\"]*\"|'[^']*'")
    name = quoted | pp.original_text_for(pp.OneOrMore(~(and_ | or_ | not_ | in_) + word))
    value = quoted | pp.original_text_for(pp.OneOrMore(~(and_ | or_) + word))
    listed = pp.one_of("[ (").suppress() + pp.DelimitedList(value) + pp.one_of("] )").suppress()

    condition, term = pp.Forward(), pp.Forward()
    negation = not_.suppress() + term
    negation.add_parse_action(lambda tokens: [_negated(tokens[0])])
    bracketed = pp.Suppress("(") + condition + pp.Suppress(")")
    comparison = name + pp.one_of(">= <= == != > < =") + value
    comparison.add_parse_action(lambda tokens: [_compared(*tokens)])
    membership = name + pp.Opt(not_, "") + in_.suppress() + listed
    membership.add_parse_action(lambda tokens: [_member(tokens)])
    label = name.copy()
    label.add_parse_action(lambda tokens: [Expression((Column(plain_name(tokens[0]), LABEL),))])
    term <<= negation | bracketed | comparison | membership | label

    conjunction = pp.DelimitedList(term, and_)
    conjunction.add_parse_action(lambda tokens: [_joined("AND", tokens.as_list())])
    disjunction = pp.DelimitedList(conjunction, or_)
    disjunction.add_parse_action(lambda tokens: [_joined("OR", tokens.as_list())])
    condition <<= disjunction
    return condition


_GRAMMAR = _grammar()
