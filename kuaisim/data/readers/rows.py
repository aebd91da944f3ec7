"""The steps that all readers share: subsample the rows, parse them and count what is dropped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import Field

from kuaisim.core.errors import InputError
from kuaisim.core.settings import Settings
from kuaisim.data.dataset import Rows
from kuaisim.data.empty_days import DayRanges, empty_ranges
from kuaisim.data.files.sources import Source
from kuaisim.data.files.table import Column, InputTable, Value

MAX_ROWS = 100_000_000
MAX_WHOLE_BYTES = 10 * 10**9
_SIZE_HINT = "Cut it to size with --max-users, and --max-items if need be."
DAY_MS = 86_400_000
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
    """Says which columns hold what. Without `day`, the day is that of `time` in `time_zone`."""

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


def read_rows(
    table: InputTable, schema: RowSchema, limits: SizeLimits, among: Rows | None = None
) -> Rows:
    """Read a table's rows. If `among` is given, keep only the rows of its users and items."""
    user, item = table.value(schema.user), table.value(schema.item)
    ((total, users, items, with_ids),) = table.query(
        f"SELECT count(*), count(DISTINCT u), count(DISTINCT i), least(count(u), count(i)) "
        f"FROM (SELECT {user} AS u, {item} AS i FROM body)"
    )
    check_has_rows(table)
    if with_ids < total:
        table.check(schema.user)
        table.check(schema.item)
    where, left, dropped = "true", total, dict(table.dropped)
    lines = total + table.dropped.total()

    def keep(reason: str, condition: str) -> None:
        nonlocal where, left
        where = f"{where} AND {condition}"
        kept = table.count(where)
        dropped[reason], left = left - kept, kept

    def keep_first(reason: str, value: str, order: str, most: int) -> None:
        table.query(
            f'CREATE TABLE "{reason}" AS SELECT id FROM (SELECT {value} AS id FROM body '
            f"WHERE {where}) GROUP BY id ORDER BY {order} md5(id::VARCHAR) LIMIT {most}"
        )
        keep(reason, f'{value} IN (FROM "{reason}")')

    if schema.time and schema.time.kind.optional:
        keep("no timestamp", f"{table.text(schema.time.name)} <> ''")
    if among is not None:
        keep("other users", is_among(table, user, among.user_ids))
        keep("other items", is_among(table, item, among.item_ids))
    if limits.max_users:
        keep_first("beyond --max-users", user, "", limits.max_users)
    if limits.max_items:
        keep_first("beyond --max-items", item, "count(*) DESC,", limits.max_items)
    if left > MAX_ROWS:
        raise InputError(f"the log has {left:,} rows, and the limit is {MAX_ROWS:,}. {_SIZE_HINT}")

    columns = {"user": schema.user, "item": schema.item, "time": schema.time, "day": schema.day}
    columns |= {
        "session": schema.session,
        "request": schema.request,
        "propensity": schema.propensity,
    }
    columns |= {f"context {name}": it for name, it in schema.context.items()}
    columns |= {f"amount {name}": it for name, it in schema.amounts.items()}
    found = table.frame(
        {k: v for k, v in columns.items() if v}, where, content="content", at="ordinal"
    )
    # A filter may change the order of the rows, and differently in each query.
    feedback = table.frame(
        {f"b{n}": c for n, c in enumerate(schema.behaviours.values())}, where, at="ordinal"
    )
    found, feedback = (part.sort_values("at", ignore_index=True) for part in (found, feedback))
    codes, user_ids = index_ids(found.pop("user"), schema.user.name in table.typed_as_text)
    item_codes, item_ids = index_ids(found.pop("item"), schema.item.name in table.typed_as_text)
    if among is not None:
        user_ids, item_ids = _as_in(user_ids, among.user_ids), _as_in(item_ids, among.item_ids)
    rows = pd.DataFrame({"user": codes, "item": item_codes})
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
    for name in {"session", "request"} & {*found}:
        rows[name] = pd.factorize(found.pop(name))[0]
    if schema.time and (schema.idle_minutes or schema.session):
        rows = _with_sessions(rows, schema.idle_minutes or _LONGEST_PAUSE_MINUTES)
    amounts = {name: found[f"amount {name}"].astype(np.float32) for name in schema.amounts}
    context = {it: found[f"context {it}"].fillna("").astype("category") for it in schema.context}
    return Rows(
        user_ids=user_ids,
        item_ids=item_ids,
        table=rows,
        feedback=feedback.drop(columns="at").to_numpy(bool),
        read={"rows": lines, "users": users, "items": items},
        dropped={reason: count for reason, count in dropped.items() if count},
        duplicates=len(found) - found["content"].nunique(),
        context=pd.DataFrame(context) if context else None,
        empty_days=empty_days,
        amounts=pd.DataFrame(amounts) if amounts else None,
    )


def check_has_rows(table: InputTable) -> None:
    if table.query("FROM body LIMIT 1"):
        return
    if reasons := sorted((+table.dropped).keys() - {"empty"}):
        raise InputError(f"every row of {table.origin} is dropped: {', '.join(reasons)}.")
    raise InputError(f"{table.origin} has a header but no rows. Download or export it again.")


def is_among(table: InputTable, value: str, ids: pd.Index) -> str:
    name = f"ids_{id(ids)}"
    table.register(name, pd.DataFrame({"id": ids.astype(str)}))
    return f"{value}::VARCHAR IN (FROM {name})"


def index_ids(values: pd.Series, as_text: bool) -> tuple[np.ndarray, pd.Index]:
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
    values = pd.Series([it for (it,) in found])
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


def csv_files(folder: Path, pattern: str) -> list[Path]:
    return without_gzip_copies([*folder.glob(f"{pattern}.csv"), *folder.glob(f"{pattern}.csv.gz")])


def without_gzip_copies(paths: list[Path]) -> list[Path]:
    """Drop x.gz if x is there too. `gunzip --keep` leaves both, which would double the rows."""
    return sorted({*paths} - {Path(f"{path}.gz") for path in paths})


def single_file(folder: Path, pattern: str) -> Path:
    paths = csv_files(folder, pattern)
    if not paths:
        raise InputError(f"{folder} has no {pattern}.csv. Unpack the whole archive there.")
    if len(paths) > 1:
        raise InputError(
            f"{folder} has both {paths[0].name} and {paths[1].name}. "
            "Keep each release in a folder of its own."
        )
    return paths[0]


def is_hidden(inside: Path) -> bool:
    """Match macOS's `._log.csv` and `__MACOSX/`, Spark's `_temporary/` and Excel's `~$log.csv`."""
    return any(part.startswith((".", "_", "~$")) for part in inside.parts)
