"""The steps that all readers share: subsample the rows, parse them and count what is dropped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import Field

from kuaisim.core.errors import InputError
from kuaisim.core.settings import Settings
from kuaisim.data.dataset import DAY_MS, DayRanges, Rows, empty_ranges
from kuaisim.data.files.sources import Source
from kuaisim.data.files.table import Column, Expression, InputTable, Value

MAX_ROWS = 100_000_000
MAX_WHOLE_BYTES = 10 * 10**9
_SIZE_HINT = "Cut it to size with --max-users, and --max-items if need be."
_QUARTER_HOUR_MS = 900_000
_LONGEST_PAUSE_MINUTES = 24 * 60
"""Systems reuse session ids, so the same id after a longer pause begins another session."""


class SizeLimits(Settings):
    max_users: int | None = Field(None, ge=1, le=MAX_ROWS)
    """Keep a sample of this many users. A hash of the id picks them, so it is always the same."""
    max_items: int | None = Field(None, ge=1, le=MAX_ROWS)
    """Keep this many items: those that the kept users were shown most."""

    @property
    def any_set(self) -> bool:
        return bool(self.max_users or self.max_items)

    def check_size(self, sources: Sequence[Source]) -> None:
        """Refuse files that are too large to read whole, before reading any of them."""
        size = sum(source.stat().st_size for source in sources if isinstance(source, Path))
        if size > MAX_WHOLE_BYTES and not self.any_set:
            raise InputError(
                f"the log takes {size / 1e9:.0f} GB, and the limit for a whole one is "
                f"{MAX_WHOLE_BYTES // 10**9} GB. {_SIZE_HINT}"
            )


@dataclass(frozen=True)
class RowSchema:
    """Which columns hold what. Without `day`, the day is that of `time` in `time_zone`."""

    user: Value
    item: Column
    behaviours: Mapping[str, Value]
    time: Column | None
    """If this column's kind is optional, the rows without a time are dropped."""
    day: Column | None = None
    time_zone: str = "UTC"
    idle_minutes: float | None = None
    context: Mapping[str, Value] = field(default_factory=dict)
    amounts: Mapping[str, Value] = field(default_factory=dict)
    session: Value | None = None
    request: Value | None = None
    propensity: Value | None = None
    file_order: bool = False
    """Whether the rows of a log without times are in the order in which they happened."""

    @property
    def behaviour_aliases(self) -> list[str]:
        """The SQL names under which a reshaped table holds the behaviours."""
        return [f"b{number}" for number in range(len(self.behaviours))]

    @property
    def amount_aliases(self) -> list[str]:
        """The SQL names under which a reshaped table holds the amounts."""
        return [f"a{number}" for number in range(len(self.amounts))]

    def with_computed_outcomes(self) -> Self:
        """Return the schema of a reshaped table, which holds the outcomes under their aliases."""
        behaviours = zip(self.behaviours, self.behaviour_aliases, strict=True)
        amounts = zip(self.amounts, self.amount_aliases, strict=True)
        return replace(
            self,
            behaviours={name: Expression((alias,)) for name, alias in behaviours},
            amounts={name: Expression((alias,)) for name, alias in amounts},
        )


def amount_of(product: tuple[str | Column, ...]) -> Expression:
    """Make an amount from the parts of a product. A negative or absurd result is an error."""
    parts = ("CASE WHEN", *product, "BETWEEN 0 AND 1e15 THEN", *product, "END")
    hint = "An amount must lie between 0 and 1e15. To drop such rows, as for refunds, use `filter`."
    return Expression(parts, hint)


