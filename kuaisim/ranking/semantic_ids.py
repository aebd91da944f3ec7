"""Semantic ids as tensors: a few codes for each item, and the tree that keeps a decoder on them."""

import warnings
from collections import Counter

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from kuaisim.core.devices import CPU
from kuaisim.core.errors import InputError
from kuaisim.core.seeding import derive_seed, generator, one_thread
from kuaisim.ranking.item_lists import repeated
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.observation import PADDING

_SPARE_ROOM = 4
"""By default there are this many possible ids for each item, so that few items are displaced."""
_FITTED_ITEMS = 50_000
"""The centres of a larger catalogue are fitted to a sample."""
_CHUNK_ITEMS = 8192


def item_codes(
    catalogue: Catalogue, levels: int = 3, codebook_size: int | None = None, seed: int = 0
) -> Tensor:
    """Code the items' text or given vectors, or without those, the vectors that policies see."""
    content = catalogue.item_attributes.vectors
    vectors = catalogue.item_vectors if content is None else content
    return residual_codes(vectors, levels, codebook_size, seed, catalogue.item_counts == 0)


def residual_codes(
    vectors: Tensor,
    levels: int = 3,
    codebook_size: int | None = None,
    seed: int = 0,
    is_late: Tensor | None = None,
) -> Tensor:
    """Return (N, levels) codes for (N, D) vectors by residual k-means. No two rows are equal.

    Each level clusters what the earlier levels' centres leave over. A prefix takes only as many
    items as the later levels can tell apart. Where more want it, the nearest stay, and the others
    take their next nearest centre. So a collision needs no extra token.

    The items that (N,) `is_late` marks move no centre, and take the free ids in their order. So
    more of them change no other item's codes, as long as there are ids for all.
    """
    if levels < 1:
        raise InputError(f"levels is {levels}. Give 1 or more.")
    n_items = len(vectors)
    with CPU, one_thread():  # So that every device has the same codes.
        late = torch.zeros(n_items, dtype=torch.bool) if is_late is None else is_late.cpu()
        n_early = int((~late).sum())
        size = min(n_early, codebook_size or _root(_SPARE_ROOM * n_early, levels))
        if size < _root(n_items, levels):
            if late.any():
                return residual_codes(vectors, levels, codebook_size, seed)
            raise InputError(
                f"{levels} levels of {size} codes cannot tell {n_items:,} items apart. Give more "
                f"levels, or a codebook_size of at least {_root(n_items, levels)}."
            )
        residuals = vectors.detach().cpu().double()
        prefixes = torch.zeros(n_items, dtype=torch.int64)
        columns = []
        for level in range(levels):
            centres = _centres(residuals[~late], size, derive_seed(seed, "semantic ids", level))
            room, codes = min(size ** (levels - 1 - level), n_items), torch.zeros_like(prefixes)
            codes[~late] = _nearest_with_room(residuals[~late], centres, prefixes[~late], room)
            taken = Counter((prefixes * size + codes)[~late].tolist())
            for item in late.nonzero()[:, 0].tolist():
                first = int(prefixes[item]) * size
                nearest = (centres - residuals[item]).square().sum(1).argsort(stable=True).tolist()
                code = next(code for code in nearest if taken[first + code] < room)
                codes[item] = code
                taken[first + code] += 1
            residuals = residuals - centres[codes]
            prefixes = (prefixes * size + codes).unique(return_inverse=True)[1]
            columns.append(codes)
    return torch.stack(columns, 1).to(vectors.device)


