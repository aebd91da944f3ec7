"""The default response model: a user is a set of fading averages of what they did."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag, logsigmoid, silu

from kuaisim.data.history import Histories
from kuaisim.settings import Settings
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.fitted import FittedModel
from kuaisim.simulator.response import Noise, State

# Standard deviations of the Gaussian priors. An item's own vector is held close to zero, so that
# it moves only where many rows support it and features explain the rest.
_OWN_VECTOR_SPREAD = 0.07
_OWN_BIAS_SPREAD = 0.4
_FEATURE_SPREAD = 0.08


class RecurrentSettings(Settings):
    width: int = 32
    """D, of item vectors, queries and traces."""
    hidden: int = 64
    dropout: float = 0.25


class RecurrentModel(FittedModel):
    """A linear recurrence over (item, feedback) pairs, read by a small network.

    Each of D channels keeps a trace, `trace <- decay * trace + evidence`, and the mass of its
    weights, with its own learned decay. The network reads `trace / (mass + prior mass)`: a weighted
    mean of bounded evidence, shrunk towards zero. So unlike a GRU's, the state cannot leave the
    range that was seen in fitting, however long a rollout is; and K items are one weighted sum.

    The network joins those means with the profile, and gives a query and a bias per behaviour:
    `score[f] = (gates[f] * query) . item vector + user's bias[f] + item's bias[f]`.
    """

    name = "recurrent"
    settings_type = RecurrentSettings

    user_codes: Tensor
    item_codes: Tensor
    centre: Tensor
    spread: Tensor
    item_table: Tensor
    evidence_table: Tensor

    def __init__(self, catalogue: Catalogue, settings: RecurrentSettings) -> None:
        super().__init__(catalogue, settings)
        width, behaviours = settings.width, len(catalogue.behaviours)
        self.width = width
        both = width + behaviours  # A vector, then a bias for each behaviour.

        features = 0.05 * torch.randn(len(catalogue.item_attributes.names) + 1, both)
        own = 0.01 * torch.randn(catalogue.n_items, both)
        features[:, width:] = own[:, width:] = 0
        self.item_features, self.item_own = nn.Parameter(features), nn.Parameter(own)
        profiles = 0.02 * torch.randn(len(catalogue.user_attributes.names) + 1, settings.hidden)
        self.user_features = nn.Parameter(profiles)

        self.item_evidence = nn.Linear(both, 2 * width, bias=False)
        self.feedback_evidence = nn.Linear(behaviours, width)
        self.feedback_gate = nn.Linear(behaviours, width, bias=False)
        self.decay_logits = nn.Parameter(torch.linspace(2, 5, width))
        self.log_prior_mass = nn.Parameter(torch.ones(width))

        self.dropout = nn.Dropout(settings.dropout)
        self.hidden = nn.Linear(width, settings.hidden)
        self.output = nn.Linear(settings.hidden, both, bias=False)
        self.shortcut = nn.Linear(width, both, bias=False)
        self.gates = nn.Parameter(0.5 + 0.3 * torch.randn(behaviours, width))
        for layer in (self.output, self.shortcut):
            nn.init.normal_(layer.weight, std=0.01)

        rates = catalogue.base_rates
        for name, tensor in {
            "user_codes": catalogue.user_attributes.codes,
            "item_codes": catalogue.item_attributes.codes,
            "centre": rates,
            "spread": (rates * (1 - rates)).sqrt().clamp_min(0.1),
            "item_table": torch.empty(0),
            "evidence_table": torch.empty(0),
        }.items():
            self.register_buffer(name, tensor, persistent=False)

    def train(self, mode: bool = True) -> Self:
        """Leaving training mode fills the per-item tables that a rollout looks up."""
        if not mode:
            with torch.no_grad():
                self.item_table = self._items(torch.arange(len(self.item_own)))
                self.evidence_table = self.item_evidence(self.item_table)
        return super().train(mode)

    def start(self, histories: Histories) -> State:
        log_decay = logsigmoid(self.decay_logits)
        traces = torch.zeros(histories.n_users, self.width)
        ages = histories.ages
        for first in range(0, len(histories), 65_536):  # In parts, to bound the memory.
            part = slice(first, first + 65_536)
            rows = histories.select(part)
            evidence = self._evidence(self.evidence_table[rows.items], rows.feedback.float())
            traces.index_add_(0, rows.users, evidence * (log_decay * ages[part, None]).exp())
        mass = _mass(log_decay, histories.lengths[:, None])
        means = traces / self._shrinking(mass)
        profile = self._profiles(torch.arange(histories.n_users))
        return {"means": means, "mass": mass, "origin": means, "profile": profile}

    def advance(
        self, state: State, slates: Tensor, feedback: Tensor, kappa: float, noise: Noise
    ) -> State:
        size = slates.shape[1]
        ages = torch.arange(size, -1, -1, device=slates.device)[:, None]
        fading = (logsigmoid(self.decay_logits) * ages).exp()
        kept, weights = fading[0], fading[1:]
        evidence = self._evidence(embedding(slates, self.evidence_table), feedback)
        traces = state["means"] * self._shrinking(state["mass"]) * kept + (evidence * weights).sum(
            1
        )
        mass = state["mass"] * kept + weights.sum(0)
        means = state["origin"].lerp(traces / self._shrinking(mass), kappa)
        return {**state, "means": means, "mass": mass}

    def scores(self, state: State, slates: Tensor | None, behaviours: int) -> Tensor:
        users = self._read(state["means"], state["profile"])[:, None]
        if slates is not None:
            return self._match(users, embedding(slates, self.item_table))[..., :behaviours]
        width, biases = self.width, slice(self.width, self.width + behaviours)
        scores = (users[..., :width] * self.gates[:behaviours]) @ self.item_table[:, :width].T
        return scores.mT.add_(self.item_table[:, biases]).add_(users[..., biases])

    def row_scores(self, rows: Histories, past_lengths: Tensor) -> Tensor:
        log_decay = logsigmoid(self.decay_logits)
        items, positions = self._items(rows.items), rows.positions[:, None]
        traces = self._evidence(self.item_evidence(items), rows.feedback.float())
        # The recurrence as a prefix scan: each pass doubles how far back a row's trace reaches.
        for power in range(int(positions.max()).bit_length()):
            reach = 2**power
            traces = traces + traces.roll(reach, 0) * (
                (positions >= reach) * (log_decay * reach).exp()
            )
        last_seen = torch.arange(len(rows)) - rows.positions + past_lengths - 1
        traces = traces.index_select(0, last_seen.clamp_min(0)) * (past_lengths[:, None] > 0)
        means = traces / self._shrinking(_mass(log_decay, past_lengths[:, None]))
        return self._match(self._read(means, self._profiles(rows.users)), items)

    def log_prior(self) -> Tensor:
        vectors, biases = self.item_own[:, : self.width], self.item_own[:, self.width :]
        return -0.5 * (
            vectors.square().sum() / _OWN_VECTOR_SPREAD**2
            + biases.square().sum() / _OWN_BIAS_SPREAD**2
            + self.item_features.square().sum() / _FEATURE_SPREAD**2
        )

    def _items(self, items: Tensor) -> Tensor:
        features = embedding_bag(
            self.item_codes[items], self.item_features, mode="sum", padding_idx=0
        )
        return features + embedding(items, self.item_own)

    def _profiles(self, users: Tensor) -> Tensor:
        return embedding_bag(self.user_codes[users], self.user_features, mode="sum", padding_idx=0)

    def _evidence(self, item_evidence: Tensor, feedback: Tensor) -> Tensor:
        """The sum can say "more than this item usually gets"; the product, "for this kind"."""
        added, gated = item_evidence.chunk(2, -1)
        surprise = (feedback - self.centre) / self.spread
        return torch.addcmul(
            self.feedback_evidence(surprise) + added, self.feedback_gate(surprise), gated
        )

    def _shrinking(self, mass: Tensor) -> Tensor:
        return mass + self.log_prior_mass.exp()

    def _read(self, means: Tensor, profiles: Tensor) -> Tensor:
        means = self.dropout(means)
        hidden = self.dropout(silu(self.hidden(means) + profiles))
        users: Tensor = self.output(hidden) + self.shortcut(means)
        return users

    def _match(self, users: Tensor, items: Tensor) -> Tensor:
        width = self.width
        taste = (users[..., :width] * items[..., :width]) @ self.gates.T
        return taste + users[..., width:] + items[..., width:]


def _mass(log_decay: Tensor, rows: Tensor) -> Tensor:
    """1 + decay + ... + decay^(rows - 1)."""
    return (log_decay * rows).expm1() / log_decay.expm1()