def read_rows(
    table: InputTable, schema: RowSchema, limits: SizeLimits, among: Rows | None = None
) -> Rows:
    """Read a table's rows. If `among` is given, keep only the rows of its users and items."""
    table.check_has_rows()
    total, users, items = _count_ids(table, schema)
    selection = _select(table, schema, limits, among, total)
    found, feedback = _parse(table, schema, selection.where)

    user_codes, user_ids = _index_ids(found.pop("user"), schema.user.name in table.typed_as_text)
    item_codes, item_ids = _index_ids(found.pop("item"), schema.item.name in table.typed_as_text)
    if among is not None:
        user_ids = _as_in(user_ids, among.user_ids)
        item_ids = _as_in(item_ids, among.item_ids)
    rows = pd.DataFrame({"user": user_codes, "item": item_codes})
    if schema.propensity:
        rows["propensity"] = found.pop("propensity")
    empty_days: DayRanges = ()
    if schema.time:
        rows["time"] = found["time"]
        rows["day"] = found["day"] if schema.day else _days(rows["time"], schema.time_zone)
        empty_days = empty_ranges(rows["day"])
        if empty_days and limits.any_set:  # The rows that were cut may fall on those days.
            empty_days = empty_ranges(_all_days(table, schema.time, schema))
    elif schema.file_order:
        rows["order"] = found["at"]
    for name in ("session", "request"):
        if name in found:
            rows[name] = pd.factorize(found.pop(name))[0]
    if schema.time and (schema.idle_minutes or schema.session):
        rows = _with_sessions(rows, schema.idle_minutes or _LONGEST_PAUSE_MINUTES)

    amounts = {name: found[f"amount {name}"].astype(np.float32) for name in schema.amounts}
    context = {
        name: found[f"context {name}"].fillna("").astype("category") for name in schema.context
    }
    dropped = {**table.dropped, **selection.dropped}
    return Rows(
        user_ids=user_ids,
        item_ids=item_ids,
        table=rows,
        feedback=feedback,
        read={"rows": total + table.dropped.total(), "users": users, "items": items},
        dropped={reason: count for reason, count in dropped.items() if count},
        duplicates=len(found) - found["content"].nunique(),
        context=pd.DataFrame(context) if context else None,
        empty_days=empty_days,
        amounts=pd.DataFrame(amounts) if amounts else None,
    )


def _count_ids(table: InputTable, schema: RowSchema) -> tuple[int, int, int]:
    """Count the rows, the users and the items. Refuse a row whose user or item is not an id."""
    ((rows, users, items, rows_with_ids),) = table.query(
        "SELECT count(*), count(DISTINCT u), count(DISTINCT i), least(count(u), count(i)) "
        f"FROM (SELECT {table.value(schema.user)} AS u, {table.value(schema.item)} AS i FROM body)"
    )
    if rows_with_ids < rows:
        table.check(schema.user)
        table.check(schema.item)
    return rows, users, items


class _Selection:
    """The rows of a table for which the SQL `where` holds, and why the others are left out."""

    def __init__(self, table: InputTable, rows: int) -> None:
        self._table = table
        self.where = "true"
        self.rows = rows
        self.dropped: dict[str, int] = {}

    def keep(self, reason: str, condition: str) -> None:
        self.where = f"{self.where} AND {condition}"
        kept = self._table.count(self.where)
        self.dropped[reason] = self.rows - kept
        self.rows = kept

    def keep_some_ids(self, reason: str, column: Value, most: int, commonest: bool) -> None:
        """Keep the rows of `most` ids: the commonest, or else a sample by their hash."""
        value = self._table.value(column)
        order = "count(*) DESC, md5(id::VARCHAR)" if commonest else "md5(id::VARCHAR)"
        self._table.query(
            f'CREATE TABLE "{reason}" AS SELECT id FROM (SELECT {value} AS id FROM body '
            f"WHERE {self.where}) GROUP BY id ORDER BY {order} LIMIT {most}"
        )
        self.keep(reason, f'{value} IN (FROM "{reason}")')


def _select(
    table: InputTable, schema: RowSchema, limits: SizeLimits, among: Rows | None, total: int
) -> _Selection:
    selection = _Selection(table, total)
    if schema.time and schema.time.kind.optional:
        selection.keep("no timestamp", f"{table.text(schema.time.name)} <> ''")
    if among is not None:
        selection.keep("other users", table.is_among(schema.user, among.user_ids))
        selection.keep("other items", table.is_among(schema.item, among.item_ids))
    if limits.max_users:
        selection.keep_some_ids(
            "beyond --max-users", schema.user, limits.max_users, commonest=False
        )
    if limits.max_items:
        selection.keep_some_ids("beyond --max-items", schema.item, limits.max_items, commonest=True)
    if selection.rows > MAX_ROWS:
        raise InputError(
            f"the log has {selection.rows:,} rows, and the limit is {MAX_ROWS:,}. {_SIZE_HINT}"
        )
    return selection


