"""Choosing the K best items that a user has not seen lately.

`top_unseen` takes a score for every item, `top_of_shortlist` a score for each of a few, and
`first_unseen` lists that are already in order. All prefer unseen candidates, then seen ones, and
then any other item.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.item_lists import CACHED_PAIRS, GPU_PAIRS, repeated, within
from kuaisim.ranking.seen import most_seen, seen_items, widened
from kuaisim.simulator.observation import PADDING, USER

_UNSEEN, _SEEN, _DISALLOWED, _UNUSABLE = range(4)
_BLOCK = 32
_PAIRS_AT_ONCE = 2**19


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
    observation = widened(observation)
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
        ranked = scores.topk(min(depth, scores.shape[1])).indices
        return first_unseen(ranked, observation, size, candidates, excluded)
    n_items = scores.shape[1]
    scores = pad(scores, (0, _padding(n_items)), value=-torch.inf)
    return _top(scores.contiguous(), _as_columns(seen.long(), n_items), size, n_items, excluded)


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
        return scores.masked_fill(seen, -torch.inf).topk(size).indices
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
        self._n_items = len(item_vectors)
        vectors = pad(item_vectors, (0, 0, 0, _padding(self._n_items))).T.contiguous()
        self.register_buffer("vectors", vectors, persistent=False)

    @property
    def _group(self) -> int:
        at_once = CACHED_PAIRS if self.vectors.device.type == "cpu" else GPU_PAIRS
        return 32 * max(1, round(at_once / self.vectors.shape[1] / 32))

    def forward(
        self,
        queries: Tensor,
        observation: Tensor,
        size: int,
        excluded: Tensor | None = None,
        candidates: Candidates | None = None,
    ) -> Tensor:
        """`excluded` holds further items for each user to skip."""
        if candidates is not None:
            tops, vectors = [], self.vectors[:, : self._n_items]
            for first in range(0, len(queries), self._group):
                rows = slice(first, first + self._group)
                scores = queries[rows] @ vectors
                skipped = None if excluded is None else excluded[rows]
                tops.append(top_unseen(scores, observation[rows], size, candidates, skipped))
            return torch.cat(tops)
        seen = seen_items(observation).long()
        seen = seen if excluded is None else torch.cat([seen, excluded], 1)
        seen = _as_columns(seen, self._n_items)
        groups = zip(queries.split(self._group), seen.split(self._group), strict=True)
        tops = [_top(part @ self.vectors, items, size, self._n_items) for part, items in groups]
        return tops[0] if len(tops) == 1 else torch.cat(tops)


def _padding(n_items: int) -> int:
    """Count the columns that fill the last block. At least one is spare, for history padding."""
    return _BLOCK - n_items % _BLOCK


def _as_columns(seen: Tensor, n_items: int) -> Tensor:
    """Map a history's empty positions to the spare column."""
    return seen.where(seen >= 0, n_items)


def _top(
    scores: Tensor, seen: Tensor, size: int, n_items: int, excluded: Tensor | None = None
) -> Tensor:
    """Find the exact top K faster than `topk` does. It overwrites the padded `scores`."""
    scores.scatter_(1, seen, torch.finfo(scores.dtype).min)
    scores[:, n_items:] = -torch.inf
    if excluded is not None:
        scores.scatter_(1, excluded, -torch.inf)
    if scores.shape[1] // _BLOCK <= size:
        return scores.topk(size).indices
    return top_by_blocks(scores, size, _BLOCK)


def top_by_blocks(scores: Tensor, size: int, block: int) -> Tensor:
    """Return `scores.topk(size).indices`, for rows that are a whole number of blocks."""
    users, width = scores.shape
    blocks = width // block
    # The K best items lie in the K blocks with the highest maxima.
    # Block j is the items j, j + blocks, j + 2 blocks..., so that the maximum is taken row by row.
    best_blocks = scores.view(users, block, blocks).amax(1).topk(size, sorted=False).indices
    members = torch.arange(0, width, blocks, device=scores.device)
    shortlist = (best_blocks[:, :, None] + members).flatten(1)
    return shortlist.gather(1, scores.gather(1, shortlist).topk(size).indices)
