"""Parsing a description's rules and amounts. Their text never becomes SQL as it is."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import pandas as pd
import pyparsing as pp

from kuaisim.core.errors import InputError
from kuaisim.data.files.kinds import LABEL, NUMBER, Kind, Operator, literal, threshold
from kuaisim.data.files.sources import plain_name
from kuaisim.data.files.table import Column, Expression, InputTable

MAX_LENGTH, _MAX_NESTING = 4000, 20
ANY_TEXT = "any text"
_COMPARISON = re.compile(r"([^<>=!]+)(>=|<=|==|!=|>|<|=)([^<>=]+)", re.DOTALL)

Parts = tuple[str | Column, ...]


@dataclass(frozen=True)
class Rule:
    """The readings of a text. `like or share` may be one column, so the header chooses."""

    text: str
    readings: Sequence[Expression]
    zero: str
    """SQL for what an empty value stands for, where that is allowed."""

    @property
    def possible(self) -> list[str]:
        """The columns that some reading needs."""
        return list(dict.fromkeys(it.name for reading in self.readings for it in reading.columns))

    @property
    def required(self) -> list[str]:
        """The columns that every reading needs."""
        needs = [{column.name for column in it.columns} for it in self.readings]
        return [name for name in self.possible if all(name in it for it in needs)]

    def on(self, table: InputTable, empty_as_zero: bool) -> Expression:
        """Return the first reading whose columns the table has."""
        for reading in self.readings:
            if all(column.name in table.names for column in reading.columns):
                return self._lenient(reading) if empty_as_zero else reading
        fullest = max(self.readings[::-1], key=lambda it: len(it.columns))
        name = next(it.name for it in fullest.columns if it.name not in table.names)
        raise InputError(f"{table.origin} has no column {name}, which `{self.text}` needs.")

    def _lenient(self, reading: Expression) -> Expression:
        parts = (
            it if isinstance(it, str) else Column(it.name, it.kind.or_else(self.zero))
            for it in reading.parts
        )
        return reading._replace(parts=tuple(parts))


def parse_rule(text: str) -> Rule:
    """Read a 0/1 column, or comparisons that are joined by `and`, `or` and `not`."""
    _check_size(text)
    readings: list[Parts | None] = []
    if not re.search("[<>=!]", text) and plain_name(text):
        readings.append((Column(plain_name(text), LABEL),))
    try:
        readings.append(_GRAMMAR.parse_string(text, parse_all=True)[0].parts)
    except pp.ParseBaseException:
        readings.append(None)
    if match := _COMPARISON.fullmatch(text):  # Its name or its value may hold `and`, or brackets.
        readings.append(_comparison(*match.groups()))
    if not (found := [Expression(it) for it in dict.fromkeys(readings) if it]):
        raise InputError(
            f"{text!r} is not a rule. Compare a column with a value, as in `rating >= 4` or "
            "`event in [cart, purchase]`, and join comparisons with `and` and `or`."
        )
    return Rule(text, found, "false")


def parse_amount(text: str) -> Rule:
    """Read a column of numbers, or columns and numbers that are joined by `*` and `/`."""
    _check_size(text)
    parts: list[str | Column] = []
    for piece in map(str.strip, re.split("([*/])", text)):
        if piece in ("*", "/"):
            parts.append(piece)
        elif math.isfinite(number := pd.to_numeric(piece, errors="coerce")):
            parts.append(f"{float(number)!r}::DOUBLE")
        else:
            parts.append(Column(plain_name(piece), NUMBER))
    names = [it.name for it in parts if isinstance(it, Column)]
    if not names or not all(names):
        raise InputError(
            f"{text!r} is not an amount. Give a column, or a product such as `quantity * price` "
            "or `play_ms / 1000`."
        )
    whole = [(Column(plain_name(text), NUMBER),)] * ("*" not in text)  # As in `price/unit`.
    return Rule(text, [amount_of(it) for it in dict.fromkeys([*whole, tuple(parts)])], "0")


def amount_of(product: Parts) -> Expression:
    parts = ("CASE WHEN", *product, "BETWEEN 0 AND 1e15 THEN", *product, "END")
    hint = "An amount must lie between 0 and 1e15. To drop such rows, as for refunds, use `filter`."
    return Expression(parts, hint)


def _check_size(text: str) -> None:
    if len(text) > MAX_LENGTH or len(re.findall(r"(?i)\(|\bnot\b", text)) > _MAX_NESTING:
        raise InputError(
            f"a rule may have at most {MAX_LENGTH:,} characters, and {_MAX_NESTING} of `(` and "
            "`not`. Shorten it."
        )


def _comparison(name: str, operator: str, value: str) -> Parts | None:
    name, value = plain_name(name), value.strip()
    if math.isfinite(number := pd.to_numeric(value, errors="coerce")):
        kind = threshold(cast(Operator, operator), number)
    elif operator not in ("=", "==", "!="):
        return None
    elif value.lower() in ("true", "false"):
        kind = Kind(f"{LABEL.sql} {operator} {value}", LABEL.expected)
    else:
        text = literal(value.strip("'\"").lower())
        kind = Kind(f"lower({{}}) {operator} {text}", ANY_TEXT)
    return (Column(name, kind),) if name else None


def _joined(word: str, operands: Sequence[Expression]) -> Expression:
    parts = [part for operand in operands for part in (word, *operand.parts)][1:]
    return operands[0] if len(operands) == 1 else Expression(("(", *parts, ")"))


def _negated(operand: Expression) -> Expression:
    return Expression(("(NOT", *operand.parts, ")"))


def _compared(name: str, operator: str, value: str) -> Expression:
    if (parts := _comparison(name, operator, value)) is None:
        raise pp.ParseFatalException("only numbers have an order")
    return Expression(parts)


def _member(tokens: Any) -> Expression:
    name, is_negated, *values = tokens
    among = _joined("OR", [_compared(name, "==", value) for value in values])
    return _negated(among) if is_negated else among


def _grammar() -> pp.ParserElement:
    and_, or_, not_, in_ = (pp.CaselessKeyword(it) for it in ("and", "or", "not", "in"))
    word = pp.Regex(r"[^\s<>=!(),\[\]]+")
    quoted = pp.Regex("\"[^\"]*\"|'[^']*'")
    name = quoted | pp.original_text_for(pp.OneOrMore(~(and_ | or_ | not_ | in_) + word))
    value = quoted | pp.original_text_for(pp.OneOrMore(~(and_ | or_) + word))
    listed = pp.one_of("[ (").suppress() + pp.DelimitedList(value) + pp.one_of("] )").suppress()
    rule, term = pp.Forward(), pp.Forward()
    term <<= (
        (not_.suppress() + term).add_parse_action(lambda it: [_negated(it[0])])
        | pp.Suppress("(") + rule + pp.Suppress(")")
        | (name + pp.one_of(">= <= == != > < =") + value).add_parse_action(
            lambda it: [_compared(*it)]
        )
        | (name + pp.Opt(not_, "") + in_.suppress() + listed).add_parse_action(
            lambda it: [_member(it)]
        )
        | name.copy().add_parse_action(lambda it: [Expression((Column(plain_name(it[0]), LABEL),))])
    )
    both = pp.DelimitedList(term, and_).add_parse_action(lambda it: [_joined("AND", it.as_list())])
    rule <<= pp.DelimitedList(both, or_).add_parse_action(lambda it: [_joined("OR", it.as_list())])
    return rule


_GRAMMAR = _grammar()
