"""The K best items that a user has not just seen."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kuaisim.envs.observation import ITEMS

_BLOCK = 32
_CACHED_SCORES = 2**18
"""Users are ranked in groups of about this many scores, which stay in the CPU's cache."""


def top_unseen(scores: Tensor, observation: Tensor, size: int) -> Tensor:
    """(B, N) scores -> (B, size) items, best first, skipping each visible history.

    Seen items are used only where too few others are left.
    """
    n_items = scores.shape[-1]
    scores = pad(scores, (0, _padding(n_items)), value=-torch.inf)
    return _top(scores.contiguous(), observation, size, n_items)


class Ranker:
    """`top_unseen` for scores that are dot products with fixed (N, D) item vectors."""

    def __init__(self, item_vectors: Tensor) -> None:
        self._n_items = len(item_vectors)
        self._vectors = pad(item_vectors.T, (0, _padding(self._n_items))).contiguous()
        self._group = max(32, _CACHED_SCORES // self._vectors.shape[1])

    def __call__(self, queries: Tensor, observation: Tensor, size: int) -> Tensor:
        groups = zip(queries.split(self._group), observation.split(self._group), strict=True)
        return torch.cat(
            [_top(part @ self._vectors, seen, size, self._n_items) for part, seen in groups]
        )


def _padding(n_items: int) -> int:
    """To a whole number of blocks, with at least one spare column for the history's padding."""
    return _BLOCK - n_items % _BLOCK


def _top(scores: Tensor, observation: Tensor, size: int, n_items: int) -> Tensor:
    """Exact, and faster than `topk`: the K best lie in the K blocks of highest maximum.

    Overwrites the padded `scores`.
    """
    users, width = scores.shape
    scores.scatter_(1, observation[:, ITEMS].long() % width, torch.finfo(scores.dtype).min)
    scores[:, n_items:] = -torch.inf
    blocks = width // _BLOCK
    if blocks <= size:
        return scores.topk(size).indices
    # Block j is the items j, j + blocks, j + 2 blocks..., so that the maximum is taken row by row.
    best_blocks = scores.view(users, _BLOCK, blocks).amax(1).topk(size, sorted=False).indices
    members = torch.arange(0, width, blocks, device=scores.device)
    candidates = (best_blocks[:, :, None] + members).flatten(1)
    return candidates.gather(1, scores.gather(1, candidates).topk(size).indices)
