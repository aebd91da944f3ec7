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
    Spread,
    scorer,
)
from kuaisim.simulator.response import Noise, Preset, State

_ROUND_ROWS = 2048
_CRITIC_LEARNING_RATE = 3e-3


class VirtualTaobaoSettings(FittedSettings):
    own_spread: Spread = 0.29
    feature_spread: Spread = 0.28
    epochs: Epochs = 4
    learning_rate: Rate = 0.0041
    weight_decay: Decay = 1.3
    dropout: Dropout = 0.4
    rounds: int = Field(200, ge=0, le=100_000)
    """Of adversarial imitation."""
    imitation_rate: Rate = 3.1e-05
    """The policy's learning rate in those."""


class VirtualTaobaoModel(QueryModel):
    """A customer is a policy of their profile alone, which never changes.

    It is cloned from the log, then rewarded for feedback that a critic takes for the logged one.
    The platform's side is not imitated: the items are those of the log.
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

    def advance(
        self, state: State, slates: Tensor, feedback: Tensor, kappa: float, noise: Noise
    ) -> State:
        return state

    def refine(self, rows: Histories) -> None:
        """GAIL over one step. Each of two draws of a row is the other's baseline in REINFORCE."""
        hidden = self.settings.hidden
        critic = scorer(hidden + self.item_width, hidden, self.behaviours, dropout=0)
        judging = torch.optim.Adam(critic.parameters(), _CRITIC_LEARNING_RATE)
        learned = [parameter for parameter in self.parameters() if parameter.requires_grad]
        imitating = torch.optim.Adam(learned, self.settings.imitation_rate)
        self.train()
        for _ in range(self.settings.rounds):
            batch = rows.select(torch.randint(len(rows), (_ROUND_ROWS,)).sort().values)
            scores = self.row_scores(batch, batch.positions)
            with torch.no_grad():
                draws = [self.link.draw(scores, torch.rand_like(scores)) for _ in range(2)]
                context = torch.cat([self._profiles(batch.users), self._items(batch.items)], 1)
            # The critic learns to rate a row's logged feedback above a drawn one.
            slopes = critic(context)
            logged, first, second = (
                (slopes * self._surprise(feedback)).sum(1) for feedback in (batch.feedback, *draws)
            )
            judging.zero_grad()
            softplus(first - logged).mean().backward()
            judging.step()

            surprisals = [self.link.losses(scores, feedback).sum(1) for feedback in draws]
            advantage = (first - second).detach() / 2
            imitating.zero_grad()
            loss = (advantage * (surprisals[0] - surprisals[1])).mean()
            (loss - self.log_prior() / len(rows)).backward()
            imitating.step()

    def _queries(self, users: Tensor) -> Tensor:
        queries: Tensor = self.policy(self._profiles(users))
        return queries.view(len(users), self.behaviours, -1)
