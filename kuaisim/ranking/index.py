"""Approximate retrieval for a large catalogue, by an inverted-file index.

All cells have one size, unlike those of faiss, so a search has fixed shapes and runs on any device.
"""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, normalize, pad

from kuaisim.core.devices import CPU, moved
from kuaisim.core.errors import InputError
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.seen import seen_items
from kuaisim.ranking.topk import TopKRanker, first_unseen, top_scores
from kuaisim.simulator.catalogue import Catalogue

Retrieval = Literal["auto", "exact", "indexed"]

MOST_EXACT_ITEMS = 50_000
"""Under `auto`, a larger catalogue is indexed."""
_CELL = 128
"""The most items in a cell."""
_PROBED_SHARE, _LEAST_PROBES, _REACH = 1 / 40, 96, 3
"""A search scores the cells whose mean score, plus `_REACH` standard deviations, is highest."""
_SPLITS_BY_LENGTH = 3
"""The first splits are by the vectors' lengths, since the best items are mostly long ones."""
_GROUP = 16
"""Users are searched in groups of this many, whose scores stay in the CPU's cache."""


def is_indexed(retrieval: Retrieval, n_items: int, has_candidates: bool) -> bool:
    if retrieval == "indexed" and has_candidates:
        raise InputError(
            "retrieval: `candidates` are always ranked exactly. Remove one of the two."
        )
    by_size = n_items > MOST_EXACT_ITEMS and not has_candidates
    return by_size if retrieval == "auto" else retrieval == "indexed"


class ItemIndex(nn.Module):
    """Finds the items whose catalogue vectors have the highest dot products with a query."""

    items: Tensor
    columns: Tensor
    means: Tensor
    variances: Tensor

    def __init__(self, catalogue: Catalogue) -> None:
        super().__init__()
        self._n_items = catalogue.n_items
        for name, table in catalogue.derived(_cells).items():
            self.register_buffer(name, table, persistent=False)

    def search(self, queries: Tensor, count: int) -> Tensor:
        """Return (B, count) distinct items for (B, D) queries, best first."""
        groups = queries.detach().split(_GROUP if queries.device == CPU else 2**10)
        return torch.cat([self._search(group, min(count, self._n_items)) for group in groups])

    def forward(
        self,
        queries: Tensor,
        observation: Tensor,
        size: int,
        excluded: Tensor | None = None,
        candidates: Candidates | None = None,
    ) -> Tensor:
        """Do what `TopKRanker` does, without candidates."""
        assert candidates is None
        skipped = seen_items(observation).shape[1] + (0 if excluded is None else excluded.shape[1])
        depth = skipped + size
        return first_unseen(self.search(queries, depth), observation, size, excluded=excluded)

    def _search(self, queries: Tensor, count: int) -> Tensor:
        (cells, size), users = self.items.shape, len(queries)
        wanted = max(_LEAST_PROBES, int(cells * _PROBED_SHARE), 2 * count // size + 1)
        probes = min(cells, wanted)
        deviations = (queries.square() @ self.variances.T).sqrt_()
        reach = deviations.addmm_(queries, self.means.T, beta=_REACH)
        probed = top_scores(reach, probes)
        # A weighted sum of a cell's columns gives its scores without copying its vectors.
        weights = pad(queries, (0, 1), value=1).repeat_interleave(probes, 0)
        rows = probed.view(-1, 1) * weights.shape[1] + torch.arange(
            weights.shape[1], device=probed.device
        )
        scores = embedding_bag(rows, self.columns, mode="sum", per_sample_weights=weights)
        places = top_scores(scores.view(users, -1), count)
        return self.items.take(probed.gather(1, places // size) * size + places % size)


def catalogue_ranker(catalogue: Catalogue, indexed: bool) -> TopKRanker | ItemIndex:
    return ItemIndex(catalogue) if indexed else TopKRanker(catalogue.item_vectors)


def _cells(catalogue: Catalogue) -> dict[str, Tensor]:
    """Halve the catalogue again and again, each part at the median of its principal component."""
    with CPU:  # So that every device has the same cells.
        vectors, n_items = catalogue.item_vectors.cpu(), catalogue.n_items
        depth = (-(-n_items // _CELL) - 1).bit_length()
        # The places beyond the catalogue repeat its first items, and are never returned.
        places = torch.arange(-(-n_items // 2**depth) * 2**depth)[None]
        for level in range(depth):
            members = vectors[places % n_items]
            keys = members.norm(dim=2) if level < _SPLITS_BY_LENGTH else _main_component(members)
            places = places.gather(1, keys.argsort(stable=True)).view(2 * len(places), -1)
            del members
        members = vectors[places % n_items]
        penalties = (places >= n_items)[:, None] * -1e30
        tables = {
            "items": places,
            "means": members.mean(1),
            "variances": members.var(1, correction=0),
            "columns": torch.cat([members.mT, penalties], 1).flatten(0, 1),
        }
    return moved(tables, catalogue.item_vectors.device)


def _main_component(members: Tensor) -> Tensor:
    """Project each of C cells' (C, M, D) vectors on their main axis, found by power iteration."""
    sample = members[:, :: max(1, members.shape[1] // 512)]
    sample = sample - sample.mean(1, keepdim=True)
    covariances = sample.mT @ sample
    axes = covariances.sum(2, keepdim=True) + 1e-9
    for _ in range(8):
        axes = normalize(covariances @ axes, dim=1)
    return (members @ axes)[..., 0]
