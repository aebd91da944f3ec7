"""Parsing a description's rules and amounts. Their text never becomes SQL as it is."""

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
from kuaisim.data.files.table import Column, Expression, InputTable, Value

MAX_LENGTH, _MAX_NESTING = 4000, 20
ANY_TEXT = "any text"
_EMPTY = "If an empty cell means 0, set `empty_as_zero: true`."
_ONLY_IF = "CASE true WHEN"
_DATE = re.compile(r"\d{4}-(0\d|1[012])-[0-3]\d([ T]\d\d:\d\d(:\d\d)?)?")
_COMPARISON = re.compile(r"([^<>=!]+)(>=|<=|==|!=|>|<|=)([^<>=]+)", re.DOTALL)

Parts = tuple[str | Column, ...]


@dataclass(frozen=True)
class Rule:
    """The readings of a text. `like or share` may be one column, so the header chooses."""

    text: str
    readings: Sequence[Expression]
    verbatim: tuple[str, str] | None = None
    """A column and a value such as `rock and roll`. The last reading holds only if a row has it."""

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
        readings = list(self.readings)
        if self.verbatim:
            (name, value), last = self.verbatim, readings.pop()
            if name in table.names and table.count(f"lower({table.text(name)}) = {literal(value)}"):
                readings.insert(0, last)
        for reading in readings:
            if all(column.name in table.names for column in reading.columns):
                return _lenient(reading) if empty_as_zero else reading._replace(empty_hint=_EMPTY)
        if not readings:
            raise _not_a_rule(self.text)
        fullest = max(readings[::-1], key=lambda it: len(it.columns))
        name = next(it.name for it in fullest.columns if it.name not in table.names)
        raise InputError(f"{table.origin} has no column {name}, which `{self.text}` needs.")


def parse_rule(text: str) -> Rule:
    """Read a 0/1 column, or comparisons that are joined by `and`, `or` and `not`."""
    _check_size(text)
    readings: list[Parts] = []
    if not re.search(r"[<>=!~&|]", text.replace(" & ", " ")) and plain_name(text):
        readings.append((Column(plain_name(text), LABEL),))
    with suppress(pp.ParseBaseException):
        readings.append(_GRAMMAR.parse_string(text, parse_all=True)[0].parts)
    verbatim, match = None, _COMPARISON.fullmatch(text)
    if match and (parts := _comparison(*match.groups())) and parts not in readings:
        readings.append(parts)  # Its name or its value may hold `and`, or brackets.
        if re.search(r"(?i)[][(),&|]|\s(and|or)\b", match[3]):
            verbatim = plain_name(match[1]), _unquoted(match[3])
    if not readings:
        raise _not_a_rule(text)
    return Rule(text, [Expression(it) for it in dict.fromkeys(readings)], verbatim)


def parse_amount(text: str) -> Rule:
    """Read columns and numbers that are joined by `*` and `/`, and any `if` with a rule."""
    _check_size(text)
    product, *condition = re.split(r"(?i)\s+if\s+", text, maxsplit=1)
    parts: list[str | Column] = []
    for piece in map(str.strip, re.split("([*/])", product)):
        if piece in ("*", "/"):
            parts.append(piece)
        elif math.isfinite(number := pd.to_numeric(piece, errors="coerce")):
            parts.append(f"{float(number)!r}::DOUBLE")
        else:
            is_name = piece.count("(") == piece.count(")") and not re.search(r"^-|\s[-+]|\+", piece)
            parts.append(Column(plain_name(piece) * is_name, NUMBER))
    names = [it.name for it in parts if isinstance(it, Column)]
    products = [tuple(parts)] * (bool(names) and all(names))
    if not re.search(r"[*+]|/\s*[(\d]|^-", product) and re.search(r"[^\W\d]", product):
        products.insert(0, (Column(plain_name(product), NUMBER),))  # As in `price/unit`.
    if not products:
        raise InputError(
            f"{text!r} is not an amount. Give a column, or a product without brackets, such as "
            "`quantity * price` or `play_ms / 1000`."
        )
    readings = [amount_of(it) for it in dict.fromkeys(products)]
    if condition:
        rule = parse_rule(condition[0])
        if not (tests := rule.readings[: -1 if rule.verbatim else None]):
            raise _not_a_rule(condition[0])
        readings = [
            it._replace(parts=(_ONLY_IF, *test.parts, "THEN", *it.parts, "ELSE 0 END"))
            for it in readings
            for test in tests
        ]
    return Rule(text, readings)


def equals(name: str, value: str) -> str:
    """Write the rule that a column has this text."""
    if re.fullmatch(r"[^\W\d]\w*", value) and value not in ("true", "false", "and", "or"):
        return f"{name} == {value}"
    return f'{name} == "{value}"' if "'" in value else f"{name} == '{value}'"


def amount_of(product: Parts) -> Expression:
    parts = ("CASE WHEN", *product, "BETWEEN 0 AND 1e15 THEN", *product, "END")
    hint = "An amount must lie between 0 and 1e15. To drop such rows, as for refunds, use `filter`."
    return Expression(parts, hint)


def has_condition(amount: Value) -> bool:
    return isinstance(amount, Expression) and amount.parts[0] == _ONLY_IF


def _lenient(reading: Expression) -> Expression:
    """Make a missing number 0, and a test of a missing label or number false. Text stays text."""
    parts = (
        it
        if isinstance(it, str) or it.kind.expected == ANY_TEXT
        else Column(it.name, it.kind.or_else("0" if it.kind == NUMBER else "false"))
        for it in reading.parts
    )
    return reading._replace(parts=tuple(parts))


def _not_a_rule(text: str) -> InputError:
    return InputError(
        f"{text!r} is not a rule. Compare a column with a value, as in `rating >= 4` or "
        "`event in [cart, purchase]`, and join comparisons with `and`, `or` and `not`. Only "
        "numbers and ISO dates have an order."
    )


def _unquoted(value: str) -> str:
    return value.strip().strip("'\"").lower()


def _check_size(text: str) -> None:
    if len(text) > MAX_LENGTH or len(re.findall(r"(?i)\(|\bnot\b", text)) > _MAX_NESTING:
        raise InputError(
            f"a rule may have at most {MAX_LENGTH:,} characters, and {_MAX_NESTING} of `(` and "
            "`not`. Shorten it."
        )


def _comparison(name: str, operator: str, value: str) -> Parts | None:
    name, value = plain_name(name), value.strip()
    is_equality = operator in ("=", "==", "!=")
    # A double would round a long id, and in an id 007 is not 7.
    is_id = re.fullmatch(r"\d{16,}|0\d+" if name.endswith("id") else r"\d{16,}", value)
    number = pd.to_numeric(value, errors="coerce")
    if math.isfinite(number) and not (is_equality and is_id):
        kind = threshold(cast(Operator, operator), number)
    elif not is_equality:
        if not _DATE.fullmatch(date := value.strip("'\"")):
            return None
        limit = TIME.of(literal(date))
        kind = Kind(f"{TIME.sql} {operator} {limit}", TIME.expected)
    elif value.lower() in ("true", "false"):
        kind = Kind(f"{LABEL.sql} {operator} {value}", LABEL.expected)
    else:
        text = literal(_unquoted(value))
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
    word = pp.Regex(r"(?![&|~])[^\s<>=!(),\[\]]+")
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
