"""The original KuaiSim's response model (Zhao et al., 2023): a causal transformer."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from kuaisim.core.devices import can_synchronise
from kuaisim.data.behaviours import pack, unpack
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
    Width,
    scorer,
)
from kuaisim.simulator.response import Noise, Preset, State

_WINDOW, _STRIDE, _HEADS = 50, 25, 4
_LENGTHS = (-1, 8, 16, 32, _WINDOW)
"""Windows are encoded in groups of similar length, because most logged histories are short."""
_CHUNK_USERS = 128
"""This many users' windows fit in the CPU's cache."""


class TransformerSettings(FittedSettings):
    width: Width = 8
    own_spread: Std = 0.14
    feature_spread: Std = 0.15
    epochs: Epochs = 4
    learning_rate: Rate = 0.0095
    weight_decay: Decay = 0.021
    tokens: int = Field(48, ge=4, le=1024, multiple_of=_HEADS)
    """The width of a token: half for the item, and half for its feedback."""
    dropout: Dropout = 0.0
    """The dropout rate in training."""


class TransformerModel(QueryModel):
    """Two layers with four heads encode the last 50 rows. An MLP combines that with the profile.

    In training, one window serves all the rows in its later half. So a row deep in a long history
    sees its last 26 to 50 rows.
    """

    name = "transformer"
    settings_type = TransformerSettings

    def __init__(self, catalogue: Catalogue, settings: TransformerSettings, preset: Preset) -> None:
        super().__init__(catalogue, settings, preset)
        size, queries = settings.tokens, self.behaviours * (self.width + 1)
        self.item_tokens = nn.Linear(self.item_width, size // 2)
        self.feedback_tokens = nn.Linear(self.behaviours, size // 2)
        self.places = nn.Parameter(torch.zeros(1 + _WINDOW, size))
        self.first, self.second = _Layer(size), _Layer(size)
        self.dropout = nn.Dropout(settings.dropout)
        self.scorer = scorer(size + settings.hidden, settings.hidden, queries, settings.dropout)

    def row_queries(self, rows: Histories, past_lengths: Tensor) -> Tensor:
        skipped = (past_lengths - _WINDOW + _STRIDE - 1).clamp_min(0) // _STRIDE * _STRIDE
        firsts, windows = (rows.starts[rows.users] + skipped).unique(return_inverse=True)
        seen = past_lengths - skipped
        lengths = torch.zeros_like(firsts).scatter_reduce(0, windows, seen, "amax")
        encoded = self._encode(*_windows(rows, firsts), lengths)
        return self._head(encoded[windows, seen], self._profiles(rows.users))

    def start(self, histories: Histories) -> State:
        lengths = histories.lengths.clamp_max(_WINDOW)
        items, codes = _windows(histories, histories.starts + histories.lengths - lengths)
        encoded = self._encode_last(items, codes, lengths)
        profile = self._profiles(torch.arange(histories.n_users))
        window = {"items": items, "codes": codes, "lengths": lengths, "encoded": encoded}
        summaries = {"origin": encoded, "summary": encoded, "profile": profile}
        return window | summaries | {"queries": self._head(encoded, profile)}

    def advance(
        self, state: State, slates: Tensor, feedback: Tensor, kappa: float, noise: Noise
    ) -> State:
        """Move the summary by the change in the window's encoding, and then apply `kappa`."""
        size = slates.shape[1]
        ends = state["lengths"][:, None] + torch.arange(size)
        lengths = (state["lengths"] + size).clamp_max(_WINDOW)
        kept = (state["lengths"] + size - lengths)[:, None] + torch.arange(_WINDOW)
        items, codes = (
            pad(state[name], (0, size)).scatter(1, ends, new).gather(1, kept)
            for name, new in (("items", slates), ("codes", pack(feedback)))
        )
        encoded = self._encode_last(items, codes, lengths)
        summary = state["origin"].lerp(state["summary"] + encoded - state["encoded"], kappa)
        window = {"items": items, "codes": codes, "lengths": lengths, "encoded": encoded}
        queries = self._head(summary, state["profile"])
        return state | window | {"summary": summary, "queries": queries}

    def _encode_last(self, items: Tensor, codes: Tensor, lengths: Tensor) -> Tensor:
        size = _CHUNK_USERS if can_synchronise() else len(items)
        chunks = (column.split(size) for column in (items, codes, lengths))
        parts = zip(*chunks, strict=True)
        return torch.cat([self._encode(i, c, n, only_last=True)[:, 0] for i, c, n in parts])

    def _encode(
        self, items: Tensor, codes: Tensor, lengths: Tensor, only_last: bool = False
    ) -> Tensor:
        """Encode M windows as (M, 1 + 50, tokens). [m, i] has seen window m's first i rows."""
        encoded = torch.zeros(len(items), 1 if only_last else 1 + _WINDOW, self.places.shape[1])
        for group, length in _groups(lengths):
            feedback = self._standardise(unpack(codes[group, :length], self.behaviours))
            shown = self.item_tokens(self._items(items[group, :length]))
            tokens = self.dropout(torch.cat([shown, self.feedback_tokens(feedback)], 2))
            tokens = self.first(pad(tokens, (0, 0, 1, 0)) + self.places[: 1 + length])
            encoded[group, : 1 + length] = self.second(
                tokens, lengths[group] if only_last else None
            )
        return encoded

    def _head(self, summaries: Tensor, profiles: Tensor) -> Tensor:
        queries: Tensor = self.scorer(torch.cat([self.dropout(summaries), profiles], 1))
        return queries.view(len(queries), self.behaviours, -1)


class _Layer(nn.Module):
    """A causal, pre-norm transformer layer."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.before = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 3 * size))
        self.after = nn.Linear(size, size)
        self.mlp = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, 2 * size), nn.ReLU(), nn.Linear(2 * size, size)
        )

    def forward(self, tokens: Tensor, only: Tensor | None = None) -> Tensor:
        """Transform (M, L, size) tokens. With `only`, compute just that position of each window."""
        queries, keys, values = self.before(tokens).unflatten(2, (3, _HEADS, -1)).unbind(2)
        mask = None
        if only is not None:
            position = (torch.arange(len(tokens))[:, None], only[:, None])
            mask = torch.arange(tokens.shape[1]) <= only[:, None, None, None]
            tokens, queries = tokens[position], queries[position]
        queries, keys, values = (part.transpose(1, 2) for part in (queries, keys, values))
        attended = scaled_dot_product_attention(queries, keys, values, mask, is_causal=mask is None)
        tokens = tokens + self.after(attended.transpose(1, 2).flatten(2))
        output: Tensor = tokens + self.mlp(tokens)
        return output


def _groups(lengths: Tensor) -> Iterator[tuple[Tensor | slice, int]]:
    """Yield each group of windows with its greatest length. Grouping has to read the lengths."""
    if not can_synchronise():
        yield slice(None), _WINDOW
        return
    for shorter, length in pairwise(_LENGTHS):
        group = ((lengths > shorter) & (lengths <= length)).nonzero()[:, 0]
        if len(group):
            yield group, length


def _windows(rows: Histories, firsts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the items and feedback codes of 50 rows from each start, even past the user's last."""
    index = (firsts[:, None] + torch.arange(_WINDOW)).clamp_max(len(rows) - 1)
    return rows.items[index], pack(rows.feedback)[index]
