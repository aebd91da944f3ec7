"""Applying a description to an opened log: its filter, its ids, its rules and its shape."""

from collections.abc import Mapping
from dataclasses import replace

from kuaisim.core.errors import InputError
from kuaisim.data.custom.conditions import parse_amount, parse_rule
from kuaisim.data.custom.description import Description
from kuaisim.data.custom.events import join_events
from kuaisim.data.custom.features import check_no_vectors
from kuaisim.data.custom.slates import explode_slates
from kuaisim.data.files.kinds import (
    CATEGORY,
    ID,
    INTEGER,
    MISSING,
    NULL_WORDS,
    NUMBER,
    PROPENSITY,
    Kind,
    literal,
)
from kuaisim.data.files.table import Column, Expression, InputTable, Value
from kuaisim.data.guessing.times import time_column
from kuaisim.data.readers.rows import RowSchema, check_has_rows

_NESTED = r"'\[.*\]|\{.*[,:].*\}'"
_DROP_HINT = "To drop such rows, say `drop_missing_users: true` in a YAML description."
_LIST_HINT = (
    "That is not one id. If a row lists the items shown, say `rows: slates` in a YAML description."
)


def is_missing(table: InputTable, name: str) -> str:
    """Return SQL for whether an id is missing.

    NA is an id, unless all the others are numbers. So is a word such as None, where the source
    marks it as text.
    """
    text = table.text(name)
    missing = MISSING.replace("{}", text)
    if table.query(f"FROM body WHERE NOT {missing} AND try_cast({text} AS DOUBLE) ISNULL LIMIT 1"):
        missing = f"{text} IN {NULL_WORDS}"
    return f"({text} = '' OR ({missing} AND NOT {table.is_marked_as_text(name)}))"


def check_present(table: InputTable, name: str, is_user: bool) -> None:
    hint = "It must be an id, not a missing value."
    table.reject_first(name, is_missing(table, name), f"{hint} {_DROP_HINT}" if is_user else hint)


def id_column(table: InputTable, name: str, is_user: bool = False) -> Column:
    """Refuse an id that stands for a missing value, and a column of lists or records."""
    check_present(table, name, is_user)
    plain = f"NOT regexp_full_match({table.text(name)}, {_NESTED})"
    if not table.query(f"FROM body WHERE {plain} LIMIT 1"):
        table.reject_first(name, "true", _LIST_HINT)
    text = table.text(name)
    table.reject_first(name, f"{text} LIKE '[%,%]'", _LIST_HINT)
    return table.ids(name)


def key_column(table: InputTable, name: str) -> Column:
    """Return a column of session or request ids. Only equality matters, so they are hashed."""
    sql = f"CASE WHEN {{}} NOT IN {NULL_WORDS} AND {ID.sql} NOTNULL THEN hash({{}}) END"
    return Column(table.ids(name).name, Kind(sql, ID.expected))


_POSITIONS = 50
"""Later positions count as the last of these."""


def apply_description(
    table: InputTable, spec: Description, notes: list[str], time_kind: Kind | None = None
) -> RowSchema:
    """Leave a row in `table` for each item shown, and return their schema.

    The description must be complete, as `guess` makes it.
    """
    apply_filter(table, spec)
    if spec.rows == "positives":  # Its one behaviour may be a rule, which then chooses its rows.
        for rule in (spec.behaviours or {}).values():
            _keep(table, rule)
    drop_missing_ids(table, spec)
    check_has_rows(table)
    schema = _with_outcomes(table, spec, _without_outcomes(table, spec, time_kind))
    if name := spec.columns.propensity:
        if spec.rows not in (None, "impressions"):
            raise InputError(
                f"columns.propensity needs a row for each item shown, and these rows are "
                f"{spec.rows}. Export the log with such rows, or remove the key."
            )
        schema = replace(schema, propensity=Column(name, PROPENSITY))
    if spec.rows == "events":
        shown = parse_rule(spec.shown).on(table, True) if spec.shown else None
        schema = join_events(table, schema, shown, spec.window_minutes, notes)
    elif spec.rows == "slates":
        schema = explode_slates(table, schema, spec, notes)
    if name := spec.columns.position:
        schema = replace(schema, context={**schema.context, "position": _position(table, name)})
    return schema


