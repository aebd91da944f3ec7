"""Finds the K best items that a user has not just seen."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kuaisim.ranking.candidates import Candidates
from kuaisim.simulator.observation import HISTORY, ITEMS, USER

_BLOCK = 32
_CACHED_SCORES = 2**18
"""Users are ranked in groups of about this many scores, which stay in the CPU's cache."""
_GPU_SCORES = 2**26


def top_unseen(
    scores: Tensor,
    observation: Tensor,
    size: int,
    candidates: Candidates | None = None,
    excluded: Tensor | None = None,
) -> Tensor:
    """Choose each user's best items, skipping their history.

    Seen items are used only where too few others are left, and items outside `candidates` only
    after those.

    Args:
        scores: (B, N) a score for every item.
        observation: (B, WIDTH) the observations, which hold the histories.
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
        print(env.step(top_unseen(scores, env.reset(), 6)).reward)
        ```
    """
    if candidates is not None:
        return _top_candidates(scores, observation, size, candidates, excluded)
    n_items = scores.shape[-1]
    scores = pad(scores, (0, _padding(n_items)), value=-torch.inf)
    seen = _as_columns(observation[:, ITEMS].long(), n_items)
    return _top(scores.contiguous(), seen, size, n_items, excluded)


def first_unseen(
    scores: Tensor, observation: Tensor, size: int, candidates: Candidates | None
) -> Tensor:
    """Rank by (N,) scores. All users share them, so only the best H + K items can matter."""
    if candidates is not None:
        best = candidates.best(observation[:, USER], scores, HISTORY + size)
        return candidates.choose(observation, best, size)
    best = scores.argsort(descending=True, stable=True)[: HISTORY + size]
    seen = (observation[:, None, ITEMS] == best[:, None].int()).any(2)
    return best[seen.argsort(stable=True)[:, :size]]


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
        at_once = _CACHED_SCORES if self.vectors.device.type == "cpu" else _GPU_SCORES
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
                scores, skipped = (
                    queries[rows] @ vectors,
                    None if excluded is None else excluded[rows],
                )
                tops.append(_top_candidates(scores, observation[rows], size, candidates, skipped))
            return torch.cat(tops)
        seen = observation[:, ITEMS].long()
        seen = seen if excluded is None else torch.cat([seen, excluded], 1)
        seen = _as_columns(seen, self._n_items)
        groups = zip(queries.split(self._group), seen.split(self._group), strict=True)
        tops = [_top(part @ self.vectors, items, size, self._n_items) for part, items in groups]
        return tops[0] if len(tops) == 1 else torch.cat(tops)


def _top_candidates(
    scores: Tensor,
    observation: Tensor,
    size: int,
    candidates: Candidates,
    excluded: Tensor | None = None,
) -> Tensor:
    candidates = candidates.to(scores.device)
    allowed = candidates.mask(observation[:, USER])
    scores = scores.clamp_min(torch.finfo(scores.dtype).min).where(allowed, -torch.inf)
    needed = HISTORY + size + (0 if excluded is None else excluded.shape[1])
    ranked = scores.topk(min(needed, scores.shape[1])).indices
    return candidates.choose(observation, ranked, size, excluded)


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
    candidates = (best_blocks[:, :, None] + members).flatten(1)
    return candidates.gather(1, scores.gather(1, candidates).topk(size).indices)
