"""Checking a custom log's id columns for missing values and for lists."""

from kuaisim.data.files.kinds import ID, MISSING, NULL_WORDS, Kind
from kuaisim.data.files.table import Column, InputTable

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
