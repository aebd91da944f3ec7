"""Logs of events, in which an impression and the actions that follow it are separate rows."""

from collections.abc import Iterable

from kuaisim.core.errors import InputError
from kuaisim.data.custom.conditions import parse_amount, parse_condition
from kuaisim.data.custom.description import Description
from kuaisim.data.files.table import InputTable, Value
from kuaisim.data.readers.rows import RowSchema


def join_events(
    table: InputTable, schema: RowSchema, description: Description, notes: list[str]
) -> RowSchema:
    """Leave a row for each impression, with the behaviours and amounts of its actions.

    An action belongs to the latest impression of its user and item that is not after it. If the
    description has no `shown`, the impressions are the events that have no behaviour.
    """
    is_shown = _is_impression(table, schema, description)
    _check_amounts(table, schema, description, is_shown)
    _drop_unused_events(table, schema, is_shown)
    actions, joined = _join(table, schema, is_shown, description.window_minutes)

    table.dropped["actions joined to an impression"] = joined
    table.dropped["actions without an impression"] = actions - joined
    if actions - joined > actions / 10:
        notes.append(
            f"{1 - joined / actions:.0%} of the actions have no impression of their item in the "
            f"{description.window_minutes:g} minutes before, and are dropped. Consider a longer "
            "`window_minutes`, or `rows: positives`."
        )
    return schema.with_computed_outcomes()


def any_of(table: InputTable, behaviours: Iterable[Value]) -> str:
    """Return SQL for whether a row has any of these behaviours."""
    return f"coalesce({' OR '.join(map(table.value, behaviours))}, false)"


def key_of(*ids: str) -> str:
    """Return SQL for a number that is equal for the rows in which all these SQL values are."""
    return f"md5_number({' || chr(0) || '.join(f'{value}::VARCHAR' for value in ids)})"


def _is_impression(table: InputTable, schema: RowSchema, description: Description) -> str:
    """Check the columns that order and classify the events, and return SQL for an impression."""
    shown = None
    if description.shown:
        shown = parse_condition(description.shown).on(table, empty_as_zero=True)
    if schema.time is None and not schema.file_order:
        raise InputError("events need an order. Name a timestamp column, or use `file_order`.")
    for value in (schema.time, shown, *schema.behaviours.values()):
        if value:
            table.check(value)
    is_shown = table.value(shown) if shown else f"(NOT {any_of(table, schema.behaviours.values())})"
    if not table.count(is_shown):
        raise InputError(f"no row of {table.origin} is an impression. Check `shown`.")
    return is_shown


def _check_amounts(
    table: InputTable, schema: RowSchema, description: Description, is_shown: str
) -> None:
    """Refuse an amount that several kinds of event have, unless its `if` says which count.

    Shops put the price on every event, and the sum over views and purchases is not the revenue.
    """
    kinds = ", ".join([is_shown, *map(table.value, schema.behaviours.values())])
    for name, amount in schema.amounts.items():
        table.check(amount)
        if parse_amount(description.amounts[name]).has_condition:
            continue
        paid = table.query(f"SELECT DISTINCT {kinds} FROM body WHERE {table.value(amount)} > 0")
        if len(paid) > 1:
            raise InputError(
                f"amounts.{name}: several kinds of event have a value, and all would be added up. "
                f"Say which count, as in `{amount.name} if event == purchase`."
            )


def _drop_unused_events(table: InputTable, schema: RowSchema, is_shown: str) -> None:
    uses = [is_shown, any_of(table, schema.behaviours.values())]
    uses += [f"{table.value(amount)} > 0" for amount in schema.amounts.values()]
    table.drop("other events", f"NOT ({' OR '.join(uses)})")
    if schema.time:  # Without times, two equal rows may well be two actions.
        table.drop(
            "duplicate actions",
            f"rowid IN (SELECT rowid FROM body WHERE NOT {is_shown} "
            "QUALIFY row_number() OVER (PARTITION BY content ORDER BY rowid) > 1)",
        )


def _join(
    table: InputTable, schema: RowSchema, is_shown: str, window_minutes: float
) -> tuple[int, int]:
    """Add each action to its impression. Return the numbers of all actions and of joined ones."""
    joined_by = [schema.user, schema.item]
    if schema.request and not table.count(f"{table.value(schema.request)} IS NULL"):
        joined_by.append(schema.request)
    key = key_of(*map(table.value, joined_by))
    time = table.value(schema.time) if schema.time else "rowid"
    window = repr(window_minutes * 60_000) if schema.time else "'inf'::DOUBLE"
    behaviours = dict(zip(schema.behaviour_aliases, schema.behaviours.values(), strict=True))
    amounts = dict(zip(schema.amount_aliases, schema.amounts.values(), strict=True))
    outcomes = behaviours | amounts

    values = ", ".join(f"{table.value(value)} AS {alias}" for alias, value in outcomes.items())
    table.query(
        f"CREATE TABLE events AS SELECT rowid AS id, {key} AS k, {time} AS t, "
        f"{is_shown} AS shown, content, {values} FROM body"
    )
    # An action takes its impression's id. Among impressions at one time, the rows' content decides,
    # so that the order of the files does not.
    table.query(
        "CREATE TABLE matched AS SELECT a.* REPLACE (i.id AS id) "
        "FROM (FROM events WHERE NOT shown) a "
        "ASOF JOIN (SELECT k, t, arg_max(id, content) AS id FROM events WHERE shown "
        "GROUP BY k, t) i "
        f"ON a.k = i.k AND a.t >= i.t WHERE a.t - i.t <= {window}"
    )
    ((actions, joined),) = table.query(
        "SELECT count(*), (SELECT count(*) FROM matched) FROM events WHERE NOT shown"
    )
    totals = [f"bool_or({alias}) AS {alias}" for alias in behaviours]
    totals += [f"sum({alias}) AS {alias}" for alias in amounts]
    table.reshape(
        f"SELECT body.*, {', '.join(outcomes)} FROM body JOIN (SELECT id, {', '.join(totals)} "
        "FROM (FROM events WHERE shown UNION ALL FROM matched) GROUP BY id) ON body.rowid = id"
    )
    return actions, joined
