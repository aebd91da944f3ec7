"""Learns a user's interest in each topic from the session's feedback, and shortlists by it."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kuaisim.envs.features import TopicFeatures
from kuaisim.ranking.seen import seen_items
from kuaisim.ranking.topk import top_scores
from kuaisim.simulator.observation import FEEDBACK, ITEMS, REQUEST

_PRIORS = (3.0, 12.0)
"""A topic's counts are shrunk as if it had had this many more items."""
_STEP = 8
"""An interest is a few logits for a rate of 1, so its weights move this many times as fast."""
_MOST_TOPICS = 256
"""The shortlist ranks one topic at a time, which would be slow with more than these."""


class TopicInterests(nn.Module):
    """Maps observations to what each topic adds to a logit. All topics share its few weights."""

    same_request: Tensor
    order: Tensor
    places: Tensor
    priors: Tensor

    def __init__(self, features: TopicFeatures, primary: int) -> None:
        super().__init__()
        self.features, self._primary = features, primary
        topics, requests_ago = features.topics[:-1], features.requests_ago
        order, sizes = topics.argsort(stable=True), topics.bincount()
        self._spans = list(pairwise(accumulate(sizes[sizes > 0].tolist(), initial=0)))
        same_request = (requests_ago == requests_ago[:, None]).float()
        buffers = {
            # The last entry is for the history's padding, which has the index -1.
            "places": pad(order.argsort(), (0, 1), value=len(order)),
            "order": order,
            "same_request": same_request / same_request.sum(0),
            "priors": torch.tensor(_PRIORS),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)
        self.weights = nn.Parameter(torch.zeros(3, len(_PRIORS)))

    def forward(self, observation: Tensor) -> Tensor:
        """Return the (B, topics) logits."""
        shown = (self.features.requests_ago < observation[:, REQUEST, None]).float()
        clicks = shown * (observation[:, FEEDBACK] >> self._primary & 1)
        # A request at which nothing is clicked says less about any one topic.
        of_request = clicks @ self.same_request
        values = torch.stack([shown, 2 * clicks - shown, 2 * (clicks - of_request)])
        topics = self.features.topics[observation[:, ITEMS]].expand_as(values)
        counts = shown.new_zeros(*values.shape[:2], self.features.count).scatter_add_(
            2, topics, values
        )
        rates = counts[:, None] / (counts[0] + self.priors[:, None, None])
        logits: Tensor = _STEP * torch.tensordot(self.weights, rates, 2)
        return logits

    def fills(self, size: int, per_topic: int) -> bool:
        """Whether there are enough topics for `shortlist`, and not too many."""
        offered = sum(min(per_topic, stop - start) for start, stop in self._spans)
        return offered >= size and len(self._spans) <= _MOST_TOPICS

    @torch.no_grad()
    def shortlist(
        self, queries: Tensor, vectors: Tensor, observation: Tensor, size: int, per_topic: int
    ) -> Tensor:
        """Return the (B, size) best unseen items by their scores and their topics' logits.

        Left to itself, a ranking fills up with the favourite topic, and leaves no choice of others.
        """
        scores = queries @ pad(vectors[self.order], (0, 0, 0, 1)).T
        scores.scatter_(1, self.places[seen_items(observation)], torch.finfo(scores.dtype).min)
        best = [
            start + top_scores(scores[:, start:stop], min(per_topic, stop - start))
            for start, stop in self._spans
        ]
        places = torch.cat(best, 1)
        items = self.order[places]
        values = scores.gather(1, places) + self(observation).gather(1, self.features.topics[items])
        return items.gather(1, top_scores(values, size))
