"""Logs of events, in which an impression and the actions that follow it are separate rows."""

from dataclasses import replace

from kuaisim.core.errors import InputError
from kuaisim.data.files.kinds import literal
from kuaisim.data.files.table import Column, Expression, InputTable, Value
from kuaisim.data.readers.rows import RowSchema
from kuaisim.data.readers.rules import ANY_TEXT

IMPRESSION_WORDS = (
    *("impression", "impress", "imp", "shown", "show", "exposure", "expose", "display"),
    *("displayed", "served", "seen", "view", "viewed", "pageview", "page_view", "pv"),
)
"""The usual names of the event of being shown, with the most certain first."""
_FEW_ACTIONS = 20


def is_event_stream(table: InputTable, schema: RowSchema, window_minutes: float) -> bool:
    """Whether rows with a behaviour repeat an earlier row's item far more often than others do."""
    if schema.time is None:
        return False
    rows, actions, after_rows, after_actions = table.query(
        "SELECT count(*) FILTER (NOT acts), count(*) FILTER (acts), "
        "count(*) FILTER (follows AND NOT acts), count(*) FILTER (follows AND acts) FROM ("
        "SELECT acts, t - max(t) FILTER (NOT acts) OVER (PARTITION BY k ORDER BY t, acts ROWS "
        f"BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) <= {window_minutes * 60_000} AS follows "
        f"FROM (SELECT {_key(table, schema)} AS k, {table.value(schema.time)} AS t, "
        f"{_acts(table, schema)} AS acts FROM body WHERE {_some_users(table, schema)}))"
    )[0]
    # Columns of zeros and ones are seldom events, so a few coincidences are no evidence there.
    if not rows or actions < (1 if _event_column(schema) else _FEW_ACTIONS):
        return False
    return bool(after_actions / actions >= max(0.5, after_rows / rows + 0.4))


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
    table.drop("other events", f"NOT {is_shown} AND NOT {acts}")
    for amount in schema.amounts.values():
        table.check(amount)

    outcomes = {f"b{n}": ("bool_or", it) for n, it in enumerate(schema.behaviours.values())}
    outcomes |= {f"a{n}": ("sum", it) for n, it in enumerate(schema.amounts.values())}
    time, window = ("rowid", "'inf'::DOUBLE")
    if schema.time:
        time, window = table.value(schema.time), repr(window_minutes * 60_000)
    values = ", ".join(f"{table.value(it)} AS {name}" for name, (_, it) in outcomes.items())
    table.query(
        f"CREATE TABLE events AS SELECT rowid AS id, {_key(table, schema)} AS k, {time} AS t, "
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


def _key(table: InputTable, schema: RowSchema) -> str:
    """Return SQL for a number that is equal for the rows of one user and item."""
    user, item = table.value(schema.user), table.value(schema.item)
    return f"md5_number({user}::VARCHAR || chr(0) || {item})"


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
    text = f"lower({table.text(name)})"
    found = table.query(
        f"SELECT {text} FROM body WHERE NOT {acts} GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 100"
    )
    others = [value for (value,) in found]
    known = others if len(others) == 1 else [it for it in IMPRESSION_WORDS if it in others]
    if not known:
        listed = ", ".join(others[:10])[:200] or "none"
        raise InputError(
            f"{table.origin} does not say which events are impressions. Those that are no "
            f"behaviour are: {listed}. Say `rows: events` and `shown: {name} == ...`, or "
            "`rows: positives` if impressions were not logged."
        )
    notes.append(f"The impressions are the events whose {name} is {known[0]}.")
    return f"({text} = {literal(known[0])})"
