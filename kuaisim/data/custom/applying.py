"""Applying a complete description to an opened log.

`drop_unwanted_rows` comes first. `apply_description` then leaves a row for each item shown.
"""

from collections.abc import Mapping
from dataclasses import replace

from kuaisim.core.errors import InputError
from kuaisim.data.custom.conditions import parse_amount, parse_condition
from kuaisim.data.custom.description import Description
from kuaisim.data.custom.events import join_events
from kuaisim.data.custom.features import check_no_vectors
from kuaisim.data.custom.slates import POSITIONS, explode_slates
from kuaisim.data.files.kinds import (
    CATEGORY,
    ID,
    INTEGER,
    NULL_WORDS,
    PROPENSITY,
    Kind,
    is_missing_value,
    literal,
)
from kuaisim.data.files.table import Column, Expression, InputTable, Value
from kuaisim.data.readers.rows import RowSchema

_NESTED = r"'\[.*\]|\{.*[,:].*\}'"
"""Matches a list or a record."""
_DROP_HINT = "To drop such rows, say `drop_missing_users: true` in a YAML description."
_LIST_HINT = (
    "That is not one id. If a row lists the items shown, say `rows: slates` in a YAML description."
)


def drop_unwanted_rows(table: InputTable, description: Description) -> None:
    apply_filter(table, description)
    if description.rows == "positives":
        # If its one behaviour has a condition, that picks the rows.
        for condition in (description.behaviours or {}).values():
            _keep(table, condition)
    drop_missing_ids(table, description)
    table.check_has_rows()


def apply_description(
    table: InputTable, description: Description, time: Column | None, notes: list[str]
) -> RowSchema:
    """Leave a row in `table` for each item shown, and return the schema of those rows."""
    schema = _schema(table, description, time)
    if description.rows == "events":
        schema = join_events(table, schema, description, notes)
    elif description.rows == "slates":
        schema = explode_slates(table, schema, description, notes)
    if description.columns.position:
        position = _position(table, description.columns.position)
        schema = replace(schema, context={**schema.context, "position": position})
    return schema


def apply_filter(table: InputTable, description: Description) -> None:
    _check_decimal_marks(table, description)
    if description.filter:
        _keep(table, description.filter)


def drop_missing_ids(table: InputTable, description: Description) -> None:
    columns = description.columns
    if description.rows == "events":
        table.drop("events without an item", is_missing_id(table, columns.item_id))
    if description.drop_missing_users and columns.user_id:
        table.drop("no user", is_missing_id(table, columns.user_id))
    for name, placeholders in description.placeholder_ids.items():
        if placeholders:
            reason = "no user" if name == columns.user_id else "no item"
            text = table.text(table.ids(name).name)
            table.drop(reason, f"{text} IN ({', '.join(map(literal, placeholders))})")


def is_missing_id(table: InputTable, name: str) -> str:
    """Return SQL for whether an id is missing.

    NA counts as missing only if all the other ids are numbers. A word such as None counts as
    missing unless the source marks it as text.
    """
    text = table.text(name)
    missing = is_missing_value(text)
    if table.has_row(f"NOT {missing} AND try_cast({text} AS DOUBLE) ISNULL"):
        missing = f"{text} IN {NULL_WORDS}"
    return f"({text} = '' OR ({missing} AND NOT {table.is_marked_as_text(name)}))"


def missing_id_fault(table: InputTable, name: str, is_user: bool) -> str | None:
    """Return a message about the first row whose id is missing, or None if there is none."""
    hint = "It must be an id, not a missing value."
    if is_user:
        hint += f" {_DROP_HINT}"
    return table.first_fault(name, is_missing_id(table, name), hint)


def _keep(table: InputTable, condition: str) -> None:
    holds = parse_condition(condition).on(table, empty_as_zero=True)
    table.check(holds)
    table.drop("outside the filter", f"NOT {table.value(holds)}")


