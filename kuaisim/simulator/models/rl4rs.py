"""Our adaptation of RL4RS's simulator (Wang et al., 2023), which is built on DIEN."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kuaisim.data.history import Histories
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.models.base import (
    Decay,
    Dropout,
    FittedModel,
    FittedSettings,
    Rate,
    Std,
    Width,
    scorer,
)
from kuaisim.simulator.response import Noise, Preset, State

_WINDOW = 16
_MASKED = -1e4
"""The attention logit of an empty slot in the memory."""


class RL4RSSettings(FittedSettings):
    own_spread: Std = 0.16
    feature_spread: Std = 0.039
    learning_rate: Rate = 0.014
    weight_decay: Decay = 0.052
    interests: Width = 16
    """The width of the GRU."""
    dropout: Dropout = 0.1
    """The dropout rate in training."""


class RL4RSModel(FittedModel):
    """A GRU turns the history into interests, and the item to be scored attends to the last 16.

    In a rollout it also attends to the last 16 simulated interests, whose weights decay by kappa.
    """

    name = "rl4rs"
    settings_type = RL4RSSettings

    def __init__(self, catalogue: Catalogue, settings: RL4RSSettings, preset: Preset) -> None:
        super().__init__(catalogue, settings, preset)
        size, hidden = settings.interests, settings.hidden
        self.gru = nn.GRUCell(self.item_width + self.behaviours, size)
        with torch.no_grad():  # Start with a long memory: the update gate keeps most of the state.
            self.gru.bias_hh[size : 2 * size] = torch.linspace(1, 3, size)
        self.attention = nn.Linear(self.item_width, size, bias=False)
        self.attended = nn.Linear(size, self.item_width, bias=False)
        nn.init.normal_(self.attended.weight, std=0.01)
        self.dropout = nn.Dropout(settings.dropout)
        self.scorer = scorer(size + hidden, hidden, self.item_width, settings.dropout)
        self.gates = nn.Parameter(0.5 + 0.3 * torch.randn(self.behaviours, self.width))

    def row_scores(self, rows: Histories, past_lengths: Tensor) -> Tensor:
        state = self._state_after(rows, rows.users, past_lengths)
        return self.scores(state, rows.items[:, None], self.behaviours)[:, 0]

    def start(self, histories: Histories) -> State:
        state = self._state_after(histories, torch.arange(histories.n_users), histories.lengths)
        return state | {
            "memory": pad(state["memory"], (0, 0, 0, _WINDOW)),
            "weights": pad(state["weights"], (0, _WINDOW), value=_MASKED),
            "origin": state["interest"],
        }

    def advance(
        self, state: State, slates: Tensor, feedback: Tensor, kappa: float, noise: Noise
    ) -> State:
        interests = [state["interest"]]
        for row in self._inputs(slates, feedback).unbind(1):
            interests.append(self.gru(row, interests[-1]))
        memory = torch.cat([state["memory"], torch.stack(interests[1:], 1)], 1)
        weights = pad(state["weights"], (0, slates.shape[1]))
        faded = weights[:, -_WINDOW:] + weights.new_full((), kappa).log()
        return state | {
            "interest": state["origin"].lerp(interests[-1], kappa),
            "memory": torch.cat([memory[:, :_WINDOW], memory[:, -_WINDOW:]], 1),
            "weights": torch.cat([weights[:, :_WINDOW], faded.clamp_min(_MASKED)], 1),
        }

    def scores(self, state: State, slates: Tensor | None, behaviours: int) -> Tensor:
        items, memory = self._items(slates), state["memory"]
        logits = self.attention(items) @ memory.mT + state["weights"][:, None]
        attended = self.attended(self.dropout(logits.softmax(2) @ memory))
        general = self.scorer(torch.cat([self.dropout(state["interest"]), state["profile"]], 1))
        users, width = attended + general[:, None], self.width
        matches = (users[..., :width] * items[..., :width]) @ self.gates[:behaviours].T
        scores: Tensor = matches + (users[..., width:] + items[..., width:])[..., :behaviours]
        return scores

    def _state_after(self, rows: Histories, users: Tensor, seen: Tensor) -> State:
        """Return the state of each of `users` after their first `seen` rows."""
        positions = seen[:, None] - _WINDOW + torch.arange(_WINDOW)
        known = positions >= 0
        interests = pad(self._interests(rows), (0, 0, 1, 0))
        index = (1 + rows.starts[users, None] + positions) * known
        memory = interests.index_select(0, index.flatten()).view(len(users), _WINDOW, -1)
        weights = _MASKED * ~known
        weights[:, -1] = 0  # With no history, attention rests on the first, empty interest.
        profile = self._profiles(users)
        return {"interest": memory[:, -1], "memory": memory, "weights": weights, "profile": profile}

    def _interests(self, rows: Histories) -> Tensor:
        """Return the (R, interests) GRU outputs. Each step runs all users, longest first."""
        ranks = rows.lengths.argsort(descending=True, stable=True).argsort()
        order = (rows.positions * rows.n_users + ranks[rows.users]).argsort()
        counts = rows.positions.bincount().tolist()
        interests = [torch.zeros(counts[0], self.gru.hidden_size)]
        for step in self._inputs(rows.items[order], rows.feedback[order]).split(counts):
            interests.append(self.gru(step, interests[-1][: len(step)]))
        return torch.cat(interests[1:]).index_select(0, order.argsort())

    def _inputs(self, items: Tensor, feedback: Tensor) -> Tensor:
        return torch.cat([self._items(items), self._standardise(feedback)], -1)
