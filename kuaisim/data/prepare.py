"""Turning a `RawLog` into a `Dataset` by filtering, indexing and sorting its rows."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

import duckdb
import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from kuaisim.core.errors import InputError
from kuaisim.data.attributes import Attributes
from kuaisim.data.contexts import Contexts
from kuaisim.data.dataset import (
    Dataset,
    DayRanges,
    RawLog,
    Rows,
    SplitKind,
    empty_day_notes,
    with_default_split,
)
from kuaisim.data.files.table import hide_progress_bar
from kuaisim.data.history import Histories
from kuaisim.data.items import among

MIN_INTERACTIONS = 5
MAX_ITEMS = 2_000_000
_UNTIMED = (
    "The log has no timestamps. So it has no sessions and no return model, and the retention task "
    "needs a return rule of your own. Each user's rows are taken in an arbitrary order."
)
"""A simulator stores this note, so a change to it would change the checksum of a new fit."""
_IN_FILE_ORDER = _UNTIMED.replace("an arbitrary order", "the order of the files")


def prepare(
    log: RawLog, min_interactions: int = MIN_INTERACTIONS, split: SplitKind | None = None
) -> Dataset:
    """Keep the k-core: the users and items with at least `min_interactions` rows among them."""
    table = log.rows.table
    kept = _kept_rows(log, min_interactions)
    user_ids = log.rows.user_ids[np.bincount(table["user"].to_numpy()[kept]).nonzero()[0]]
    item_ids = log.rows.item_ids[np.bincount(table["item"].to_numpy()[kept]).nonzero()[0]]
    if len(item_ids) > MAX_ITEMS:
        raise InputError(
            f"{log.name} has {len(item_ids):,} items after the filter, and the limit is "
            f"{MAX_ITEMS:,}. Use --max-items, or raise --min-interactions."
        )
    timed = "time" in table
    if split == "days" and not timed:
        raise InputError(f"{log.name} has no timestamps, so no days. Use --split last_share.")
    contexts = Contexts() if log.rows.context is None else Contexts.of(log.rows.context.iloc[kept])
    empty_days = _empty_days_within(log.rows, kept)
    notes = [*log.notes, *log.fit_notes, *_absent_behaviour_notes(log)]
    notes += empty_day_notes(empty_days)
    if not timed:
        notes.append(_IN_FILE_ORDER if "order" in table else _UNTIMED)
    item_attributes = Attributes.encode(log.item_features.reindex(item_ids))
    new_items = log.new_items and log.new_items.without(item_ids)
    if new_items is not None:
        notes.append(f"The simulator gets {len(new_items.ids):,} new item(s), without rows.")
        notes += new_items.notes(item_attributes)
    dataset = Dataset(
        name=log.name,
        behaviours=log.behaviours,
        user_ids=user_ids,
        item_ids=item_ids,
        user_attributes=Attributes.encode(log.user_features.reindex(user_ids)),
        item_attributes=item_attributes,
        item_titles=titles_of(log, item_ids),
        item_content=among(log.item_content, item_ids),
        item_layout=log.item_layout,
        new_items=new_items,
        timed=timed,
        split=split or (log.split if timed else "last_share"),
        notes=tuple(notes),
        contexts=contexts,
        randomised=log.randomised,
        random_rates=log.random_rates,
        partial=log.partial,
        empty_days=empty_days,
        amounts=() if log.rows.amounts is None else tuple(log.rows.amounts.columns),
        whole_sessions=timed and "session" in table and not log.partial,
        positives_only=log.shape == "positives",
        anonymous=log.anonymous,
        **_sorted(log.rows, user_ids, item_ids, contexts),
    )
    check_learnable(dataset, "row")
    if split is None and dataset.split == "days":
        dataset = with_default_split(dataset)
    if log.unbiased is None:
        return dataset
    rows = _sorted(log.unbiased, user_ids, item_ids, contexts)
    if log.randomised and not len(rows["rows"]):
        raise _no_random_rows(log.unbiased, dataset, min_interactions)
    return replace(dataset, unbiased=replace(dataset, timed="time" in log.unbiased.table, **rows))


def passing_filter(rows: Rows, dataset: Dataset) -> NDArray[np.bool_]:
    """Return (R, 2): whether the data set has each row's user, and whether it has its item."""
    users = rows.user_ids.isin(dataset.user_ids)[rows.table["user"]]
    return np.stack([users, rows.item_ids.isin(dataset.item_ids)[rows.table["item"]]], 1)


def check_learnable(dataset: Dataset, rows: str) -> None:
    """Refuse a primary behaviour that never varies. The message calls a row `rows`."""
    labels = dataset.rows.feedback[:, dataset.behaviours.primary_index]
    if (labels.all() or not labels.any()) and not dataset.positives_only:
        cause = "it is a log of positives only" if labels.any() else "there is nothing to learn"
        other = "say `rows: positives`" if labels.any() else "choose other `behaviours`"
        raise InputError(
            f"{dataset.behaviours.primary} is {int(labels.any())} in every {rows} of "
            f"{dataset.name}, so {cause}. Give a log of all items shown, with and without a "
            f"response, or {other} in a YAML description."
        )


def k_core(users: NDArray[Any], items: NDArray[Any], k: int) -> NDArray[np.intp]:
    """Drop users and items with fewer than `k` rows, repeatedly, and return the rows left."""
    rows = np.arange(len(users))
    while True:
        enough = (np.bincount(users) >= k)[users] & (np.bincount(items) >= k)[items]
        if enough.all():
            return rows
        rows, users, items = rows[enough], users[enough], items[enough]


