"""Turns an observation into a flat float vector, using only what a policy may know."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag, pad

from kuaisim.core.native.calls import array, call, can_use, empty
from kuaisim.data.behaviours import unpack
from kuaisim.simulator.catalogue import VECTOR_WIDTH, Catalogue
from kuaisim.simulator.observation import FEEDBACK, HISTORY, ITEMS, PROGRESS, REQUEST, USER, WIDTH

LIMIT = 10.0
_PRIOR_ITEMS = 3
"""Means are shrunk as if the history had this many more items, all neutral."""


class Features(nn.Module):
    """Maps (B, WIDTH) observations to (B, `width`) floats between -10 and 10. It has no weights.

    A residual is a behaviour (0 or 1) minus the item's rate of it. The columns are the mean vector
    of the history's items, the same weighted by the primary behaviour's residuals, and each
    behaviour's mean residual. The `context` columns follow: this session's count of each behaviour,
    the progress counters, the history's length and the one-hot profile.

    Args:
        catalogue: The simulator's `Catalogue`.
        slate_size: K, by which it tells the history's requests apart.

    Example:
        ```python
        from kuaisim.extend import Features

        env = kuaisim.make("session", "sims/kuairand", users=4)
        features = Features(env.simulator.catalogue, slate_size=6)
        assert features(env.reset()).shape == (4, features.width)
        ```
    """

    items: Tensor
    primary_rates: Tensor
    patterns: Tensor
    scales: Tensor
    user_codes: Tensor
    requests_ago: Tensor

    def __init__(self, catalogue: Catalogue, slate_size: int) -> None:
        super().__init__()
        behaviours = len(catalogue.behaviours)
        rates = catalogue.base_rates
        self._primary = catalogue.behaviours.primary_index
        self._slate_size = slate_size
        self._profile_width = len(catalogue.user_attributes.names)
        items = catalogue.derived(_item_rows)
        scales = [  # They bring the columns to similar sizes, in the order of the docstring.
            torch.full((VECTOR_WIDTH,), 1.0),
            torch.full((VECTOR_WIDTH,), 8.0),
            2 / (rates * (1 - rates)).sqrt().clamp_min(0.1),
            torch.full((behaviours,), 1 / (2 * slate_size)),
            torch.tensor([1 / 10, 1 / 5, 1 / 5, 1 / HISTORY]),
            torch.ones(self._profile_width),
        ]
        buffers = {
            "items": items,
            "primary_rates": items[:, VECTOR_WIDTH + self._primary, None].contiguous(),
            "patterns": unpack(torch.arange(2**behaviours), behaviours),
            "requests_ago": torch.arange(HISTORY).flip(0).int() // slate_size,
            "scales": torch.cat(scales),
            # The last row is for a user who is not in the catalogue.
            "user_codes": pad(catalogue.user_attributes.codes.long(), (0, 0, 0, 1)),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)
        self.width = len(self.scales)
        """The number of columns."""
        self.context = slice(2 * VECTOR_WIDTH + behaviours, self.width)
        """The slice of the columns that do not summarise the whole history."""

    def forward(self, observation: Tensor) -> Tensor:
        if self.items.dtype is torch.float32 and can_use(observation):
            return self._natively(observation)
        items = observation[:, ITEMS] + 1  # The history's padding becomes 0.
        codes = observation[:, FEEDBACK].contiguous()  # Each bit of a code is one behaviour.
        residual = (codes >> self._primary & 1) - embedding(items, self.primary_rates)[..., 0]
        totals = embedding_bag(items, self.items, mode="sum")
        weighted = embedding_bag(items, self.items, mode="sum", per_sample_weights=residual)
        counts = embedding_bag(codes, self.patterns, mode="sum")
        residuals = counts - totals[:, VECTOR_WIDTH : VECTOR_WIDTH + counts.shape[1]]
        this_session = codes * (self.requests_ago < observation[:, REQUEST, None])
        length = totals[:, -1:]
        sums = torch.cat([totals[:, :VECTOR_WIDTH], weighted[:, :VECTOR_WIDTH], residuals], 1)
        profile = length.new_zeros(len(length), self._profile_width + 1)
        profile.scatter_(1, self.user_codes[observation[:, USER]], 1.0)
        parts = [
            sums / (length + _PRIOR_ITEMS),
            embedding_bag(this_session, self.patterns, mode="sum"),
            observation[:, PROGRESS].float(),
            length,
            profile[:, 1:],
        ]
        return torch.cat(parts, 1).mul_(self.scales).clamp_(-LIMIT, LIMIT)

    def _natively(self, observation: Tensor) -> Tensor:
        rows, items, codes = len(observation), self.items, self.user_codes
        features = empty(torch.float32, rows, self.width)
        arrays = (
            _kernel_input(observation),
            array(items, torch.float32, *items.shape),
            array(codes, torch.int64, *codes.shape),
            array(self.scales, torch.float32, self.width),
            features,
        )
        of_items = len(items) - 1, items.shape[1], self.patterns.shape[1], self._primary
        of_users = len(codes) - 1, codes.shape[1]
        call("history_features", arrays, rows, *of_items, self._slate_size, *of_users, self.width)
        return features


def _kernel_input(observation: Tensor) -> Tensor:
    return array(observation[..., :WIDTH], torch.int32, len(observation), WIDTH)


def _item_rows(catalogue: Catalogue) -> Tensor:
    """An item's row holds its vector, its rates and a 1 that counts it. Row 0 is for padding.

    Zeros before the 1 fill a row to a multiple of 8, which the kernel reads at once.
    """
    behaviours = len(catalogue.behaviours)
    width = VECTOR_WIDTH + 8 * (behaviours // 8 + 1)
    rows = catalogue.item_rates.new_zeros(1 + catalogue.n_items, width)
    rows[1:, :VECTOR_WIDTH] = catalogue.item_vectors
    rows[1:, VECTOR_WIDTH : VECTOR_WIDTH + behaviours] = catalogue.item_rates
    rows[1:, -1] = 1
    return rows


class TopicFeatures(nn.Module):
    """Maps (B, WIDTH) observations to (B, `count`, `width`) floats. It has no weights.

    An item's topic is its first value of the attribute, and the items with none share one. The
    columns count a topic's items in the last slate and in this session, halving with each request;
    its clicks in the same two ways and in the whole session; and its clicks before the session.

    Args:
        catalogue: The simulator's `Catalogue`.
        slate_size: K, by which it tells the history's requests apart.
        attribute: The item attribute that gives the topics.

    Example:
        ```python
        from kuaisim.extend import TopicFeatures

        env = kuaisim.make("session", "sims/kuairand", users=4)
        topics = TopicFeatures(env.simulator.catalogue, slate_size=6, attribute="tag")
        assert topics(env.reset()).shape == (4, topics.count, topics.width)
        ```
    """

    LAST_SHOWN = 0
    SESSION_CLICKS = 4
    width = 6
    """The number of columns of each topic, which is 6."""

    topics: Tensor
    requests_ago: Tensor

    def __init__(self, catalogue: Catalogue, slate_size: int, attribute: str) -> None:
        super().__init__()
        found = catalogue.item_attribute(attribute)
        self._primary = catalogue.behaviours.primary_index
        self._slate_size = slate_size
        self.count = len(found.values) + 1
        """The number of topics, including the one for items with no value."""
        # The last entry is for the history's padding, which has the index -1.
        self.register_buffer("topics", pad(found.first, (0, 1)), persistent=False)
        requests_ago = torch.arange(HISTORY).flip(0) // slate_size
        self.register_buffer("requests_ago", requests_ago, persistent=False)

    def forward(self, observation: Tensor) -> Tensor:
        if can_use(observation):
            rows, topics = len(observation), array(self.topics, torch.int64, len(self.topics))
            totals = empty(torch.float32, TopicFeatures.width, rows, self.count)
            sizes = rows, len(topics) - 1, self.count, self._primary, self._slate_size
            call("topic_features", (_kernel_input(observation), topics, totals), *sizes)
            return totals.permute(1, 2, 0)
        items = observation[:, ITEMS].long()
        clicks = (observation[:, FEEDBACK] >> self._primary & 1).float()
        in_session = (self.requests_ago < observation[:, REQUEST, None]).float()
        in_last_slate = in_session * (self.requests_ago == 0)
        fading = 0.5**self.requests_ago
        session_clicks = in_session * clicks
        columns = [
            in_last_slate,
            in_session * fading,
            in_last_slate * clicks,
            session_clicks * fading,
            session_clicks / 2,
            (clicks - session_clicks) / 2,
        ]
        totals = clicks.new_zeros(self.width, len(items), self.count)
        totals.scatter_add_(2, self.topics[items].expand(self.width, -1, -1), torch.stack(columns))
        return totals.permute(1, 2, 0) / 2
