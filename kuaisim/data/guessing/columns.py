"""Guessing which columns hold the users, the items and the times, and which ids are missing."""

from kuaisim.core.errors import InputError
from kuaisim.data.custom.applying import drop_missing_ids, is_missing_id, missing_id_fault
from kuaisim.data.custom.description import Description
from kuaisim.data.files.kinds import INTEGER, LABEL, NULL_WORDS, PROPENSITY
from kuaisim.data.files.table import Column, InputTable
from kuaisim.data.guessing.draft import Draft
from kuaisim.data.guessing.times import YEAR_1990, UnclearTime, guess_time_column
from kuaisim.data.guessing.vocabulary import (
    ID_ENDINGS,
    PLACEHOLDER,
    ROLES,
    TIME_ENDINGS,
    is_nameless,
)

_MANY_IDS = 10
"""Among fewer ids than this, none stands out."""


def free_columns(table: InputTable, description: Description) -> list[str]:
    """List the columns to which the description gives no role yet."""
    taken = {*dict(description.columns).values(), *description.context, *description.amounts}
    return [name for name in table.names if name not in {*taken, "user_id", "item_id"}]


def find_by_name(table: InputTable, draft: Draft) -> None:
    """Replace each standard column that the table lacks by one with a usual name for it."""
    for role in _absent_roles(table, draft):
        free = free_columns(table, draft.description)
        usual = [name for name in ROLES[role] if name in free]
        endings = [name for name in ROLES[role] if name.endswith("_id")]
        if role == "timestamp":
            endings = list(TIME_ENDINGS)
        longer = [name for ending in endings for name in free if name.endswith(f"_{ending}")]
        stems = [name.removesuffix("id") for name in endings if name.endswith("_id")]
        longer += [stem + word for stem in stems for word in ID_ENDINGS if stem + word in free]
        if usual or longer:
            draft.state_columns(**{role: [*usual, *longer][0]})


def find_by_values(table: InputTable, draft: Draft) -> None:
    """Find the remaining standard columns. Most logs have the user, and then the item, first."""
    absent = _absent_roles(table, draft)
    if "timestamp" in absent:
        free = free_columns(table, draft.description)
        times = (name for name in free if _holds_times(table, name))
        draft.state_columns(timestamp=next(times, None))
    if "user_id" not in absent and "item_id" not in absent:
        return
    free = [name for name in free_columns(table, draft.description) if name != "session_id"]
    ids = [name for name in free if _holds_ids(table, name)]
    if "item_id" in absent:
        named = [name for name in ids if name.endswith("id")]
        needed = 2 if "user_id" in absent else 1
        if len(named) >= needed:
            ids = named
        if "user_id" in absent and len(ids) > 1:
            draft.state_columns(user_id=ids.pop(0))
        if not ids:
            raise InputError(f"no column of {table.origin} can hold the ids of items.")
        draft.state_columns(item_id=ids[0])
    elif ids and is_nameless(ids[0]):
        draft.state_columns(user_id=ids[0])
    if "user_id" in _absent_roles(table, draft):
        draft.state_columns(user_id=None)
        others = [name for name in ids if name != draft.description.columns.item_id]
        if others:
            draft.doubts.append(
                f"No column is named like a user's id. If one of {', '.join(others[:10])} holds "
                "the users, give it as `user_id` under `columns`."
            )


def offer_optional_columns(table: InputTable, draft: Draft) -> None:
    """Suggest the columns that are never used unasked. This is for a guess that the user checks."""
    description = draft.description
    free = free_columns(table, description)
    if "session_id" in free and description.columns.timestamp:
        draft.state_columns(session_id="session_id")
    kinds = {"position": INTEGER}
    if description.rows in (None, "impressions"):
        kinds["propensity"] = PROPENSITY
    elif description.rows != "events":
        return
    for role, kind in kinds.items():
        name = next((name for name in ROLES[role] if name in free), None)
        if name and not table.count(f"{table.value(Column(name, kind))} ISNULL"):
            draft.state_columns(**{role: name})


def find_time(table: InputTable, draft: Draft) -> None:
    """Find the format of the times. If several fit, that is a doubt, and the likeliest is taken."""
    name = draft.description.columns.timestamp
    if name is None:
        return
    try:
        draft.time = guess_time_column(table, name, draft.description.time_format)
    except UnclearTime as error:
        draft.doubts.append(str(error))
        draft.state(time_format=error.time_format)
        draft.time = guess_time_column(table, name, error.time_format)


