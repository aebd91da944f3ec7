"""The items that a target policy lists for the requests of a real log."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.data.history import Histories
from kuaisim.evaluation.evaluate import PolicyLike
from kuaisim.evaluation.export import export
from kuaisim.evaluation.off_policy.collected_log import FUSION_REFUSAL
from kuaisim.evaluation.off_policy.logged_rows import LoggedRows, rewards_of
from kuaisim.evaluation.off_policy.weighted_log import Array
from kuaisim.policies.baselines import HEURISTIC_NAMES
from kuaisim.policies.fixed_rankings import FIXED_RANKINGS
from kuaisim.policies.ranker_function import FunctionRanker
from kuaisim.policies.resolve import is_code, is_score_table, load_function
from kuaisim.policies.score_table import read_scores
from kuaisim.policies.trained import Policy, load_policy
from kuaisim.ranking.candidate_table import read_candidates
from kuaisim.ranking.index import catalogue_ranker
from kuaisim.ranking.item_lists import ItemLists, unseen_first
from kuaisim.simulator.catalogue import PRIOR_ROWS
from kuaisim.simulator.observation import HISTORY, ITEMS, PADDING, USER, observations_before
from kuaisim.simulator.simulator import Simulator

_GROUP = 8192
Target = Policy | FunctionRanker | pd.DataFrame | None
"""A table has `score`, `item` and optionally `user`. None is uniform over the log's items."""


class Lists(NamedTuple):
    items: Array
    """(L, K) indices into the log's items. N is any other item, and -1 ends a short list."""
    of_row: Array
    """(R,) the list of each row."""


def resolve_target(
    policy: PolicyLike,
    rows: LoggedRows,
    simulator: Simulator | None,
    reward_weights: dict[str, float] | None,
    slate_size: int,
) -> Target:
    if isinstance(policy, str | os.PathLike):
        name = os.fspath(policy)
        if name in HEURISTIC_NAMES:
            return _heuristic(name, rows, simulator, reward_weights, slate_size)
        if is_score_table(name):
            return read_scores(name, ["item"])
        if is_code(name):
            return FunctionRanker(name, load_function(name), rows.index)
        policy = load_policy(name)
    if isinstance(policy, pd.DataFrame):
        return read_scores(policy, ["item"])
    if not isinstance(policy, Policy):
        raise InputError(
            "on a real log, the policy must be a saved one, a table of scores, a ranker's "
            "package.module:function, or a heuristic baseline's name."
        )
    if policy.action_kind == "fusion":
        raise InputError(FUSION_REFUSAL)
    return policy


def lists_of(target: Policy | FunctionRanker | pd.DataFrame, rows: LoggedRows, size: int) -> Lists:
    if isinstance(target, pd.DataFrame):
        return _of_table(target, rows, size)
    if isinstance(target, Policy):
        return _of_policy(target, rows, size)
    index = rows.index
    own = torch.arange(index.n_items), list(range(len(index.behaviours)))
    return _by_history(lambda it: target.first_known(it, size), rows, *own, by_user=True)


def _heuristic(
    name: str,
    rows: LoggedRows,
    simulator: Simulator | None,
    weights: dict[str, float] | None,
    size: int,
) -> Target:
    if name == "random":
        return None
    if name not in FIXED_RANKINGS:
        raise InputError(
            f"{name} needs simulated users to act, so a real log cannot value it. These can be "
            f"estimated: random, {', '.join(FIXED_RANKINGS)}."
        )
    if simulator is not None:
        size = min(size, simulator.n_items)
        return export(name, simulator, "session", reward_weights=weights, slate_size=size)
    log, counts = rows.log, rows.index.item_counts.numpy()
    if name == "popular":
        return pd.DataFrame({"item": rows.index.item_ids, "score": counts})
    if name == "best_rate" and rows.is_random_log:
        rewards = rewards_of(log, log.rows, weights)
        sums = np.bincount(log.rows.table["item"], rewards) + PRIOR_ROWS * rewards.mean()
        return pd.DataFrame({"item": rows.index.item_ids, "score": sums / (counts + PRIOR_ROWS)})
    raise InputError(
        f"{name} is made from rewards, and must not be valued on those same rows. Give "
        "--simulator, fitted to other or earlier rows."
    )