class PrefixTree(nn.Module):
    """Says which codes may follow a prefix, for a batch of decoders on any device.

    A node is a prefix. The root is node 0, and after L codes a node's number is an item's index.

    Example:
        ```python
        tree = PrefixTree(item_codes(catalogue))
        nodes = torch.zeros(users, beams, dtype=torch.int64)
        for level in range(tree.levels):
            logits = decoder(...).masked_fill(~tree.allowed(level, nodes, seen), -torch.inf)
            nodes = tree.descend(level, nodes, logits.argmax(2))
        items = nodes
        ```
    """

    codes: Tensor
    """(N, L) each item's codes, which are below C, the `codebook_size`."""
    paths: Tensor
    """(N, L) the node from which each of an item's codes is chosen."""
    _children: Tensor
    _counts: Tensor

    def __init__(self, codes: Tensor) -> None:
        super().__init__()
        self.levels, self.codebook_size = codes.shape[1], int(codes.max()) + 1
        nodes, self._first_rows = torch.zeros_like(codes[:, 0]), [0]
        paths, children, counts = [], [], []
        for level, column in enumerate(codes.T):
            paths.append(nodes)
            places, width = nodes * self.codebook_size + column, int(nodes.max()) + 1
            nodes = places.unique(return_inverse=True)[1]
            if level == self.levels - 1:
                assert int(nodes.max()) + 1 == len(codes), "two items share an id"
                nodes = torch.arange(len(codes), device=codes.device)
            counts.append(places.bincount(minlength=width * self.codebook_size).int())
            children.append(torch.zeros_like(counts[-1]).scatter_(0, places, nodes.int()))
            self._first_rows.append(self._first_rows[-1] + width)
        tables = {
            "codes": codes,
            "paths": torch.stack(paths, 1),
            "_children": torch.cat(children).view(-1, self.codebook_size),
            "_counts": torch.cat(counts).view(-1, self.codebook_size),
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def allowed(self, level: int, nodes: Tensor, excluded: Tensor | None = None) -> Tensor:
        """Return (B, M, C) booleans: which codes lead on from (B, M) nodes to an item.

        The (B, E) `excluded` items do not count. They may repeat, and may be `PADDING`.
        """
        counts = self._counts[nodes + self._first_rows[level]]
        if excluded is not None:
            counted = (excluded != PADDING) & ~repeated(excluded)
            items = excluded.long().clamp_min(0)
            is_below = (self.paths[items, level][:, None] == nodes[..., None]) & counted[:, None]
            codes = self.codes[items, level][:, None].expand_as(is_below)
            counts = counts.scatter_add(2, codes, -is_below.int())
        return counts > 0

    def allowed_among(self, level: int, nodes: Tensor, items: Tensor) -> Tensor:
        """Return what `allowed` does, where only the items that (B, N) booleans mark count."""
        rows, marked = items.nonzero().T
        width = self._first_rows[level + 1] - self._first_rows[level]
        leads_on = items.new_zeros(len(items), width, self.codebook_size)
        leads_on[rows, self.paths[marked, level], self.codes[marked, level]] = True
        return leads_on.gather(1, nodes[..., None].expand(-1, -1, self.codebook_size))

    def descend(self, level: int, nodes: Tensor, codes: Tensor) -> Tensor:
        """Return the nodes after these codes. A code that no item has there gives node 0."""
        return self._children[nodes + self._first_rows[level], codes].long()


def _root(count: int, levels: int) -> int:
    """Return the smallest codebook of which this many levels give `count` ids."""
    size: int = round(count ** (1 / levels))
    return size if size**levels >= count else size + 1


def _centres(residuals: Tensor, size: int, seed: int) -> Tensor:
    from sklearn.cluster import KMeans  # It is slow to import, and few runs need it.
    from sklearn.exceptions import ConvergenceWarning

    order = torch.randperm(len(residuals), generator=generator(seed))
    sample = residuals[order[: max(_FITTED_ITEMS, size)]].numpy()
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # Equal vectors give equal centres.
        fitted = KMeans(size, n_init=1, max_iter=50, random_state=seed % 2**32).fit(sample)
    return torch.from_numpy(fitted.cluster_centers_)


def _nearest_with_room(residuals: Tensor, centres: Tensor, prefixes: Tensor, room: int) -> Tensor:
    """Return (N,) centres, of which each has at most `room` items of any one prefix."""
    free = torch.full((int(prefixes.max()) + 1, len(centres)), room)
    codes, waiting = torch.empty_like(prefixes), torch.arange(len(prefixes))
    while len(waiting):
        nearest = [
            torch.cdist(residuals[part], centres)
            .masked_fill_(free[prefixes[part]] == 0, torch.inf)
            .min(1)
            for part in waiting.split(_CHUNK_ITEMS)
        ]
        codes[waiting] = torch.cat([part.indices for part in nearest])
        waiting = waiting[torch.cat([part.values for part in nearest]).argsort(stable=True)]
        places, order = (prefixes[waiting] * len(centres) + codes[waiting]).sort(stable=True)
        turns = torch.arange(len(places)) - torch.searchsorted(places, places)
        fits = turns < free.view(-1)[places]
        free -= places[fits].bincount(minlength=free.numel()).view_as(free)
        waiting = waiting[order[~fits]]
    return codes
