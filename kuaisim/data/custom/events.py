"""Logs of events, in which an impression and the actions that follow it are separate rows."""

from collections.abc import Iterable
from dataclasses import replace

from kuaisim.core.errors import InputError
from kuaisim.data.custom.conditions import has_condition
from kuaisim.data.files.table import Expression, InputTable, Value
from kuaisim.data.readers.rows import RowSchema


def join_events(
    table: InputTable,
    schema: RowSchema,
    shown: Value | None,
    window_minutes: float,
    notes: list[str],
) -> RowSchema:
    """Leave a row for each impression, with the behaviours and amounts of its actions.

    An action belongs to the latest impression of its user and item that is not after it. Without
    `shown`, the impressions are the events that have no behaviour.
    """
    if schema.time is None and not schema.file_order:
        raise InputError("events need an order. Name a timestamp column, or use `file_order`.")
    for value in (schema.time, shown, *schema.behaviours.values()):
        if value:
            table.check(value)
    acts = any_of(table, schema.behaviours.values())
    is_shown = table.value(shown) if shown else f"(NOT {acts})"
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
    key = key_of(*map(table.value, joined_by))
    table.query(
        f"CREATE TABLE events AS SELECT rowid AS id, {key} AS k, {time} AS t, "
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


def any_of(table: InputTable, behaviours: Iterable[Value]) -> str:
    return f"coalesce({' OR '.join(map(table.value, behaviours))}, false)"


def key_of(*ids: str) -> str:
    """Return SQL for a number that is equal for the rows in which all these SQL values are."""
    return f"md5_number({' || chr(0) || '.join(f'{value}::VARCHAR' for value in ids)})"


def _check_amount(table: InputTable, name: str, amount: Value, kinds: list[str]) -> None:
    """Shops put the price on every event, and a sum over all of them would be no revenue."""
    table.check(amount)
    paid = f"SELECT DISTINCT {', '.join(kinds)} FROM body WHERE {table.value(amount)} > 0"
    if not has_condition(amount) and len(table.query(paid)) > 1:
        raise InputError(
            f"amounts.{name}: several kinds of event have a value, and all would be added up. Say "
            f"which count, as in `{amount.name} if event == purchase`."
        )
