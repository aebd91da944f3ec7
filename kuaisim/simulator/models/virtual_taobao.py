"""Our adaptation of Virtual-Taobao's customer policy (Shi et al., 2019)."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import softplus

from kuaisim.data.history import Histories
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.models.base import (
    Decay,
    Dropout,
    Epochs,
    FittedSettings,
    QueryModel,
    Rate,
    Std,
    scorer,
)
from kuaisim.simulator.response import Preset, State

_ROUND_ROWS = 2048
_CRITIC_LEARNING_RATE = 3e-3


class VirtualTaobaoSettings(FittedSettings):
    own_spread: Std = 0.29
    feature_spread: Std = 0.28
    epochs: Epochs = 4
    learning_rate: Rate = 0.0041
    weight_decay: Decay = 1.3
    dropout: Dropout = 0.4
    """The dropout rate in training."""
    rounds: int = Field(200, ge=0, le=100_000)
    """The number of rounds of adversarial imitation."""
    imitation_rate: Rate = 3.1e-05
    """The policy's learning rate in those rounds."""


class VirtualTaobaoModel(QueryModel):
    """A customer is a policy that depends only on their profile, and never changes.

    It is trained by behaviour cloning, and then rewarded for feedback that a critic mistakes for
    logged feedback. The logging policy is not imitated: the items are those of the log.
    """

    name = "virtual_taobao"
    settings_type = VirtualTaobaoSettings

    settings: VirtualTaobaoSettings

    def __init__(
        self, catalogue: Catalogue, settings: VirtualTaobaoSettings, preset: Preset
    ) -> None:
        super().__init__(catalogue, settings, preset)
        queries = self.behaviours * (self.width + 1)
        self.policy = scorer(settings.hidden, settings.hidden, queries, settings.dropout)

    def row_queries(self, rows: Histories, past_lengths: Tensor) -> Tensor:
        return self._queries(rows.users)

    def start(self, histories: Histories) -> State:
        return {"queries": self._queries(torch.arange(histories.n_users))}

    def refine(self, rows: Histories) -> None:
        """Run one-step GAIL by REINFORCE. Each of a row's two draws is the other's baseline."""
        hidden = self.settings.hidden
        critic = scorer(hidden + self.item_width, hidden, self.behaviours, dropout=0)
        critic_optimizer = torch.optim.Adam(critic.parameters(), _CRITIC_LEARNING_RATE)
        learned = [parameter for parameter in self.parameters() if parameter.requires_grad]
        policy_optimizer = torch.optim.Adam(learned, self.settings.imitation_rate)
        self.train()
        for _ in range(self.settings.rounds):
            batch = rows.select(torch.randint(len(rows), (_ROUND_ROWS,)).sort().values)
            scores = self.logged_scores(batch, batch.positions)
            with torch.no_grad():
                draws = [self.link.draw(scores, torch.rand_like(scores)) for _ in range(2)]
                context = torch.cat([self._profiles(batch.users), self._items(batch.items)], 1)
            # The critic learns to rate a row's logged feedback above a drawn one.
            slopes = critic(context)
            logged, first, second = (
                (slopes * self._standardise(feedback)).sum(1)
                for feedback in (batch.feedback, *draws)
            )
            critic_optimizer.zero_grad()
            softplus(first - logged).mean().backward()
            critic_optimizer.step()

            surprisals = [self.link.losses(scores, feedback).sum(1) for feedback in draws]
            advantage = (first - second).detach() / 2
            policy_optimizer.zero_grad()
            loss = (advantage * (surprisals[0] - surprisals[1])).mean()
            (loss - self.log_prior() / len(rows)).backward()
            policy_optimizer.step()

    def _queries(self, users: Tensor) -> Tensor:
        queries: Tensor = self.policy(self._profiles(users))
        return queries.view(len(users), self.behaviours, -1)
