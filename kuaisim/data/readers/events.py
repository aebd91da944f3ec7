"""Logs of events, in which an impression and the actions that follow it are separate rows."""

import re
from collections.abc import Sequence
from dataclasses import replace

from kuaisim.core.errors import InputError
from kuaisim.data.dataset import Shape
from kuaisim.data.files.kinds import literal
from kuaisim.data.files.table import Column, Expression, InputTable, Value
from kuaisim.data.readers.rows import RowSchema
from kuaisim.data.readers.rules import ANY_TEXT, has_condition

_IMPRESSION_WORDS = (
    *("impression", "impressions", "impress", "imp", "shown", "show", "exposure", "expose"),
    *("display", "displayed", "served", "seen", "view", "viewed", "pageview", "pv"),
)
"""The usual words for the event of being shown, with the most certain first."""
_FEW_ACTIONS = 20


def impression_among(values: Sequence[str]) -> str | None:
    """Return the event, such as `view_item`, whose name most surely means an impression."""
    words = {value: re.split("[^a-z]+", value) for value in values}
    named = (value for word in _IMPRESSION_WORDS for value in values if word in words[value])
    return next(named, None)


def shape_of(
    table: InputTable, schema: RowSchema, window_minutes: float, notes: list[str]
) -> Shape:
    """Tell events from impressions: an action follows an earlier row of its user and item."""
    column, acts = _event_column(schema), _acts(table, schema)
    names_impressions = column and impression_among(_other_events(table, column, acts))
    if not (schema.time or names_impressions):
        return "impressions"
    time = table.value(schema.time) if schema.time else "rowid" if schema.file_order else "0"
    window = "'inf'::DOUBLE" if names_impressions else window_minutes * 60_000
    rows, actions, after_rows, after_actions = table.query(
        "SELECT count(*) FILTER (NOT acts), count(*) FILTER (acts), "
        "count(*) FILTER (follows AND NOT acts), count(*) FILTER (follows AND acts) FROM ("
        "SELECT acts, t - max(t) FILTER (NOT acts) OVER (PARTITION BY k ORDER BY t, acts ROWS "
        f"BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) <= {window} AS follows "
        f"FROM (SELECT {_key(table, schema.user, schema.item)} AS k, {time} AS t, {acts} AS acts "
        f"FROM body WHERE {_some_users(table, schema)}))"
    )[0]
    if not rows or actions < (1 if column else _FEW_ACTIONS):
        return "impressions"
    # Where items are often shown again, most actions follow a row by chance.
    by_chance = min(after_rows / rows + 0.4, 0.9 if names_impressions else 2)
    if after_actions / actions < max(0.5, by_chance):
        return "impressions"
    is_certain = column and (schema.time or schema.file_order)
    cause = "most rows with a behaviour follow another row of the same user and item"
    notes.append(
        f"The rows are read as events, because {cause}. If each row is a separate showing, say "
        "`rows: impressions`."
        if is_certain
        else f"The rows may be events, because {cause}. If they are, say `rows: events`, or each "
        "action is counted as another impression."
    )
    return "events" if is_certain else "impressions"