def _check_decimal_marks(table: InputTable, spec: Description) -> None:
    """Where a comma is the decimal mark, 1.200 is probably over a thousand."""
    columns = (it for rule in spec.rules for reading in rule.readings for it in reading.columns)
    for name in {it.name for it in columns if it.kind.expected == NUMBER.expected} & {*table.names}:
        text = table.text(name)
        if table.query(f"FROM body WHERE semicolons AND contains({text}, ',') LIMIT 1"):
            grouped = rf"semicolons AND regexp_full_match({text}, '-?[1-9]\d{{0,2}}\.\d{{3}}')"
            table.reject_first(name, grouped, "Save the numbers without thousands separators.")


def apply_filter(table: InputTable, spec: Description) -> None:
    _check_decimal_marks(table, spec)
    if spec.filter:
        _keep(table, spec.filter)


def drop_missing_ids(table: InputTable, spec: Description) -> None:
    if spec.rows == "events":
        table.drop("events without an item", is_missing(table, spec.columns.item_id))
    if spec.drop_missing_users and spec.columns.user_id:
        table.drop("no user", is_missing(table, spec.columns.user_id))
    for name, values in spec.placeholder_ids.items():
        if values:
            reason = "no user" if name == spec.columns.user_id else "no item"
            text = table.text(table.ids(name).name)
            table.drop(reason, f"{text} IN ({', '.join(map(literal, values))})")


def _keep(table: InputTable, rule: str) -> None:
    keeps = parse_rule(rule).on(table, empty_as_zero=True)
    table.check(keeps)
    table.drop("outside the filter", f"NOT {table.value(keeps)}")


def _without_outcomes(table: InputTable, spec: Description, time_kind: Kind | None) -> RowSchema:
    columns = spec.columns
    session, request = (
        it and key_column(table, it) for it in (columns.session_id, columns.request_id)
    )
    user: Value = Expression(("rowid",))
    if key := columns.user_id or columns.session_id or columns.request_id:
        user = id_column(table, key, is_user=bool(columns.user_id))
    elif spec.rows == "events":
        raise InputError("events need a user_id, a session_id or a request_id to be joined by.")
    item = (
        Column(columns.item_id, ID) if spec.rows == "slates" else id_column(table, columns.item_id)
    )
    time = None
    if columns.timestamp:
        time = time_column(table, columns.timestamp, spec.time_format, time_kind)
    for name in spec.context:
        check_no_vectors(table, name, "Remove it from `context`.")
    return RowSchema(
        user,
        item,
        {},
        time,
        time_zone=spec.time_zone,
        idle_minutes=spec.idle_minutes,
        context={name: Column(name, CATEGORY) for name in spec.context},
        session=session or None,
        request=request or None,
        file_order=spec.file_order,
    )


def _with_outcomes(table: InputTable, spec: Description, schema: RowSchema) -> RowSchema:
    # An event has only the values of its own kind, so the others are empty.
    lenient, stated = spec.empty_as_zero or spec.rows == "events", spec.behaviours or {}
    behaviours: Mapping[str, Value]
    if spec.rows == "positives":
        behaviours = dict.fromkeys(stated or [spec.primary or ""], Expression(("true",)))
    else:
        behaviours = {name: parse_rule(it).on(table, lenient) for name, it in stated.items()}
    amounts = {name: parse_amount(it).on(table, lenient) for name, it in spec.amounts.items()}
    return replace(schema, behaviours=behaviours, amounts=amounts)


def _position(table: InputTable, name: str) -> Value:
    table.check(column := Column(name, INTEGER))
    ((first,),) = table.query(f"SELECT coalesce(min({table.value(column)}), 0) FROM body")
    return Expression(("least(", column, f", {first + _POSITIONS - 1})::VARCHAR"))
