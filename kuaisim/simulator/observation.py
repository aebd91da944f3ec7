"""The batched observation: a (B, WIDTH) int32 array.

Its columns are the user's index, the request's index in the session, the session's index, the
last return gap in days, the last H items (oldest first, padded on the left with `PADDING`), and
those items' feedback, with behaviour f in bit f.
"""

import torch
from torch import Tensor

from kuaisim.data.behaviours import pack
from kuaisim.data.history import Histories

HISTORY = 50
"""H, the number of a user's last items that an observation holds."""
PADDING = -1
"""Marks an empty position in the history, or a user who is not in the catalogue."""

USER = 0
"""This column holds the user's index."""
REQUEST = 1
"""This column holds the request's index in the session, from 0."""
SESSION = 2
"""This column holds the session's index in the episode, from 0."""
GAP = 3
"""This column holds the days between the last two sessions. It is 0 in the first session."""
PROGRESS = slice(REQUEST, GAP + 1)
ITEMS = slice(4, 4 + HISTORY)
"""These H columns hold the last items' indices, oldest first, padded on the left with `PADDING`."""
FEEDBACK = slice(4 + HISTORY, 4 + 2 * HISTORY)
"""These H columns hold those items' feedback, with behaviour f in bit f. So `observation[:,
FEEDBACK] >> f & 1` is that behaviour's (B, H) zeros and ones."""
WIDTH = FEEDBACK.stop


def first_observations(histories: Histories) -> Tensor:
    """Return every user's observation at the end of their logged history."""
    observations = torch.zeros(histories.n_users, WIDTH, dtype=torch.int32)
    observations[:, USER] = torch.arange(histories.n_users)
    observations[:, ITEMS] = PADDING
    ages = histories.ages
    visible = ages < HISTORY
    rows = histories.select(visible)
    positions = HISTORY - 1 - ages[visible]
    observations[rows.users, ITEMS.start + positions] = rows.items.int()
    observations[rows.users, FEEDBACK.start + positions] = pack(rows.feedback)
    return observations


def observations_before(histories: Histories, users: Tensor, lengths: Tensor) -> Tensor:
    """Return the observations of (B,) users who have had only their first (B,) `lengths` rows."""
    observations = torch.zeros(len(users), WIDTH, dtype=torch.int32)
    observations[:, USER] = users
    observations[:, ITEMS] = PADDING
    positions = lengths[:, None] + torch.arange(-HISTORY, 0)
    visible = positions >= 0
    rows = (histories.starts[users, None] + positions)[visible]
    observations[:, ITEMS][visible] = histories.items[rows].int()
    observations[:, FEEDBACK][visible] = pack(histories.feedback[rows])
    return observations


def append(observation: Tensor, slates: Tensor, feedback: Tensor) -> Tensor:
    """Return a new observation whose history ends with these slates and their feedback."""
    size = slates.shape[1]
    items, codes = observation[:, ITEMS], observation[:, FEEDBACK]
    head = observation[:, : ITEMS.start]
    return torch.cat([head, items[:, size:], slates.int(), codes[:, size:], pack(feedback)], 1)