def _check_decimal_marks(table: InputTable, description: Description) -> None:
    """Refuse 1.200 in a column whose decimal mark is a comma, since it probably means 1200."""
    numeric = {
        column.name
        for formula in description.formulas
        for reading in formula.readings
        for column in reading.columns
        if column.kind.reads == "number"
    }
    for name in table.names:
        text = table.text(name)
        if name in numeric and table.has_row(f"semicolons AND contains({text}, ',')"):
            grouped = rf"semicolons AND regexp_full_match({text}, '-?[1-9]\d{{0,2}}\.\d{{3}}')"
            table.reject_first(name, grouped, "Save the numbers without thousands separators.")


def _schema(table: InputTable, description: Description, time: Column | None) -> RowSchema:
    """Return the schema of the rows as the files hold them, which may be events or slates."""
    columns = description.columns
    session = _key_column(table, columns.session_id)
    request = _key_column(table, columns.request_id)
    user = _user(table, description)
    if description.rows == "slates":
        item = Column(columns.item_id, ID)  # `explode_slates` checks the ids in its lists.
    else:
        item = _id_column(table, columns.item_id)
    for name in description.context:
        check_no_vectors(table, name, "Remove it from `context`.")
    return RowSchema(
        user=user,
        item=item,
        behaviours=_behaviours(table, description),
        time=time,
        time_zone=description.time_zone,
        idle_minutes=description.idle_minutes,
        context={name: Column(name, CATEGORY) for name in description.context},
        amounts={
            name: parse_amount(text).on(table, description.allows_empty)
            for name, text in description.amounts.items()
        },
        session=session,
        request=request,
        propensity=_propensity(description),
        file_order=description.file_order,
    )


def _user(table: InputTable, description: Description) -> Value:
    """In a log without user ids, each session, request or row counts as a user."""
    columns = description.columns
    name = columns.user_id or columns.session_id or columns.request_id
    if name:
        return _id_column(table, name, is_user=bool(columns.user_id))
    if description.rows == "events":
        raise InputError("events need a user_id, a session_id or a request_id to be joined by.")
    return Expression(("rowid",))


def _id_column(table: InputTable, name: str, is_user: bool = False) -> Column:
    """Return a column of ids. Refuse one that has a missing value, or holds lists or records."""
    fault = missing_id_fault(table, name, is_user)
    if fault:
        raise InputError(fault)
    text = table.text(name)
    if not table.has_row(f"NOT regexp_full_match({text}, {_NESTED})"):
        table.reject_first(name, "true", _LIST_HINT)
    table.reject_first(name, f"{text} LIKE '[%,%]'", _LIST_HINT)
    return table.ids(name)


def _key_column(table: InputTable, name: str | None) -> Column | None:
    """Return a column of session or request ids. Only equality matters, so they are hashed."""
    if name is None:
        return None
    sql = f"CASE WHEN {{}} NOT IN {NULL_WORDS} AND {ID.sql} NOTNULL THEN hash({{}}) END"
    return Column(table.ids(name).name, Kind(sql, ID.expected))


def _behaviours(table: InputTable, description: Description) -> Mapping[str, Value]:
    conditions = description.behaviours or {}
    if description.rows == "positives":
        return dict.fromkeys(conditions or [description.primary or ""], Expression(("true",)))
    return {
        name: parse_condition(text).on(table, description.allows_empty)
        for name, text in conditions.items()
    }


def _propensity(description: Description) -> Column | None:
    if not description.columns.propensity:
        return None
    if description.rows not in (None, "impressions"):
        raise InputError(
            "columns.propensity needs a row for each item shown, and these rows are "
            f"{description.rows}. Export the log with such rows, or remove the key."
        )
    return Column(description.columns.propensity, PROPENSITY)


def _position(table: InputTable, name: str) -> Value:
    column = Column(name, INTEGER)
    table.check(column)
    ((first,),) = table.query(f"SELECT coalesce(min({table.value(column)}), 0) FROM body")
    return Expression(("least(", column, f", {first + POSITIONS - 1})::VARCHAR"))
