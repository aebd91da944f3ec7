"""Our adaptation of RecSim's interest evolution (Ie et al., 2019)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kuaisim.data.history import Histories
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.models.base import Decay, Epochs, FittedSettings, QueryModel, Rate, Std
from kuaisim.simulator.response import Noise, Preset, State

_SHARPNESS = 4.0
"""Item vectors are small, so they are scaled by this to let one topic dominate the softmax."""
_CHUNK_USERS = 1024


class RecSimSettings(FittedSettings):
    """`width` is the number of topics."""

    own_spread: Std = 0.045
    feature_spread: Std = 0.16
    epochs: Epochs = 4
    learning_rate: Rate = 0.037
    weight_decay: Decay = 0.011


class RecSimModel(QueryModel):
    """An item is a mixture of topics and a quality. A user has an interest in each topic.

    Interests start from the profile. Each item moves an interest towards the feedback on that item,
    in proportion to the item's weight in the topic. Each behaviour has separate interests.
    """

    name = "recsim"
    settings_type = RecSimSettings

    def __init__(self, catalogue: Catalogue, settings: RecSimSettings, preset: Preset) -> None:
        super().__init__(catalogue, settings, preset)
        self.first_interests = nn.Linear(settings.hidden, self.behaviours * self.width)
        self.targets = nn.Linear(self.behaviours, self.behaviours, bias=False)
        with torch.no_grad():
            self.targets.weight.copy_(1.5 * torch.eye(self.behaviours))
        self.rate_logits = nn.Parameter(torch.zeros(self.behaviours, 1))

    def row_queries(self, rows: Histories, past_lengths: Tensor) -> Tensor:
        return _as_queries(self._interests(rows, rows.users, past_lengths))

    def start(self, histories: Histories) -> State:
        parts = []
        for users in torch.arange(histories.n_users).split(_CHUNK_USERS):
            rows = histories.select((histories.users >= users[0]) & (histories.users <= users[-1]))
            parts.append(self._interests(rows, users, rows.lengths[users]))
        queries = _as_queries(torch.cat(parts))
        return {"queries": queries, "origin": queries}

    def advance(
        self, state: State, slates: Tensor, feedback: Tensor, kappa: float, noise: Noise
    ) -> State:
        interests, updates = state["queries"][..., :-1], self._updates(slates, feedback)
        for kept, added in zip(*(part.unbind(1) for part in updates), strict=True):
            interests = kept * interests + added
        return state | {"queries": state["origin"].lerp(_as_queries(interests), kappa)}

    def _vectors(self, items: Tensor) -> Tensor:
        return (_SHARPNESS * items[..., : self.width]).softmax(-1)

    def _updates(self, items: Tensor, feedback: Tensor) -> tuple[Tensor, Tensor]:
        """Return (..., F, topics) terms of the update `interests <- kept * interests + added`."""
        rates = self.rate_logits.sigmoid() * self._vectors(self._items(items))[..., None, :]
        return 1 - rates, rates * self.targets(self._standardise(feedback))[..., None]

    def _interests(self, rows: Histories, users: Tensor, seen: Tensor) -> Tensor:
        """Return the (B, F, topics) interests of `users` after their first `seen` rows."""
        kept, added = self._updates(rows.items, rows.feedback)
        # This is a prefix scan: each pass doubles the number of updates that are composed.
        for power in range(int(rows.lengths.max()).bit_length()):
            reach = 2**power
            within = (rows.positions >= reach)[:, None, None]
            added = added + kept * added.roll(reach, 0) * within
            kept = kept * kept.roll(reach, 0).where(within, 1)
        last = (rows.starts[users] + seen) * (seen > 0)
        kept = pad(kept, (0, 0, 0, 0, 1, 0), value=1).index_select(0, last)
        added = pad(added, (0, 0, 0, 0, 1, 0)).index_select(0, last)
        first: Tensor = self.first_interests(self._profiles(users))
        return kept * first.view_as(kept) + added


def _as_queries(interests: Tensor) -> Tensor:
    """Append a zero bias, because this model has no user bias."""
    return pad(interests, (0, 1))
