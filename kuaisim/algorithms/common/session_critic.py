"""A critic of the session task, which learns both a state's value and whether the user leaves."""

import torch
from torch import Tensor, nn

from kuaisim.algorithms.common.layers import mlp
from kuaisim.algorithms.encoders import STATE
from kuaisim.envs.features import TopicFeatures
from kuaisim.simulator.observation import FEEDBACK, REQUEST

_HIDDEN = 16
_FADING = 0.75
_STATE_SCALE = 0.3
"""The encoded state has many columns of size 1, which would drown the few others."""
_START = (0.5, -2.0)
"""Before it learns, a state has about this value and this logit of leaving."""


class SessionCritic(nn.Module):
    """Reads the encoded state, the topics, and the traits of the items that were just clicked.

    All topics go through one small network, so what it learns of one holds for the others.
    """

    weights_by_age: Tensor

    def __init__(
        self, encoder: nn.Module, topics: TopicFeatures, primary: int, n_traits: int
    ) -> None:
        super().__init__()
        self.encoder, self.topics, self._primary = encoder, topics, primary
        ages = topics.requests_ago
        by_age = torch.stack([(ages == 0).float(), _FADING**ages])
        self.register_buffer("weights_by_age", by_age, persistent=False)
        self.of_topic = nn.Linear(topics.width + 1, _HIDDEN)
        width = 2 * _HIDDEN + len(by_age) * (n_traits + 1)
        self.head = mlp(STATE + width, 64, 2)
        self.direct = nn.Linear(width, 2)
        nn.init.zeros_(self.direct.weight)
        self.direct.bias = nn.Parameter(torch.tensor(_START))

    def forward(self, observation: Tensor, interests: Tensor, traits: Tensor) -> Tensor:
        """Return the (2, B) values of going on, and logits of having left at the last request.

        `interests` is (B, topics), and `traits` is (B, H, n_traits), for the history's items.
        """
        in_session = self.topics.requests_ago < observation[:, REQUEST, None]
        clicks = in_session * (observation[:, FEEDBACK] >> self._primary & 1)
        recent = clicks[:, None] * self.weights_by_age
        topics = torch.cat([self.topics(observation), interests[..., None]], 2)
        hidden = self.of_topic(2 * topics).relu()
        # The factors bring the columns to similar sizes.
        parts = [
            hidden.amax(1),
            4 * hidden.mean(1),
            (recent @ traits).flatten(1),
            recent.sum(2) / 4,
        ]
        summary = torch.cat(parts, 1)
        state = _STATE_SCALE * self.encoder(observation)
        outputs: Tensor = self.head(torch.cat([state, summary], 1)) + self.direct(summary)
        return outputs.T
