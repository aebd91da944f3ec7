"""Weighing the rows of a real log by a target policy."""

import numpy as np
import pandas as pd

from kuaisim.envs.settings import TaskSettings
from kuaisim.evaluation.off_policy.logged_rows import MAX_POSITIONS, LoggedRows
from kuaisim.evaluation.off_policy.target_lists import Target, is_listed, lists_of
from kuaisim.evaluation.off_policy.weighted_log import (
    Array,
    Slots,
    WeightedLog,
    listed_propensities,
)
from kuaisim.policies.ranker_function import FunctionRanker
from kuaisim.policies.trained import Policy


def weigh_real_log(
    target: Target, rows: LoggedRows, slate_size: int | None, slots: Slots | None
) -> tuple[WeightedLog, list[str]]:
    """Return the weighted rows, and notes on how they were chosen."""
    size = slate_size_of(target, rows, slate_size)
    if has_slots := "slot" in rows.table:
        rows = rows.kept(rows.table["slot"].to_numpy() < size, f"are beyond position {size}.")
    if slots:
        rows = rows.in_slates(size)
    table, width = rows.table, size if slots else 1
    slot = table["slot"].to_numpy() if has_slots else None
    left = rows.n_items - (table["slot"].to_numpy(int) if slots == "sequential" else 0)
    if target is None:
        propensities, drawn = np.asarray(1 / left), np.zeros((len(table), 0), np.int32)
    else:
        lists = lists_of(target, rows, size)
        listed = is_listed(lists, slot).reshape(-1, width).all(1).repeat(width)
        rows = rows.kept(listed, "have a user or a position for which the policy lists no item.")
        table, slot = rows.table, None if slot is None else slot[listed]
        left = left[listed] if isinstance(left, np.ndarray) else left
        items = table["item"].to_numpy()
        propensities, drawn = listed_propensities(lists.items, lists.of_row[listed], items, slot)
    logged = 1 / left if rows.is_uniform else table["propensity"].to_numpy()

    def by_request(values: Array) -> Array:
        return values.reshape(len(table) // width, values.size * width // len(table))

    first, users = None, table["user"].to_numpy()[::width]
    if slots and "session" in table:
        sessions = table["session"].to_numpy()[::width]
        first = np.diff(sessions, prepend=-1) != 0
    log = WeightedLog(
        items=by_request(table["item"].to_numpy()),
        positions=by_request(np.zeros(len(table), np.int8) if slot is None else slot),
        rewards=by_request(table["reward"].to_numpy()),
        ratios=by_request(np.broadcast_to(propensities / logged, len(table))),
        target_items=by_request(drawn),
        users=users,
        first=first,
        n_items=rows.index.n_items,
        slots=slots,
    )
    return log, [*rows.notes, *_notes(target, rows, size, has_slots)]


def slate_size_of(target: Target, rows: LoggedRows, given: int | None) -> int:
    has_slots = "slot" in rows.table
    default = target.slate_size if isinstance(target, Policy) else TaskSettings().slate_size
    limits = [given or (MAX_POSITIONS if has_slots else default), rows.index.n_items]
    if has_slots:
        limits += [MAX_POSITIONS, int(rows.table["slot"].max()) + 1]
    if isinstance(target, Policy) and target.action_kind == "slate":
        limits.append(target.slate_size)
    return min(limits)


def _notes(target: Target, rows: LoggedRows, size: int, has_slots: bool) -> list[str]:
    notes = []
    if target is not None:
        notes.append(
            "If the policy was trained on any of these rows, its estimate is too high, and kuaisim "
            "cannot tell. --since leaves out the days that it was trained on."
        )
        if not has_slots:
            notes.append(
                f"The log has no positions, so each of the policy's first {size} counts alike."
            )
    if isinstance(target, pd.DataFrame) and rows.shows_history and not rows.log.anonymous:
        notes.append(
            "The items of a user's last rows go to the end of their ranking, as in the simulator. "
            "env.history=none values the ranking as it is."
        )
    if isinstance(target, FunctionRanker):
        notes += [it.replace("the simulator", "the log") for it in target.notes()]
    if rows.log.anonymous:
        notes.append("Without user ids, the intervals may be too narrow.")
    return notes
