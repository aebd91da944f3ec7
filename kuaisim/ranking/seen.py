"""The items that a ranking skips: a user's last H, and the earlier items of their session.

An observation holds only the last H. Whatever ranks is given one with E more columns, which hold
the session's items before those, oldest first, and padded on the left. E is fixed for an env, and
is 0 where a session cannot outgrow the history, or where a repeat can get feedback.

A user's code expects exactly WIDTH columns. It gets a `narrowed` observation, which carries the
others as an attribute, so that the rankings that it calls can skip them all the same.
"""

import torch
from torch import Tensor

from kuaisim.core.devices import can_synchronise
from kuaisim.simulator.observation import HISTORY, ITEMS, PADDING, REQUEST, WIDTH

EARLIER = slice(WIDTH, None)
"""The columns of the session's earlier items. An env's own observation has none."""
_CARRIED = "_earlier_items"


def narrowed(observation: Tensor) -> Tensor:
    """Return the first WIDTH columns. That tensor carries the others, but no copy of it does."""
    if observation.shape[1] == WIDTH:
        return observation
    visible = observation[:, :WIDTH].contiguous()
    setattr(visible, _CARRIED, observation[:, EARLIER])
    return visible


def with_carried(observation: Tensor) -> Tensor:
    """Undo `narrowed`. Any other observation is returned as it is."""
    earlier = getattr(observation, _CARRIED, None)
    return observation if earlier is None else torch.cat([observation, earlier], 1)


def seen_items(observation: Tensor) -> Tensor:
    """Return the (B, S) items that a ranking skips, with `PADDING`. S is at most `most_seen`."""
    earlier = observation[:, EARLIER]
    if not earlier.numel():
        return observation[:, ITEMS]
    if can_synchronise():  # Most sessions are far shorter than the longest possible.
        earlier = earlier[:, int((earlier.amax(0) == PADDING).sum()) :]
    return torch.cat([earlier, observation[:, ITEMS]], 1)


def most_seen(observation: Tensor) -> int:
    """Return H + E, the most items that a ranking can have to skip."""
    return HISTORY + observation[:, EARLIER].shape[1]


def pushed_out(earlier: Tensor, observation: Tensor, size: int) -> Tensor:
    """Move on (B, E) earlier items by those that a slate of `size` pushes out of the history."""
    if not earlier.shape[1]:
        return earlier
    stop = ITEMS.start + size
    leaving = observation[:, stop - min(size, earlier.shape[1]) : stop]
    return torch.cat([earlier[:, size:], leaving], 1)


def of_session(earlier: Tensor, observation: Tensor, size: int) -> Tensor:
    """Blank those of the (B, E) items before the history that are older than the session.

    Each of the session's requests has shown `size` items.
    """
    ages = torch.arange(
        HISTORY + earlier.shape[1], HISTORY, -1, dtype=torch.int32, device=earlier.device
    )
    # The shift turns a negative number into -1, which is `PADDING`. A boolean mask is far slower.
    margins = observation[:, REQUEST : REQUEST + 1] * size - ages
    return margins.bitwise_right_shift_(31).bitwise_or_(earlier)


def with_earlier(observation: Tensor, earlier: Tensor, size: int) -> Tensor:
    """Add the session's part of the (B, E) items before the history, as further columns."""
    if not earlier.shape[1]:
        return observation
    return torch.cat([observation[:, :WIDTH], of_session(earlier, observation, size)], 1)


def carried_over(before: Tensor, after: Tensor, size: int) -> Tensor:
    """Give the observation `after` a slate of `size` the earlier items that follow `before`'s."""
    return with_earlier(after, pushed_out(before[:, EARLIER], before, size), size)