def find_missing_ids(table: InputTable, draft: Draft) -> None:
    """Find the rows that have no user or item, or only a placeholder for one, and drop them."""
    stated = draft.description
    user, item = stated.columns.user_id, stated.columns.item_id
    if user and not stated.drop_missing_users:
        fault = missing_id_fault(table, user, is_user=True)
        if fault:
            draft.doubts.append(fault)
            draft.state(drop_missing_users=True)
    drop_missing_ids(table, draft.description)
    for name in filter(None, [user, item]):
        if name in stated.placeholder_ids or (name == item and stated.rows == "slates"):
            continue
        found = _placeholders(table, name, name == user)
        if found:
            draft.state(placeholder_ids={**draft.description.placeholder_ids, name: [*found]})
        if found and name == user and stated.drop_missing_users:
            draft.notes.append(f"These are taken to mean no user: {', '.join(found)}.")
            continue
        draft.doubts += [
            f"{name} is {value[:80]!r} in {rows:,} of {table.count():,} rows, and that looks like "
            "a placeholder for a missing id. List it under `placeholder_ids` to drop those rows. "
            f"If it is a real id, say `placeholder_ids: {{{name}: []}}`."
            for value, rows in found.items()
        ]
    drop_missing_ids(table, draft.description)
    table.check_has_rows()


def _placeholders(table: InputTable, name: str, is_user: bool) -> dict[str, int]:
    """Count the rows of each id that stands for many users or items, or for none.

    Such an id is a usual placeholder that is unlike the other ids, or that has far more rows.
    """
    text = table.text(table.ids(name).name)
    table.query(
        "CREATE OR REPLACE TABLE id_counts AS SELECT *, "
        "number < 0 AND count(*) FILTER (number < 0) OVER () <= 2 AS stray, "
        f"coalesce(stray, false) OR regexp_full_match(lower(id), '{PLACEHOLDER}') AS usual "
        f"FROM (SELECT {text} AS id, try_cast(id AS DOUBLE) AS number, count(*) AS n FROM body "
        f"WHERE NOT {is_missing_id(table, name)} GROUP BY id)"
    )
    ((others, most, are_numbers),) = table.query(
        "SELECT count(*), max(n), bool_and(number NOTNULL) FROM id_counts WHERE NOT usual"
    )
    # A number such as 0 or 9999 may be a real id that is very active, so it needs more evidence.
    tests = ["false"]
    if others:
        tests.append(f"usual AND NOT regexp_full_match(id, '[0-9]+') AND n > {2 * most}")
    if is_user:
        tests.append(f"id IN {NULL_WORDS}")
    if others >= _MANY_IDS:
        tests += ["stray", f"usual AND n >= {10 * most}"]
    if others >= _MANY_IDS and are_numbers:
        tests.append("usual AND NOT coalesce(isfinite(number), false)")
    found = f"SELECT id, n FROM id_counts WHERE {' OR '.join(tests)} ORDER BY n DESC, id LIMIT 10"
    return dict(table.query(found))


def _absent_roles(table: InputTable, draft: Draft) -> list[str]:
    return [role for role, name in draft.description.columns if name and name not in table.names]


def _holds_times(table: InputTable, name: str) -> bool:
    """Whether a column holds dates, or numbers that are Unix times since 1990."""
    if name.endswith("id"):
        return False
    try:
        column = guess_time_column(table, name)
    except UnclearTime as error:
        # An ambiguous date such as 01/02/24 is a time, but plain numbers may be anything.
        is_date_format = "%" in error.time_format
        return is_date_format and not table.count(f"{INTEGER.of(table.text(name))} > 0")
    except InputError:
        return False
    return not table.count(f"NOT coalesce({table.value(column)} > {YEAR_1990}, false)")


def _holds_ids(table: InputTable, name: str) -> bool:
    """Whether a column's values repeat, and are neither labels nor fractions."""
    text = table.text(name)
    ((repeats, are_labels, has_fractions),) = table.query(
        f"SELECT count(DISTINCT {text}) < count(*) OR count(*) < {_MANY_IDS}, "
        f"bool_and({LABEL.of(text)} NOTNULL), "
        rf"bool_or(regexp_full_match({text}, '-?\d*\.\d*[1-9]\d*')) FROM body"
    )
    return bool(repeats and not are_labels and not has_fractions)
