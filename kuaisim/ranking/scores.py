"""Each user's scores of a few items."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from kuaisim.core.native.calls import NONE, array, call, can_use, empty


def item_scores(queries: Tensor, vectors: Tensor, items: Tensor) -> Tensor:
    """Return the (B, K) dot products of (B, D) queries with the (N, D) vectors of (B, K) items."""
    is_single = queries.dtype is vectors.dtype is torch.float32
    if is_single and items.dim() == 2 and len(items) == len(queries) and can_use(queries):
        users, width = len(queries), vectors.shape[-1]
        scores: Tensor = _ItemScores.apply(  # type: ignore[no-untyped-call]
            array(queries, torch.float32, users, width),
            array(vectors, torch.float32, len(vectors), width),
            array(items, torch.int64, *items.shape),
        )
        return scores
    return (embedding(items, vectors) * queries[:, None]).sum(2)


class _ItemScores(torch.autograd.Function):
    """The kernels make no (B, K, D) tensor, which would take most of an update's time."""

    @staticmethod
    def forward(context: Any, queries: Tensor, vectors: Tensor, items: Tensor) -> Tensor:
        context.save_for_backward(queries, vectors, items)
        context.save_for_forward(queries, vectors, items)
        scores = empty(torch.float32, *items.shape)
        arrays = queries, vectors, items, scores, NONE, NONE
        call("item_scores", arrays, len(items), *vectors.shape, items.shape[1])
        return scores

    @staticmethod
    def jvp(context: Any, *tangents: Tensor) -> Tensor:
        queries, vectors, items = context.saved_tensors
        return item_scores(tangents[0], vectors, items) + item_scores(queries, tangents[1], items)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, vectors, items = context.saved_tensors
        if torch.is_grad_enabled() or not can_use(gradient):  # As for a second derivative.
            products = (gradient[..., None] * queries[:, None]).reshape(
                items.numel(), vectors.shape[1]
            )
            of_vectors = torch.zeros_like(vectors).index_add(0, items.flatten(), products)
            return (gradient[..., None] * vectors[items]).sum(1), of_vectors, None
        pairs = zip((queries, vectors), context.needs_input_grad, strict=False)
        totals = [torch.zeros_like(given) if is_needed else NONE for given, is_needed in pairs]
        arrays = queries, vectors, items, array(gradient, torch.float32, *items.shape), *totals
        call("item_score_gradients", arrays, len(items), *vectors.shape, items.shape[1])
        return *(None if total is NONE else total for total in totals), None
