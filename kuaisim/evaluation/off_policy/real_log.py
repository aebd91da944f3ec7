"""Weighing the rows of a real log by a target policy."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.data.history import Histories
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.settings import TaskSettings
from kuaisim.evaluation.evaluate import evaluation_env
from kuaisim.evaluation.off_policy.collected_log import check_estimable
from kuaisim.evaluation.off_policy.logged_rows import MAX_POSITIONS, LoggedRows, rewards_of
from kuaisim.evaluation.off_policy.weighted_log import Array, Slots, Target, WeightedLog
from kuaisim.policies.base import Policy, Situation
from kuaisim.policies.baselines import FittedBaseline, SharedRanking
from kuaisim.policies.registry import BASELINE_NAMES, BASELINES
from kuaisim.policies.resolve import PolicyLike, resolve
from kuaisim.ranking.candidate_table import read_candidates
from kuaisim.simulator.catalogue import PRIOR_ROWS, Catalogue, LogIndex
from kuaisim.simulator.observation import PADDING, USER, observations_before
from kuaisim.simulator.simulator import Simulator

_GROUP = 8192


class Lists(NamedTuple):
    items: Array
    """(L, K) indices into the log's items. N is any other item, and -1 ends a short list."""
    of_row: Array
    """(R,) the list of each row."""

    def reach(self, slots: Array | None) -> Array:
        """Return (R,) booleans that say whether each row's list has an item for its slot."""
        return np.asarray(self.items[self.of_row, 0 if slots is None else slots] != PADDING)


class _Translation(NamedTuple):
    """Between the log's indices and those of a policy that has a catalogue of its own."""

    users: Tensor
    """The policy's index of each of the log's users, or -1."""
    items: Tensor
    """Likewise, of each of the log's items."""
    behaviours: list[int]
    """The log's column for each of the policy's behaviours, or -1."""
    items_back: Tensor
    """The log's index of each of the policy's items, then of "any other item", then of padding."""


def lists_of(policy: Policy, rows: LoggedRows, size: int, env: TaskEnv | None) -> Lists:
    """Ask once for each user and history. A history is the user's earlier rows in the log.

    `env` holds the settings of a policy that is made from a simulator.
    """
    catalogue = policy.catalogue
    translation = _translation(catalogue, rows)
    candidates = None
    if isinstance(catalogue, Catalogue):
        trained_with = policy.origin.get("env", {}).get("candidates")
        candidates = read_candidates(trained_with, catalogue, policy.slate_size or size).candidates

    histories, lengths = _histories(rows, translation)
    users = rows.table["user"].to_numpy(np.int64)
    if rows.log.anonymous and policy.is_repeatable:  # All the users without a history are alike.
        users = users * (lengths > 0)
    of_row, distinct = pd.factorize(users * (len(histories) + 1) + lengths)
    distinct_users, distinct_lengths = map(torch.tensor, np.divmod(distinct, len(histories) + 1))
    groups = zip(distinct_users.split(_GROUP), distinct_lengths.split(_GROUP), strict=True)
    start = None
    if "time" in rows.table:
        start = pd.Timestamp(int(rows.table["time"].min()), unit="ms", tz="UTC")
    lists = []
    for group, their_lengths in groups:
        batch = observations_before(histories, group, their_lengths)
        batch[:, USER] = translation.users[group]
        slates = policy.slates(
            Situation(batch, torch.arange(len(batch)), size, candidates, env, start)
        )
        lists.append(translation.items_back[slates].int())
    return Lists(torch.cat(lists).numpy(), of_row)


def _translation(catalogue: LogIndex, rows: LoggedRows) -> _Translation:
    index, names = rows.index, rows.index.behaviours.names
    if catalogue is index:
        users, items = torch.arange(index.n_users), torch.arange(index.n_items)
        back = items
    else:
        if catalogue.behaviours.primary not in names:
            raise InputError(
                f"the policy reads the behaviour {catalogue.behaviours.primary}, and the log has "
                f"only {', '.join(names)}. Give it that name in the log's description."
            )
        items = catalogue.item_indices(index.item_ids)
        if (items < 0).all():
            raise InputError(
                "the policy knows none of the log's items. Its ids look like "
                f"{catalogue.item_ids[0]}."
            )
        users = torch.full((index.n_users,), -1)
        if not rows.log.anonymous:
            users = catalogue.user_indices(index.user_ids)
        back = index.item_indices(catalogue.item_ids)
        back = back.where(back >= 0, index.n_items)
    back = torch.cat([back, torch.tensor([index.n_items, PADDING])])
    columns = [names.index(name) if name in names else -1 for name in catalogue.behaviours.names]
    return _Translation(users, items, columns, back)


def _histories(rows: LoggedRows, translation: _Translation) -> tuple[Histories, Array]:
    """Return the log in the policy's items, and how many of its user's rows precede each row."""
    past = rows.log.rows.table
    users, items = past["user"].to_numpy(np.int64), translation.items.numpy()[past["item"]]
    known = ((items >= 0) & rows.shows_history).nonzero()[0]
    past_times, times = _times(rows)
    span = int(max(past_times.max(), times.max())) + 1
    keys = (users * span + past_times)[known]
    order = keys.argsort(kind="stable")
    keys, order = keys[order], known[order]
    feedback = np.pad(rows.log.rows.feedback[order], ((0, 0), (0, 1)))[:, translation.behaviours]
    columns = map(torch.tensor, (users[order], items[order], feedback))
    histories = Histories(rows.index.n_users, *columns)
    asking = rows.table["user"].to_numpy(np.int64)
    return histories, keys.searchsorted(asking * span + times) - histories.starts.numpy()[asking]


def _times(rows: LoggedRows) -> tuple[Array, Array]:
    """Rank the times of the log's rows, and of the requests that are estimated."""
    past, table = rows.log.rows.table, rows.table
    clock = "time" if rows.is_random_log or "time" in past else "order"
    if clock not in past or clock not in table:
        # A random log comes after the whole log. Otherwise no row is known to be earlier.
        return np.zeros(len(past), np.int64), np.full(len(table), int(rows.is_random_log))
    times = table[clock]
    if "request" in table:  # A request's own rows are not in its history.
        times = times.groupby([table["user"], table["request"]]).transform("min")
    distinct = np.unique(past[clock])
    return distinct.searchsorted(past[clock]), distinct.searchsorted(times)


_RANKINGS = [
    name
    for name, kind in BASELINES["session"].policies.items()
    if issubclass(kind, SharedRanking | FittedBaseline)
]


def weigh_real_log(
    policy: Policy | None,
    rows: LoggedRows,
    simulator: Simulator | None,
    reward_weights: dict[str, float] | None,
    slate_size: int | None,
    slots: Slots | None,
) -> tuple[WeightedLog, list[str]]:
    """Return the rows weighted for the `target_policy`, and notes on how they were chosen."""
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
            settings["history"] = "logged" if rows.shows_history else "none"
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


def target_policy(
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
