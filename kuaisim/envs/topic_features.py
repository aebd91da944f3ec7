"""What an observation's history says about each topic."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kuaisim.envs.observation import FEEDBACK, HISTORY, ITEMS, REQUEST
from kuaisim.simulator.catalogue import Catalogue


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

    LAST_SHOWN, SESSION_CLICKS = 0, 4
    width = 6
    """The number of columns of each topic, which is 6."""

    topics: Tensor
    requests_ago: Tensor

    def __init__(self, catalogue: Catalogue, slate_size: int, attribute: str) -> None:
        super().__init__()
        found = catalogue.item_attribute(attribute)
        self.count, self._primary = len(found.values) + 1, catalogue.behaviours.primary_index
        """The number of topics, including the one for items with no value."""
        # The last entry is for the history's padding, which has the index -1.
        self.register_buffer("topics", pad(found.first, (0, 1)), persistent=False)
        requests_ago = torch.arange(HISTORY).flip(0) // slate_size
        self.register_buffer("requests_ago", requests_ago, persistent=False)

    def forward(self, observation: Tensor) -> Tensor:
        items, ago = observation[:, ITEMS].long(), self.requests_ago
        clicks = (observation[:, FEEDBACK] >> self._primary & 1).float()
        in_session = (ago < observation[:, REQUEST, None]).float()
        last, fading, recent_clicks = in_session * (ago == 0), 0.5**ago, in_session * clicks
        columns = [last, in_session * fading, last * clicks, recent_clicks * fading]
        columns += [recent_clicks / 2, (clicks - recent_clicks) / 2]
        totals = clicks.new_zeros(self.width, len(items), self.count)
        totals.scatter_add_(2, self.topics[items].expand(self.width, -1, -1), torch.stack(columns))
        return totals.permute(1, 2, 0) / 2
