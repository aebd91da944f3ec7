"""A softmax over the items that each user may be shown: all of them, or a shortlist."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.problem import Problem
from kuaisim.core.native.calls import NONE, array, call, can_use, empty, panels, score_rows
from kuaisim.ranking.item_lists import GPU_PAIRS, within
from kuaisim.ranking.seen import seen_items
from kuaisim.ranking.topk import TopKRanker, top_scores
from kuaisim.simulator.observation import USER

EXCLUDED = -1e4
"""The logit of an item that cannot be drawn. It is finite, in case too few others are left."""
_LOWEST_LOGIT = -46
_SEEN_WEIGHT = 1e-30
"""An unseen item weighs at least 1e-20 of the likeliest, so a seen one is drawn only after all."""
_SCORES_AT_ONCE = 2**24
_BLOCK = 64
"""`_inverse_cdf_draws` groups the columns into blocks of this many."""


class Draws(NamedTuple):
    items: Tensor
    """(B, K) draws without replacement."""
    log_rest: Tensor
    """(B,) the logsumexp of the scores of the items that are left."""
    negatives: Tensor
    """(B, M) independent draws from the items that are left."""


class ItemSoftmax:
    """The softmax of B users over their unseen candidates, for any (B, 34) queries.

    In an indexed catalogue, it is over each user's shortlist. If `act` returns `extras`, then
    `update` can rebuild the very distribution that was drawn from.
    """

    def __init__(
        self,
        scorer: ItemScorer,
        observation: Tensor,
        problem: Problem,
        extras: Mapping[str, Tensor],
    ) -> None:
        self._observation = observation
        self._shortlist = extras.get("shortlist")
        self._scorer = scorer
        self._candidates = problem.candidates
        self.extras = {} if self._shortlist is None else {"shortlist": self._shortlist}
        self._items = scorer.items(self._shortlist)
        self._width = self._items.shape[-2]

    @classmethod
    def of(cls, scorer: ItemScorer, queries: Tensor, observation: Tensor, problem: Problem) -> Self:
        """Retrieve the shortlists for these queries, if the catalogue is indexed."""
        if not scorer.searches(problem.candidates):
            return cls(scorer, observation, problem, {})
        shortlist = scorer.shortlist(queries, observation, problem.slate_size)
        return cls(scorer, observation, problem, {"shortlist": shortlist})

    def top(self, queries: Tensor, size: int, chosen: Tensor | None = None) -> Tensor:
        """Return the (B, size) likeliest items, other than the (B, k) `chosen`."""
        if self._shortlist is not None:
            logits = self._shortlist_logits(queries, self._shortlist, chosen)
            return self._shortlist.gather(1, top_scores(logits, size))
        ranker = TopKRanker(self._items)
        return ranker.forward(queries, self._observation, size, chosen, self._candidates)

    @torch.no_grad()
    def draw(
        self, queries: Tensor, noise: Tensor, size: int, chosen: Tensor | None = None
    ) -> Draws:
        """Turn (B, 2, size + M) uniform numbers into draws of items other than `chosen`."""
        if self._shortlist is None:
            is_native = queries.dtype is torch.float32 and can_use(queries)
            draw = self._draw_natively if is_native else self._draw_from_all
            parts = [draw(queries, noise, size, chosen, users) for users in self._groups()]
            return Draws(*map(torch.cat, zip(*parts, strict=True))) if parts[1:] else parts[0]
        logits = self._shortlist_logits(queries, self._shortlist, chosen)
        weights = _weights(logits)
        weights.masked_fill_(logits == EXCLUDED, _SEEN_WEIGHT).mul_(logits >= EXCLUDED)
        padded = pad(weights, (0, -self._width % _BLOCK))
        places, log_rest, others = _inverse_cdf_draws(logits, padded, noise, size, self._width)
        return Draws(self._shortlist.gather(1, places), log_rest, self._shortlist.gather(1, others))

    def log_normaliser(self, queries: Tensor, chosen: Tensor) -> Tensor:
        """Return the (B,) logsumexp of the scores of the items other than the (B, k) `chosen`."""
        if self._shortlist is not None:
            return self._shortlist_logits(queries, self._shortlist, chosen).logsumexp(1)
        seen = seen_items(self._observation).long()
        excluded = torch.cat([seen.where(seen >= 0, chosen[:, :1]), chosen], 1)
        allowed = self._allowed(self._observation)
        total: Tensor = _LogSumExp.apply(queries, self._items, excluded, allowed)  # type: ignore[no-untyped-call]
        return total

    def log_shares(self, queries: Tensor, slates: Tensor) -> Tensor:
        """Return the (B, K) log-probabilities that these items have in a single draw."""
        return log_shares(
            self._scorer.scores(queries, slates), self.log_normaliser(queries, slates)
        )

    def _allowed(self, observation: Tensor) -> Tensor | None:
        if self._candidates is None:
            return None
        return self._candidates.mask(observation[:, USER])

    def _groups(self) -> list[slice]:
        """Split the users into groups whose scores of the whole catalogue fit in memory."""
        at_once = _SCORES_AT_ONCE if self._observation.is_cpu else GPU_PAIRS
        size = max(1, at_once // self._width)
        return [slice(first, first + size) for first in range(0, len(self._observation), size)]

    def _shortlist_logits(self, queries: Tensor, items: Tensor, chosen: Tensor | None) -> Tensor:
        logits = self._items.bmm(queries[..., None])[..., 0]
        logits = logits.masked_fill(within(items, seen_items(self._observation)), EXCLUDED)
        if chosen is None or not chosen.shape[1]:
            return logits
        return logits.masked_fill(within(items, chosen), 2 * EXCLUDED)

    def _draw_from_all(
        self, queries: Tensor, noise: Tensor, size: int, chosen: Tensor | None, rows: slice
    ) -> Draws:
        width = self._width
        observation = self._observation[rows]
        spare = _BLOCK - width % _BLOCK  # One of the spare columns takes the history's padding.
        seen = seen_items(observation).long() % (width + 1)
        taken = seen[:, :0] if chosen is None else chosen[rows]
        logits = queries[rows] @ pad(self._items, (0, 0, 0, spare)).T
        logits.scatter_(1, torch.cat([seen, taken], 1), EXCLUDED)[:, width:].fill_(2 * EXCLUDED)
        allowed = self._allowed(observation)
        if allowed is not None:
            logits[:, :width].masked_fill_(~allowed, 2 * EXCLUDED)
        weights = _weights(logits).scatter_(1, seen, _SEEN_WEIGHT)
        weights.scatter_(1, taken, 0)[:, width:].zero_()
        if allowed is not None:
            weights[:, :width] *= allowed
        return _inverse_cdf_draws(logits, weights, noise[rows], size, width)

    def _draw_natively(
        self, queries: Tensor, noise: Tensor, size: int, chosen: Tensor | None, rows: slice
    ) -> Draws:
        observation, (n_items, width) = self._observation[rows], self._items.shape
        users, negatives = len(observation), noise.shape[-1] - size
        seen, allowed = seen_items(observation), self._allowed(observation)
        taken = seen[:, :0] if chosen is None else chosen[rows]
        draws = Draws(
            empty(torch.int64, users, size),
            empty(torch.float32, users),
            empty(torch.int64, users, negatives),
        )
        arrays = (
            array(queries[rows], torch.float32, users, width),
            self._panels,
            array(seen, torch.int32, users, seen.shape[-1]),
            array(taken, torch.int64, users, taken.shape[-1]),
            NONE if allowed is None else array(allowed, torch.bool, users, n_items),
            array(noise[rows], torch.float32, users, 2, size + negatives),
            score_rows(n_items),
            *draws,
        )
        skipped = seen.shape[-1], taken.shape[-1]
        call("softmax_draws", arrays, users, n_items, width, *skipped, size, negatives)
        return draws

    @cached_property
    def _panels(self) -> Tensor:
        return panels(self._items)


def log_shares(shown: Tensor, log_rest: Tensor) -> Tensor:
    """Turn the (B, K) scores of a slate's items into their log-probabilities in a single draw."""
    return shown - shown.logsumexp(1).logaddexp(log_rest)[:, None]