def titles_of(log: RawLog, item_ids: pd.Index) -> pd.Index | None:
    if log.item_titles is None:
        return None
    titles = log.item_titles.reindex(item_ids).fillna("").tolist()
    return pd.Index(titles) if any(titles) else None


def _absent_behaviour_notes(log: RawLog) -> list[str]:
    happened = zip(log.behaviours.names, log.rows.feedback.T, strict=True)
    absent = ", ".join(name for name, labels in happened if not labels.any())
    if not absent:
        return []
    return [f"No row has {absent}. If some should, check the column or the condition."]


def _empty_days_within(rows: Rows, kept: NDArray[np.intp]) -> DayRanges:
    if not rows.empty_days:
        return ()
    days = rows.table["day"].to_numpy()[kept]
    first, last = days.min(), days.max()
    return tuple(run for run in rows.empty_days if first < run[0] < last)


def _no_random_rows(random: Rows, dataset: Dataset, minimum: int) -> InputError:
    """Explain why none of the random log's rows is left."""
    passing = passing_filter(random, dataset)
    if random.context is not None and passing.all(1).any():
        example = random.context[passing.all(1)].iloc[0].to_dict()
        return InputError(
            f"the random log has no context in common with the log. It has such as {example}, "
            f"and the log's commonest is {dataset.contexts.commonest}. Write the values alike in "
            "both, or remove those columns from the random log."
        )
    has_user, has_item = (column.any() for column in passing.T)
    if not has_item:
        what = "item"
    elif not has_user:
        what = "user"
    else:
        what = "row with a user and an item"
    return InputError(
        f"the random log has no {what} in common with the log once users and items with fewer "
        f"than {minimum} interactions are dropped. Lower --min-interactions, or leave out the "
        "random log."
    )


def _kept_rows(log: RawLog, minimum: int) -> NDArray[np.intp]:
    users, items = log.rows.table["user"].to_numpy(), log.rows.table["item"].to_numpy()
    if log.anonymous:
        users = items  # Such "users" have few rows, so only the items are filtered.
    kept = k_core(users, items, minimum)
    if not len(kept):
        limits = range(1, min(minimum, len(users) + 1))
        highest = bisect_left(limits, True, key=lambda limit: not len(k_core(users, items, limit)))
        raise InputError(
            f"no rows of {log.name} are left once users and items with fewer than {minimum} "
            f"interactions are dropped. Use --min-interactions {highest} or lower."
        )
    return kept


def _sorted(
    rows: Rows, user_ids: pd.Index, item_ids: pd.Index, contexts: Contexts
) -> dict[str, Any]:
    """Return the row fields of a `Dataset`, sorted, for the rows of these users and items."""
    table = rows.table
    users = user_ids.get_indexer(rows.user_ids)[table["user"]]
    items = item_ids.get_indexer(rows.item_ids)[table["item"]]
    days = table["day"].to_numpy(np.int64) if "time" in table else np.zeros(len(table), np.int64)
    if "time" in table:
        times = table["time"].to_numpy(np.int64)
    elif "order" in table:
        times = table["order"].to_numpy(np.int64)
    else:  # A hash of the user and the item gives an order that is arbitrary, but repeatable.
        times = (pd.util.hash_array(users * len(item_ids) + items) >> 24).astype(np.int64)
    codes = contexts.encode(table[[]] if rows.context is None else rows.context).numpy()
    amounts = np.zeros((len(table), 0)) if rows.amounts is None else rows.amounts.to_numpy()

    # Ties in time are broken by content, so the order of the file does not affect the result.
    content = [*np.packbits(rows.feedback, axis=1).T, *codes.T, *amounts.T]
    if "propensity" in table:
        content.append(table["propensity"].to_numpy())
    order = _order_by(users, times, items, days, *content)
    is_known = (users >= 0) & (items >= 0) & (codes >= 0).all(1)
    order = order[is_known[order]]

    def ordered(values: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(values[order]).contiguous()

    histories = Histories(
        n_users=len(user_ids),
        users=ordered(users),
        items=ordered(items),
        feedback=ordered(rows.feedback),
        contexts=ordered(codes) if contexts.values else None,
        amounts=ordered(amounts) if amounts.size else None,
    )
    day = ordered(days)
    return {
        "rows": histories,
        "request_keys": ordered(table["request"].to_numpy()) if "request" in table else None,
        "propensities": ordered(table["propensity"].to_numpy()) if "propensity" in table else None,
        "times": ordered(times),
        "days": day,
        "session_keys": ordered(table["session"].to_numpy()) if "session" in table else day,
    }


def _order_by(*keys: NDArray[Any]) -> NDArray[Any]:
    """Like NumPy's `lexsort`, but the first key is the primary one. It is three times as fast."""
    columns = {f"key{index}": key for index, key in enumerate(keys)}
    frame = pd.DataFrame({**columns, "place": np.arange(len(keys[0]))}, copy=False)
    # Without this setting, a long query can ignore Ctrl-C.
    with duckdb.connect(config={"scheduler_process_partial": True}) as database:
        hide_progress_bar(database)
        ordered = database.from_df(frame).order(", ".join(columns)).select("place")
        return np.asarray(ordered.fetchnumpy()["place"])
