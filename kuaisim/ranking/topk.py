"""Choosing the K best items that a user has not seen lately.

`top_unseen` takes a score for every item, `top_of_shortlist` a score for each of a few, and
`first_unseen` lists that are already in order. All prefer unseen candidates, then seen ones, and
then any other item.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kuaisim.core.devices import can_synchronise
from kuaisim.core.errors import InputError
from kuaisim.core.native.calls import (
    NONE,
    are_indices,
    array,
    call,
    can_use,
    empty,
    panels,
    score_rows,
)
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.item_lists import CACHED_PAIRS, GPU_PAIRS, repeated, within
from kuaisim.ranking.seen import most_seen, seen_items, with_carried
from kuaisim.simulator.observation import PADDING, USER

_UNSEEN, _SEEN, _DISALLOWED, _UNUSABLE = range(4)
_PAIRS_AT_ONCE = 2**19
_LONGEST = 200
"""The kernel sorts by insertion, so PyTorch is faster for a longer list than this."""


def top_unseen(
    scores: Tensor,
    observation: Tensor,
    size: int,
    candidates: Candidates | None = None,
    excluded: Tensor | None = None,
) -> Tensor:
    """Choose each user's best items, skipping their history and the rest of their session.

    Seen items are used only where too few others are left, and items outside `candidates` only
    after those.

    Args:
        scores: (B, N) a score for every item, or (N,) if all the users have the same scores.
        observation: The observations, which hold the histories. The very tensor that kuaisim gave
            to your function or to `act` also carries the session's earlier items. In your own
            loop, `env.with_session` adds them.
        size: How many items to choose.
        candidates: The items that each user may be shown, such as `problem.candidates`.
        excluded: (B, E) further items to skip, such as a slate's earlier slots.

    Returns:
        (B, size) item indices, best first.

    Example:
        ```python
        from kuaisim.extend import top_unseen

        env = kuaisim.make("session", "sims/kuairand", users=4)
        scores = env.simulator.catalogue.item_counts.expand(4, -1)
        observation = env.with_session(env.reset())
        print(env.step(top_unseen(scores, observation, 6)).reward)
        ```
    """
    if excluded is not None and not are_indices(excluded):
        raise InputError(f"excluded must hold items' indices, and not {excluded.dtype} values.")
    observation = with_carried(observation)
    seen = seen_items(observation)
    # However many items are skipped, the choice is among this many of the best.
    depth = seen.shape[1] + size + (0 if excluded is None else excluded.shape[1])
    if scores.dim() == 1:
        ranked = best_items(scores, observation[:, USER], depth, candidates)
        return first_unseen(ranked, observation, size, candidates, excluded)
    if candidates is not None:
        candidates = candidates.to(scores.device)
        allowed = candidates.mask(observation[:, USER])
        scores = scores.clamp_min(torch.finfo(scores.dtype).min).where(allowed, -torch.inf)
        ranked = top_scores(scores, min(depth, scores.shape[1]))
        return first_unseen(ranked, observation, size, candidates, excluded)
    return top_scores(scores, size, seen, excluded)


def first_unseen(
    ranked: Tensor,
    observation: Tensor,
    size: int,
    candidates: Candidates | None = None,
    excluded: Tensor | None = None,
) -> Tensor:
    """Choose (B, size) items from (B, L) lists that come best first, and may hold `PADDING`.

    Without `candidates`, a list's items must be distinct, and a list that is too short gives a
    slate that ends in `PADDING`. With them, a list may repeat items, and a slate is always full.
    The (B, E) `excluded` items come last.
    """
    unusable = ranked == PADDING
    if candidates is not None:
        excluded = ranked[:, :0] if excluded is None else excluded
        # The catalogue's first items complete the slate of a user who has too few candidates.
        count = min(size + excluded.shape[1], candidates.n_items)
        spare = torch.arange(count, device=ranked.device).expand(len(ranked), -1)
        ranked = torch.cat([ranked, spare], 1)
        is_repeat = repeated(torch.cat([excluded, ranked], 1))[:, excluded.shape[1] :]
        unusable = is_repeat | (ranked == PADDING)
    elif excluded is not None and excluded.shape[1]:
        unusable |= within(ranked, excluded)
    order = preference(ranked, observation, candidates).masked_fill(unusable, _UNUSABLE)
    return ranked.gather(1, order.argsort(stable=True)[:, :size])


def top_of_shortlist(
    items: Tensor,
    scores: Tensor,
    observation: Tensor,
    size: int,
    candidates: Candidates | None = None,
) -> Tensor:
    """Return the (B, size) positions of the best among (B, C) distinct items with these scores."""
    if candidates is None:
        seen = within(items, seen_items(observation))
        return top_scores(scores.masked_fill(seen, -torch.inf), size)
    order = scores.argsort(descending=True, stable=True)
    grades = preference(items.gather(1, order), observation, candidates)
    return order.gather(1, grades.argsort(stable=True)[:, :size])


def preference(items: Tensor, observation: Tensor, candidates: Candidates | None) -> Tensor:
    """Grade (B, L) items: 0 for an unseen candidate, 1 for a seen one, and 2 for any other."""
    grades = torch.where(within(items, seen_items(observation)), _SEEN, _UNSEEN)
    if candidates is None:
        return grades
    return grades.where(candidates.allows(observation[:, USER], items), _DISALLOWED)


def best_items(scores: Tensor, users: Tensor, count: int, candidates: Candidates | None) -> Tensor:
    """Return each user's best candidates by (N,) scores, seen or not. There are `count` at most."""
    if candidates is not None:
        return candidates.best(users, scores, count)
    return scores.argsort(descending=True, stable=True)[:count].expand(len(users), -1)


