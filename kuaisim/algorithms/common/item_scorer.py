"""Scores items, for the algorithms whose action is a slate."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from kuaisim.algorithms.encoders import STATE
from kuaisim.algorithms.problem import Problem
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.index import ItemIndex
from kuaisim.ranking.scores import item_scores
from kuaisim.ranking.seen import most_seen, with_carried
from kuaisim.ranking.topk import TopKRanker, top_of_shortlist
from kuaisim.simulator.catalogue import VECTOR_WIDTH, Catalogue

_OWN_OFFSETS = 4096
_SPARE = 72
"""A shortlist has room for the seen items, the wanted ones, and this many more to explore among."""


class ItemScorer(nn.Module):
    """Scores item i as z(s) . e_i, where e_i is its catalogue vector plus a learned offset.

    Here s is an encoder's (B, STATE) state, and z is a linear layer.

    Args:
        catalogue: The simulator's `Catalogue`.
        indexed: Pass `problem.indexed`. If it is true, only the 4,096 most logged items have an
            offset each, and the rest share one. The weights and their optimizer's state then do
            not grow with the catalogue.

    Example:
        ```python
        from kuaisim.extend import STATE, ItemScorer

        catalogue = kuaisim.load_simulator("sims/kuairand").catalogue
        scorer, state = ItemScorer(catalogue), torch.zeros(4, STATE)
        assert scorer.of_all_items(state).shape == (4, catalogue.n_items)
        ```
    """

    vectors: Tensor
    items_with_offsets: Tensor
    offset_rows: Tensor

    def __init__(self, catalogue: Catalogue, indexed: bool = False) -> None:
        super().__init__()
        self.head = nn.Linear(STATE, VECTOR_WIDTH + 1)
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("vectors", catalogue.item_vectors, persistent=False)
        self.index = ItemIndex(catalogue) if indexed else None
        count = catalogue.n_items
        if indexed:
            for name, table in catalogue.derived(_offset_rows).items():
                self.register_buffer(name, table, persistent=False)
            count = 1 + len(self.items_with_offsets)
        # This is the learned offset. Stored policies have it under this name.
        self.own = nn.Parameter(torch.zeros(count, VECTOR_WIDTH + 2))

    def queries(self, state: Tensor) -> Tensor:
        """Return z(s), with shape (B, 34)."""
        return pad(self.head(state), (0, 1), value=1)

    def rows(self, items: Tensor | None) -> Tensor:
        """Return these items' rows, or every item's, in a learned table as long as `own`."""
        if items is None:
            items = torch.arange(len(self.vectors), device=self.vectors.device)
        return items if self.index is None else self.offset_rows[items]

    def items(self, items: Tensor | None = None) -> Tensor:
        """Return e_i with shape (..., 34) for these indices, or (N, 34) for all items."""
        vectors = self.vectors if items is None else embedding(items, self.vectors)
        is_whole = items is None and self.index is None
        own = self.own if is_whole else embedding(self.rows(items), self.own)
        # The last two columns multiply the user's bias and a 1, so the last is the item's bias.
        constants = (1 - torch.arange(2.0, device=own.device)).expand(*own.shape[:-1], 2)
        return torch.cat([vectors, constants], -1) + own

    def forward(self, state: Tensor, items: Tensor) -> Tensor:
        """Return the (B, K) scores of (B, K) items, for (B, STATE) states."""
        return self.scores(self.queries(state), items)

    def of_all_items(self, state: Tensor) -> Tensor:
        """Return the (B, N) scores of the whole catalogue."""
        return self.queries(state) @ self.items().T

    def scores(self, queries: Tensor, items: Tensor) -> Tensor:
        if type(self).items is not ItemScorer.items:  # A subclass may embed its items in any way.
            return (self.items(items) * queries[:, None]).sum(2)
        of_vectors = item_scores(queries[:, :VECTOR_WIDTH], self.vectors, items)
        of_offsets = item_scores(queries, self.own, self.rows(items))
        return of_vectors + queries[:, VECTOR_WIDTH, None] + of_offsets

    def noisy_items(self, noise: float, generator: torch.Generator) -> Tensor:
        """Return `items()` with Gaussian noise on the biases. All of a step's users share it."""
        items = self.items()
        items[:, -1] += noise * torch.randn(len(items), generator=generator)
        return items

    def searches(self, candidates: Candidates | None) -> bool:
        """Whether rankings go through `shortlist`. Candidates are always ranked exactly."""
        return self.index is not None and candidates is None

    @torch.no_grad()
    def shortlist(self, queries: Tensor, observation: Tensor, size: int) -> Tensor:
        """Return the (B, C) best items by the index, among which are `size` unseen ones."""
        assert self.index is not None
        count = min(most_seen(observation) + size + _SPARE, len(self.vectors))
        scores = queries @ self.items(self.items_with_offsets).T
        best, places = scores.topk(min(count, len(self.items_with_offsets)))
        # The index knows no offsets, so it stands in only for the items that share one.
        found = self.index.search(queries[:, :VECTOR_WIDTH], count)
        of_found = self.scores(queries, found)
        of_found.masked_fill_(self.rows(found) < len(self.items_with_offsets), -torch.inf)
        items = torch.cat([self.items_with_offsets[places], found], 1)
        return items.gather(1, torch.cat([best, of_found], 1).topk(count).indices)

    def slates(
        self,
        state: Tensor,
        observation: Tensor,
        problem: Problem,
        noise: float = 0,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return the (B, K) slates of `best`, for these states and the problem's candidates."""
        size = problem.slate_size
        candidates = problem.candidates
        return self.best(self.queries(state), observation, size, candidates, noise, generator)[0]

    @torch.no_grad()
    def best(
        self,
        queries: Tensor,
        observation: Tensor,
        size: int,
        candidates: Candidates | None,
        noise: float = 0,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the (B, size) best unseen items, and the noise that was added to their scores.

        There is noise only with a `generator`, and `noise` is its standard deviation.
        """
        observation = with_carried(observation)
        if not self.searches(candidates):
            table = self.items() if generator is None else self.noisy_items(noise, generator)
            items = TopKRanker(table).forward(queries, observation, size, candidates=candidates)
            return items, table[items, -1] - self.own[self.rows(items), -1]
        items = self.shortlist(queries, observation, size)
        added = torch.zeros_like(items, dtype=queries.dtype)
        if generator is not None:
            added = noise * torch.randn(items.shape, generator=generator)
        scores = self.scores(queries, items) + added
        positions = top_of_shortlist(items, scores, observation, size)
        return items.gather(1, positions), added.gather(1, positions)


def _offset_rows(catalogue: Catalogue) -> dict[str, Tensor]:
    head = catalogue.item_counts.argsort(descending=True, stable=True)[:_OWN_OFFSETS]
    rows = head.new_full((catalogue.n_items,), len(head))
    rows[head] = torch.arange(len(head), device=head.device)
    return {"items_with_offsets": head.clone(), "offset_rows": rows}
