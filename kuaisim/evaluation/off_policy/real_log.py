"""Weighing the rows of a real log by a target policy."""

from typing import Any

import numpy as np
import pandas as pd

from kuaisim.core.errors import InputError
from kuaisim.envs.settings import TaskSettings
from kuaisim.evaluation.evaluate import evaluation_env
from kuaisim.evaluation.off_policy.collected_log import check_estimable
from kuaisim.evaluation.off_policy.logged_rows import MAX_POSITIONS, LoggedRows, rewards_of
from kuaisim.evaluation.off_policy.target_lists import lists_of
from kuaisim.evaluation.off_policy.weighted_log import Array, Slots, Target, WeightedLog
from kuaisim.policies.base import Policy
from kuaisim.policies.baselines import BASELINE_NAMES, BASELINES, SharedRanking
from kuaisim.policies.resolve import PolicyLike, resolve
from kuaisim.simulator.catalogue import PRIOR_ROWS
from kuaisim.simulator.simulator import Simulator

_RANKINGS = [
    name for name, kind in BASELINES["session"].policies.items() if issubclass(kind, SharedRanking)
]


def weigh_real_log(
    given: PolicyLike,
    rows: LoggedRows,
    simulator: Simulator | None,
    reward_weights: dict[str, float] | None,
    slate_size: int | None,
    slots: Slots | None,
) -> tuple[WeightedLog, list[str]]:
    """Return the weighted rows, and notes on how they were chosen."""
    policy = _policy(given, rows, simulator, reward_weights)
    size = _slate_size(policy, rows, slate_size)
    has_slots = "slot" in rows.table
    if has_slots:
        rows = rows.kept(rows.table["slot"].to_numpy() < size, f"are beyond position {size}.")
    if slots:
        rows = rows.in_slates(size)
    width = size if slots else 1

    def column(name: str) -> Array:
        return rows.table[name].to_numpy()

    def uniform_propensities() -> Array:
        used_up = column("slot").astype(int) if slots == "sequential" else 0
        return np.broadcast_to(1 / (rows.n_items - used_up), len(rows.table))

    if policy is None:
        target = Target.uniform(uniform_propensities())
    else:
        env = None
        if simulator is not None and policy.catalogue is simulator.catalogue and not policy.origin:
            settings: dict[str, Any] = {"reward_weights": reward_weights, "slate_size": size}
            env = evaluation_env(policy, simulator, "session", users=2, **settings).env
        lists = lists_of(policy, rows, size, env)
        reached = lists.reach(column("slot") if has_slots else None)
        listed = reached.reshape(-1, width).all(1).repeat(width)
        rows = rows.kept(listed, "have a user or a position for which the policy lists no item.")
        slot = column("slot") if has_slots else None
        target = Target.of_lists(lists.items, lists.of_row[listed], column("item"), slot)

    first = None
    if slots and "session" in rows.table:
        first = np.diff(column("session")[::width], prepend=-1) != 0
    log = WeightedLog.of_rows(
        target,
        items=column("item"),
        rewards=column("reward"),
        propensities=uniform_propensities() if rows.is_uniform else column("propensity"),
        positions=column("slot") if has_slots else None,
        users=column("user")[::width],
        n_items=rows.index.n_items,
        slots=slots,
        first=first,
    )
    notes = [*rows.notes, *([] if policy is None else _policy_notes(policy, rows, size))]
    if rows.log.anonymous:
        notes.append("Without user ids, the intervals may be too narrow.")
    return log, notes


def _policy(
    given: PolicyLike,
    rows: LoggedRows,
    simulator: Simulator | None,
    reward_weights: dict[str, float] | None,
) -> Policy | None:
    """Return None for `random`, which is uniform over the log's items and needs no lists."""
    if isinstance(given, str) and given in BASELINE_NAMES:
        if given == "random":
            return None
        if given not in _RANKINGS:
            raise InputError(
                f"{given} needs simulated users to act, so a real log cannot value it. These can "
                f"be estimated: random, {', '.join(_RANKINGS)}."
            )
        if simulator is None:
            given = _ranking_from_log(given, rows, reward_weights)
    policy = resolve(given, simulator, "session", log=rows.index)
    check_estimable(policy)
    if policy.needs_user_ids and rows.log.anonymous:
        raise InputError("the log has no user ids, so the table may have only item_id and score.")
    return policy


def _ranking_from_log(
    name: str, rows: LoggedRows, reward_weights: dict[str, float] | None
) -> pd.DataFrame:
    """Without a simulator, a baseline's scores come from the log's own rows."""
    log, scores = rows.log, rows.index.item_counts.numpy()
    if name == "best_rate" and rows.is_random_log:
        rewards = rewards_of(log, log.rows, reward_weights)
        sums = np.bincount(log.rows.table["item"], rewards) + PRIOR_ROWS * rewards.mean()
        scores = sums / (scores + PRIOR_ROWS)
    elif name != "popular":
        raise InputError(
            f"{name} is made from rewards, and must not be valued on those same rows. Give "
            "--simulator, fitted to other or earlier rows."
        )
    return pd.DataFrame({"item_id": rows.index.item_ids, "score": scores})


def _slate_size(policy: Policy | None, rows: LoggedRows, given: int | None) -> int:
    limits = [rows.index.n_items]
    own = None if policy is None else policy.slate_size
    if "slot" in rows.table:
        limits += [given or MAX_POSITIONS, MAX_POSITIONS, int(rows.table["slot"].max()) + 1]
    else:
        limits.append(given or own or TaskSettings().slate_size)
    if policy is not None:
        limits.append(policy.catalogue.n_items)
        if own and policy.action_kind == "slate":
            limits.append(own)
    return min(limits)


def _policy_notes(policy: Policy, rows: LoggedRows, size: int) -> list[str]:
    notes = [
        "If the policy was trained on any of these rows, its estimate is too high, and kuaisim "
        "cannot tell. --since leaves out the days that it was trained on."
    ]
    if "slot" not in rows.table:
        notes.append(
            f"The log has no positions, so each of the policy's first {size} counts alike."
        )
    if policy.catalogue is rows.index and rows.shows_history and not rows.log.anonymous:
        notes.append(
            "The items of a user's last rows go to the end of their ranking, as in the simulator, "
            "unless a function reads the history. env.history=none values the ranking as it is."
        )
    return notes + policy.notes()