def _of_table(table: pd.DataFrame, rows: LoggedRows, size: int) -> Lists:
    index, by_user = rows.index, "user" in table
    if by_user and rows.log.anonymous:
        raise InputError("the log has no user ids, so the table may have only item_id and score.")
    items = _looked_up(table["item"], index.item_indices)
    users = _looked_up(table["user"], index.user_indices) if by_user else torch.zeros_like(items)
    if not ((items >= 0) & (users >= 0)).any():
        example = f"item {index.item_ids[0]}" + f" and user {index.user_ids[0]}" * by_user
        raise InputError(f"no row of the scores has ids of the log, such as {example}.")
    items, count = items.where(items >= 0, index.n_items), index.n_users if by_user else 1
    order = torch.tensor(np.lexsort([items.numpy(), -table["score"].to_numpy(), users.numpy()]))
    order = order[(users >= 0)[order] & torch.tensor(table["score"].to_numpy() > -np.inf)[order]]
    lists = ItemLists(users[order], items[order], count)

    def ask(observation: Tensor) -> Tensor:
        ranked = lists.first(observation[:, USER].long() * by_user, HISTORY + size)
        return unseen_first(ranked, observation[:, ITEMS], size)

    return _by_history(ask, rows, torch.arange(index.n_items), [-1], by_user)


def _of_policy(policy: Policy, rows: LoggedRows, size: int) -> Lists:
    index, catalogue, names = rows.index, policy.catalogue, rows.index.behaviours.names
    if (primary := catalogue.behaviours.primary) not in names:
        raise InputError(
            f"the policy reads the behaviour {primary}, and the log has only {', '.join(names)}. "
            "Give it that name in the log's description."
        )
    if ((to_policy := catalogue.item_indices(index.item_ids)) < 0).all():
        raise InputError(
            f"the policy knows none of the log's items. Its ids look like {catalogue.item_ids[0]}."
        )
    to_log, anonymous = index.item_indices(catalogue.item_ids), rows.log.anonymous
    to_log = to_log.where(to_log >= 0, index.n_items)
    users = (
        torch.full((index.n_users,), -1) if anonymous else catalogue.user_indices(index.user_ids)
    )
    trained_with = policy.origin.get("env", {}).get("candidates")
    candidates = read_candidates(trained_with, catalogue, policy.slate_size).candidates
    policy, ranker = policy.restricted(candidates), catalogue_ranker(catalogue, policy.indexed)

    def ask(observation: Tensor) -> Tensor:
        observation[:, USER] = users[observation[:, USER]]
        action = policy.act(observation)
        if policy.action_kind == "hyper":
            action = ranker.forward(action, observation, size, None, candidates)
        return to_log[action[:, :size]]

    columns = [names.index(it) if it in names else -1 for it in catalogue.behaviours.names]
    return _by_history(ask, rows, to_policy, columns, by_user=not anonymous)


def _by_history(
    ask: Callable[[Tensor], Tensor],
    rows: LoggedRows,
    to_policy: Tensor,
    behaviours: list[int],
    by_user: bool,
) -> Lists:
    """Ask once for each user and history. A history is the user's earlier rows in the log.

    `to_policy` maps the log's items to the policy's, and `behaviours` lists the log's column for
    each of the policy's. Both use -1 for none.
    """
    past, table = rows.log.rows.table, rows.table
    items = to_policy.numpy()[past["item"]]
    users, known = past["user"].to_numpy(np.int64), ((items >= 0) & rows.shows_history).nonzero()[0]
    past_times, times = _times(rows)
    span = int(max(past_times.max(), times.max())) + 1
    keys = (users * span + past_times)[known]
    order = keys.argsort(kind="stable")
    keys, order = keys[order], known[order]
    feedback = np.pad(rows.log.rows.feedback[order], ((0, 0), (0, 1)))[:, behaviours]
    columns = (torch.tensor(it) for it in (users[order], items[order], feedback))
    histories = Histories(rows.index.n_users, *columns)

    asking = table["user"].to_numpy(np.int64)
    lengths = keys.searchsorted(asking * span + times) - histories.starts.numpy()[asking]
    asking = asking if by_user else asking * (lengths > 0)  # Without ids, all newcomers are alike.
    of_row, distinct = pd.factorize(asking * (len(keys) + 1) + lengths)
    parts = (it.split(_GROUP) for it in map(torch.tensor, np.divmod(distinct, len(keys) + 1)))
    found = [ask(observations_before(histories, *it)).int() for it in zip(*parts, strict=True)]
    return Lists(torch.cat(found).numpy(), of_row)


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


def _looked_up(ids: pd.Series, look_up: Callable[[pd.Index], Tensor]) -> Tensor:
    codes, distinct = pd.factorize(ids)
    return look_up(distinct)[torch.tensor(codes)]


def is_listed(lists: Lists, slots: Array | None) -> Array:
    """Return (R,) booleans that say whether the target has an item for each row's slot."""
    return np.asarray(lists.items[lists.of_row, 0 if slots is None else slots] != PADDING)