def log_probs_in_order(
    shown: Tensor, log_rest: Tensor, slates: Tensor, observation: Tensor
) -> Tensor:
    """Turn the (B, K) scores of slates into each draw's log-probability, given the earlier ones."""
    # A seen item is drawn only when no other is left, and then whatever its score.
    is_seen = within(slates, seen_items(observation))
    shown = shown.masked_fill(is_seen, EXCLUDED)
    # Draw k is from the slate's items k to K and the rest of the catalogue.
    totals = torch.cat([shown, log_rest[:, None]], 1).flip(1).logcumsumexp(1).flip(1)[:, :-1]
    return torch.sub(shown, totals).masked_fill(is_seen, 0)


def cross_entropies(
    scorer: ItemScorer, state: Tensor, batch: Batch, problem: Problem, temperature: float = 1
) -> Tensor:
    """Return the (R, K) losses of predicting the items that a batch shows."""
    queries = scorer.queries(state) / temperature
    softmax = ItemSoftmax.of(scorer, queries, batch.observation, problem)
    return -softmax.log_shares(queries, batch.slate)


def _weights(logits: Tensor) -> Tensor:
    return (logits - logits.amax(1, keepdim=True)).clamp_min_(_LOWEST_LOGIT).exp_()


def _inverse_cdf_draws(
    logits: Tensor, weights: Tensor, noise: Tensor, size: int, width: int
) -> Draws:
    """Draw from the first `width` columns by the logits' `weights`, overwriting those.

    A draw picks a block of columns, and then one of them. Only that block is summed again, so this
    costs far less than Gumbel noise on every column, and it stays exact for a peaked softmax.
    """
    blocks = weights.view(-1, _BLOCK)
    everyone = torch.arange(len(weights), device=weights.device)[:, None]
    sums = blocks.sum(1).view(len(weights), -1)
    starts = everyone * sums.shape[1]

    def pick(of_block: Tensor, of_column: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Turn two uniform numbers into a block, a place in it, and the block's weights."""
        totals = sums.cumsum(1)
        block = torch.searchsorted(totals, (1 - of_block) * totals[:, -1:])
        block.clamp_max_(sums.shape[1] - 1)  # After a divergence, NaN is beyond every total.
        members = blocks.index_select(0, (starts + block).flatten())
        totals = members.cumsum(1)
        place = torch.searchsorted(totals, (1 - of_column).view(-1, 1) * totals[:, -1:])
        return block, place.clamp_max_(_BLOCK - 1), members

    columns = []
    for slot in range(size):
        block, place, members = pick(*noise[..., slot, None].unbind(1))
        column = block * _BLOCK + place
        columns.append(column)
        if slot == 0:  # A weight is exp(logit) over a constant, which any one column gives.
            log_unit = logits.gather(1, column) - members.gather(1, place).log()
        weights.scatter_(1, column, 0)
        sums.scatter_(1, block, members.scatter_(1, place, 0).sum(1, keepdim=True))
    block, place, _ = pick(*noise[..., size:].unbind(1))
    log_rest = log_unit[:, 0] + sums.sum(1).clamp_min(_SEEN_WEIGHT).log()
    others = block * _BLOCK + place.view(block.shape)
    return Draws(
        torch.cat(columns, 1).clamp_max_(width - 1), log_rest, others.clamp_max_(width - 1)
    )


class _LogSumExp(torch.autograd.Function):
    """Computes logsumexp of `queries @ items.T` without the excluded items, in one (B, N) tensor.

    An item that is false in the optional (B, N) `allowed` is excluded too.
    Autograd would make six, and they would be most of an update's cost.
    """

    @staticmethod
    def forward(
        context: Any, queries: Tensor, items: Tensor, excluded: Tensor, allowed: Tensor | None
    ) -> Tensor:
        weights = (queries @ items.T).scatter_(1, excluded, EXCLUDED)
        if allowed is not None:
            weights.masked_fill_(~allowed, EXCLUDED)
        highest = weights.amax(1, keepdim=True)
        totals = weights.sub_(highest).clamp_min_(-60).exp_().sum(1, keepdim=True)
        context.save_for_backward(queries, items, weights, totals)
        return (highest + totals.log())[:, 0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        queries, items, weights, totals = context.saved_tensors
        scale = gradient[:, None] / totals
        return weights @ items * scale, weights.T @ (queries * scale), None, None