def join_events(
    table: InputTable,
    schema: RowSchema,
    shown: Value | None,
    window_minutes: float,
    notes: list[str],
) -> RowSchema:
    """Leave a row for each impression, with the behaviours and amounts of its actions.

    An action belongs to the latest impression of its user and item that is not after it.
    """
    if schema.time is None and not schema.file_order:
        raise InputError("events need an order. Name a timestamp column, or use `file_order`.")
    for value in (schema.time, shown, *schema.behaviours.values()):
        if value:
            table.check(value)
    acts = _acts(table, schema)
    is_shown = table.value(shown) if shown else _is_impression(table, schema, acts, notes)
    if not table.count(is_shown):
        raise InputError(f"no row of {table.origin} is an impression. Check `shown`.")
    for name, amount in schema.amounts.items():
        _check_amount(
            table, name, amount, [is_shown, *map(table.value, schema.behaviours.values())]
        )
    is_used = [is_shown, acts, *(f"{table.value(it)} > 0" for it in schema.amounts.values())]
    table.drop("other events", f"NOT ({' OR '.join(is_used)})")
    table.drop(
        "duplicate actions",
        f"rowid IN (SELECT rowid FROM body WHERE NOT {is_shown} "
        f"QUALIFY row_number() OVER (PARTITION BY content ORDER BY rowid) > 1)"
        if schema.time
        else "false",
    )
    joined_by = [schema.user, schema.item]
    if schema.request and not table.count(f"{table.value(schema.request)} IS NULL"):
        joined_by.append(schema.request)

    outcomes = {f"b{n}": ("bool_or", it) for n, it in enumerate(schema.behaviours.values())}
    outcomes |= {f"a{n}": ("sum", it) for n, it in enumerate(schema.amounts.values())}
    time, window = ("rowid", "'inf'::DOUBLE")
    if schema.time:
        time, window = table.value(schema.time), repr(window_minutes * 60_000)
    values = ", ".join(f"{table.value(it)} AS {name}" for name, (_, it) in outcomes.items())
    table.query(
        f"CREATE TABLE events AS SELECT rowid AS id, {_key(table, *joined_by)} AS k, {time} AS t, "
        f"{is_shown} AS shown, content, {values} FROM body"
    )
    table.query(
        f"CREATE TABLE matched AS SELECT a.* REPLACE (i.id AS id) FROM (FROM events WHERE NOT "
        "shown) a ASOF JOIN (SELECT k, t, arg_max(id, content) AS id FROM events WHERE shown "
        f"GROUP BY k, t) i ON a.k = i.k AND a.t >= i.t WHERE a.t - i.t <= {window}"
    )
    ((actions, joined),) = table.query(
        "SELECT count(*), (SELECT count(*) FROM matched) FROM events WHERE NOT shown"
    )
    totals = ", ".join(f"{total}({name}) AS {name}" for name, (total, _) in outcomes.items())
    table.reshape(
        f"SELECT body.*, {', '.join(outcomes)} FROM body JOIN (SELECT id, {totals} FROM (FROM "
        "events WHERE shown UNION ALL FROM matched) GROUP BY id) ON body.rowid = id"
    )
    table.dropped["actions joined to an impression"] = joined
    table.dropped["actions without an impression"] = actions - joined
    if actions - joined > actions / 10:
        notes.append(
            f"{1 - joined / actions:.0%} of the actions have no impression of their item in the "
            f"{window_minutes:g} minutes before, and are dropped. Consider a longer "
            "`window_minutes`, or `rows: positives`."
        )
    return replace(
        schema,
        behaviours={name: Expression((f"b{n}",)) for n, name in enumerate(schema.behaviours)},
        amounts={name: Expression((f"a{n}",)) for n, name in enumerate(schema.amounts)},
    )


def _acts(table: InputTable, schema: RowSchema) -> str:
    return f"coalesce({' OR '.join(map(table.value, schema.behaviours.values()))}, false)"


def _key(table: InputTable, *ids: Value) -> str:
    """Return SQL for a number that is equal for the rows in which all these ids are."""
    return f"md5_number({' || chr(0) || '.join(f'{table.value(it)}::VARCHAR' for it in ids)})"


def _check_amount(table: InputTable, name: str, amount: Value, kinds: list[str]) -> None:
    """Shops put the price on every event, and a sum over all of them would be no revenue."""
    table.check(amount)
    paid = f"SELECT DISTINCT {', '.join(kinds)} FROM body WHERE {table.value(amount)} > 0"
    if not has_condition(amount) and len(table.query(paid)) > 1:
        raise InputError(
            f"amounts.{name}: several kinds of event have a value, and all would be added up. Say "
            f"which count, as in `{amount.name} if event == purchase`."
        )


def _other_events(table: InputTable, name: str, acts: str) -> list[str]:
    """List the kinds of event that are no behaviour, with the commonest first."""
    found = table.query(
        f"SELECT lower({table.text(name)}) FROM body WHERE NOT {acts} GROUP BY 1 "
        "ORDER BY count(*) DESC, 1 LIMIT 100"
    )
    return [value for (value,) in found]


def _some_users(table: InputTable, schema: RowSchema) -> str:
    """Return SQL that keeps the users of about 200,000 rows."""
    return f"hash({table.value(schema.user)}) % {1 + table.count() // 200_000} = 0"


def _event_column(schema: RowSchema) -> str | None:
    """Return the column whose text every behaviour's rule compares, if there is one."""
    compared = [
        {
            it.name
            for it in ([rule] if isinstance(rule, Column) else rule.columns)
            if it.kind.expected == ANY_TEXT
        }
        for rule in schema.behaviours.values()
    ]
    return min(set.intersection(*compared), default=None)


def _is_impression(table: InputTable, schema: RowSchema, acts: str, notes: list[str]) -> str:
    """Tell the impressions from the events that are not behaviours, such as scrolling."""
    if (name := _event_column(schema)) is None:
        notes.append("The impressions are the events that have no behaviour.")
        return f"(NOT {acts})"
    others = _other_events(table, name, acts)
    known = others[0] if len(others) == 1 else impression_among(others)
    if known is None:
        listed = ", ".join(others[:10])[:200] or "none"
        raise InputError(
            f"{table.origin} does not say which events are impressions. Those that are no "
            f"behaviour are: {listed}. Say `rows: events` and `shown: {name} == ...`, or "
            "`rows: positives` if impressions were not logged."
        )
    notes.append(f"The impressions are the events whose {name} is {known}.")
    return f"(lower({table.text(name)}) = {literal(known)})"