def _parse(
    table: InputTable, schema: RowSchema, where: str
) -> tuple[pd.DataFrame, NDArray[np.bool_]]:
    """Return the schema's columns and the (R, F) feedback, both in the order of the files.

    The frame also has each row's hash as `content`, and its place in the files as `at`.
    """
    roles = {
        "user": schema.user,
        "item": schema.item,
        "time": schema.time,
        "day": schema.day,
        "session": schema.session,
        "request": schema.request,
        "propensity": schema.propensity,
    }
    columns = {role: column for role, column in roles.items() if column}
    columns |= {f"context {name}": column for name, column in schema.context.items()}
    columns |= {f"amount {name}": column for name, column in schema.amounts.items()}
    behaviours = {f"behaviour {name}": column for name, column in schema.behaviours.items()}
    found = table.frame(columns, where, content="content", at="ordinal")
    feedback = table.frame(behaviours, where, at="ordinal")
    # A filter may change the order of the rows, and differently in each query.
    found = found.sort_values("at", ignore_index=True)
    feedback = feedback.sort_values("at", ignore_index=True)
    return found, feedback.drop(columns="at").to_numpy(bool)


def _index_ids(values: pd.Series, as_text: bool) -> tuple[np.ndarray, pd.Index]:
    """Return each row's index into the sorted ids, and those ids, as integers if that is lossless.

    Text is sorted by length first, so that digits fall in the same order as text or as numbers.
    """
    codes, ids = pd.factorize(values)
    if ids.dtype.kind == "i":
        order = ids.argsort()
    else:
        order = np.lexsort([ids.argsort().argsort(), np.array(ids.str.len())])
        if not as_text and ids.str.fullmatch(r"0|-?[1-9][0-9]{0,19}").all():
            numbers = pd.Index([*map(int, ids)])
            ids = numbers if numbers.dtype.kind in "iu" else ids
    return order.argsort().astype(np.int32)[codes], ids[order]


def _as_in(ids: pd.Index, known: pd.Index) -> pd.Index:
    """Give ids the type that they have in `known`. One file may hold 7 as text and another not."""
    return known[known.astype(str).get_indexer(ids.astype(str))]


def _all_days(table: InputTable, time: Column, schema: RowSchema) -> pd.Series:
    """Return the days of the whole table, without loading its rows."""
    # Every time zone's day begins on a quarter of an hour.
    quarter = f"{table.value(time)} // {_QUARTER_HOUR_MS} * {_QUARTER_HOUR_MS}"
    value = table.value(schema.day) if schema.day else quarter
    found = table.query(f"SELECT DISTINCT v FROM (SELECT {value} AS v FROM body) WHERE v NOTNULL")
    values = pd.Series([distinct for (distinct,) in found])
    return values if schema.day else _days(values, schema.time_zone)


def _days(times: pd.Series, time_zone: str) -> pd.Series:
    local = pd.to_datetime(times, unit="ms", utc=True).dt.tz_convert(time_zone).dt.tz_localize(None)
    return local.dt.as_unit("ms").astype(np.int64) // DAY_MS


def _with_sessions(rows: pd.DataFrame, idle_minutes: float) -> pd.DataFrame:
    """Number the sessions, and give all of a session's rows the day on which it began."""
    keys = [name for name in ("user", "session") if name in rows]
    ordered = rows[[*keys, "time", "day"]].sort_values([*keys, "time"])
    begins = ordered["time"].diff() > idle_minutes * 60_000
    for key in keys:
        begins |= ordered[key].diff().ne(0)
    sessions = begins.cumsum()
    return rows.assign(session=sessions, day=ordered["day"].groupby(sessions).transform("first"))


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
