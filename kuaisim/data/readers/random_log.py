"""Reading a log whose items were drawn uniformly, beside the log of the logging policy."""

import pandas as pd

from kuaisim.core.errors import InputError
from kuaisim.data.dataset import Rows
from kuaisim.data.files.table import InputTable
from kuaisim.data.readers.rows import RowSchema, SizeLimits, read_rows

SAME_AS_LOG = (
    "random_log is the log itself. Give a separate log whose items were drawn uniformly at "
    "random, or remove the key."
)


def read_random_rows(table: InputTable, schema: RowSchema, log: Rows, limits: SizeLimits) -> Rows:
    """Read the rows of the log's users and items. `limits` are those that `log` was cut to."""
    rows = read_rows(table, schema, SizeLimits(), among=log)
    if len(rows):
        return rows
    cut = ", or raise --max-users and --max-items" if limits.any_set else ""
    for what, column, ids in (
        ("item", schema.item, log.item_ids),
        ("user", schema.user, log.user_ids),
    ):
        if not table.has_row(table.is_among(column, ids)):
            ((example,),) = table.query(f"SELECT {table.value(column)}::VARCHAR FROM body LIMIT 1")
            raise InputError(
                f"the random log ({table.origin}) has no {what} in common with the log. It has "
                f"{column.name} values such as {example[:80]!r}, and the log has such as "
                f"{str(ids[0])[:80]!r}. Write the ids alike in both{cut}."
            )
    raise InputError(
        f"no row of the random log ({table.origin}) has both a user and an item of the log. "
        f"Give a random log of the same users and items{cut}."
    )


def check_distinct(random: Rows, log: Rows) -> None:
    """Refuse a random log that is a copy of the log, in any format or order."""
    if len(random) == len(log) and _digest(random) == _digest(log):
        raise InputError(SAME_AS_LOG)


def _digest(rows: Rows) -> int:
    users, items = rows.user_ids[rows.table["user"]], rows.item_ids[rows.table["item"]]
    table = pd.DataFrame(rows.feedback).assign(user=users, item=items)
    return int(pd.util.hash_pandas_object(table, index=False).sum())
