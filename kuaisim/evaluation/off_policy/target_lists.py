"""The items that a target policy lists for the requests of a real log."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.data.history import Histories
from kuaisim.envs.base import TaskEnv
from kuaisim.evaluation.off_policy.logged_rows import LoggedRows
from kuaisim.evaluation.off_policy.weighted_log import Array
from kuaisim.policies.base import Policy, Situation
from kuaisim.ranking.candidate_table import read_candidates
from kuaisim.simulator.catalogue import Catalogue, LogIndex
from kuaisim.simulator.observation import PADDING, USER, observations_before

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
    lists = []
    for group, their_lengths in groups:
        batch = observations_before(histories, group, their_lengths)
        batch[:, USER] = translation.users[group]
        slates = policy.slates(Situation(batch, torch.arange(len(batch)), size, candidates, env))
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