def only_candidates(
    slates: Tensor, observation: Tensor, candidates: Candidates, scores: Tensor
) -> Tensor:
    """Replace the disallowed items of (B, K) slates by the best unused ones by (N,) scores."""
    allowed = candidates.allows(observation[:, USER], slates)
    if allowed.all():
        return slates
    ranked = candidates.best(observation[:, USER], scores, most_seen(observation) + slates.shape[1])
    kept = slates.where(allowed, PADDING)
    spare = first_unseen(ranked, observation, slates.shape[1], candidates, excluded=kept)
    return slates.where(allowed, spare.gather(1, ((~allowed).cumsum(1) - 1).clamp_min(0)))


def users_at_once(items_each: int) -> int:
    """Return how many users to take together, so that their scores need little memory."""
    return max(1, _PAIRS_AT_ONCE // items_each)


class TopKRanker(nn.Module):
    """Computes `top_unseen` for scores that are dot products with fixed (N, D) item vectors."""

    vectors: Tensor

    def __init__(self, item_vectors: Tensor) -> None:
        super().__init__()
        self.register_buffer("vectors", item_vectors.detach(), persistent=False)
        self._panels: Tensor | None = None

    @property
    def _group(self) -> int:
        at_once = CACHED_PAIRS if self.vectors.device.type == "cpu" else GPU_PAIRS
        return 32 * max(1, round(at_once / len(self.vectors) / 32))

    def forward(
        self,
        queries: Tensor,
        observation: Tensor,
        size: int,
        excluded: Tensor | None = None,
        candidates: Candidates | None = None,
    ) -> Tensor:
        """`excluded` holds further items for each user to skip."""
        if candidates is None and _is_native(queries, size):
            if self._panels is None:
                self._panels = panels(self.vectors)
            queries = array(queries, torch.float32, len(queries), self.vectors.shape[1])
            seen = seen_items(observation)
            return _native_top(queries, self._panels, len(self.vectors), size, seen, excluded)
        tops = []
        for first in range(0, max(1, len(queries)), self._group):
            rows = slice(first, first + self._group)
            scores = queries[rows] @ self.vectors.T
            skipped = None if excluded is None else excluded[rows]
            tops.append(top_unseen(scores, observation[rows], size, candidates, skipped))
        return torch.cat(tops)


def top_scores(
    scores: Tensor, size: int, seen: Tensor | None = None, excluded: Tensor | None = None
) -> Tensor:
    """Return the columns of the (B, size) highest of (B, N) scores, best first. NaN is the highest.

    The (B, S) `seen` columns get the lowest finite score, and the (B, E) `excluded` ones minus
    infinity. Both may hold `PADDING`. In a tie the earlier column comes first, except on a GPU.
    """
    n_items = scores.shape[1]
    if _is_native(scores, size):
        scores = array(scores, torch.float32, len(scores), n_items)
        return _native_top(scores, NONE, n_items, size, seen, excluded)
    _check_size(size, n_items)
    if seen is not None or excluded is not None:
        scores = pad(scores.detach(), (0, 1))  # This column takes the padding.
    for columns, value in ((seen, torch.finfo(scores.dtype).min), (excluded, -torch.inf)):
        if columns is not None:
            scores.scatter_(1, columns.long().where(columns != PADDING, n_items), value)
    scores = scores[:, :n_items]
    best, top = scores.topk(min(size + 1, n_items))
    if scores.is_cpu and can_synchronise():
        is_tied = ~(best[:, :-1] > best[:, 1:]).all(1)
        top[is_tied] = scores[is_tied].argsort(descending=True, stable=True)[:, : top.shape[1]]
    return top[:, :size].contiguous()


def _is_native(rows: Tensor, size: int) -> bool:
    return size <= _LONGEST and rows.dtype is torch.float32 and rows.numel() > 0 and can_use(rows)


def _native_top(
    rows: Tensor,
    packed: Tensor,
    n_items: int,
    size: int,
    seen: Tensor | None,
    excluded: Tensor | None,
) -> Tensor:
    """The (B, D) `rows` are queries for the `packed` vectors, or without those they are scores."""
    _check_size(size, n_items)
    users, width = rows.shape
    lists = [
        NONE if items is None else array(items, dtype, users, items.shape[-1])
        for items, dtype in ((seen, torch.int32), (excluded, torch.int64))
    ]
    top = empty(torch.int64, users, size)
    if size:
        lengths = (items.shape[-1] for items in lists)
        arrays = rows, packed, *lists, score_rows(n_items), top
        call("top_items", arrays, users, n_items, width, *lengths, size)
    return top


def _check_size(size: int, n_items: int) -> None:
    if not 0 <= size <= n_items:
        raise InputError(f"the best {size} items were asked for, and there are {n_items}.")
