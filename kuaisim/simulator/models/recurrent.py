"""A response model whose user state is a set of exponential moving averages."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, embedding, embedding_bag, linear, logsigmoid, silu

from kuaisim.data.behaviours import pack, unpack
from kuaisim.data.history import Histories
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.models.base import Decay, Dropout, FittedModel, FittedSettings, Rate, Std
from kuaisim.simulator.response import Noise, Preset, State, select

_USUAL_USERS, _USUAL_BUDGET = 512, 2**26
"""The usual rates are means over this many users, or as many as this many pairs allow."""
_USUAL_PAIRS = 2**14
"""The number of (user, item) pairs whose probabilities are in memory at once."""


class RecurrentSettings(FittedSettings):
    own_spread: Std = 0.11
    feature_spread: Std = 0.15
    learning_rate: Rate = 0.032
    weight_decay: Decay = 0.041
    dropout: Dropout = 0.1
    """The dropout rate in training."""


class _Tables(NamedTuple):
    """Values that a rollout would otherwise recompute at every request."""

    vectors: Tensor
    biases: Tensor
    item_usual: Tensor
    """The evidence of a row whose feedback equals the item's `usual_rates`."""
    item_added: Tensor
    """The item's additive evidence, minus `item_usual`."""
    item_gated: Tensor
    code_added: Tensor
    """This and `code_gates` have a row for each of the 2^F feedback codes."""
    code_gates: Tensor
    log_decay: Tensor
    prior_mass: Tensor


class RecurrentModel(FittedModel):
    """A linear recurrence over (item, feedback) pairs, followed by a small network.

    A row's "evidence" is an embedding of its item and feedback. Each of D channels keeps a trace,
    `trace <- decay * trace + evidence`, with a learned decay, and the sum of its weights, `mass`.
    The network reads `trace / (mass + prior mass)`: a weighted mean of bounded evidence, shrunk
    towards zero. So unlike a GRU's, the state cannot leave the range that was seen in fitting,
    however long a rollout is; and K items are one weighted sum.

    The network combines those means with the profile, and gives a query and a bias per behaviour:
    `score[f] = (gates[f] * query) . item vector + user's bias[f] + item's bias[f]`.

    Evidence has two parts: what the item usually gives, and the residual due to the feedback. What
    the logging policy showed a user says something about their taste. What a simulated policy shows
    does not, so a rollout updates only the residual. Otherwise good items would raise any user's
    rates.
    """

    name = "recurrent"
    settings_type = RecurrentSettings

    usual_rates: Tensor
    """(N, F) each item's probabilities, averaged over users."""

    def __init__(self, catalogue: Catalogue, settings: RecurrentSettings, preset: Preset) -> None:
        super().__init__(catalogue, settings, preset)
        width, behaviours, both = self.width, self.behaviours, self.item_width
        self.item_evidence = nn.Linear(both, 2 * width, bias=False)
        self.feedback_evidence = nn.Linear(behaviours, width)
        self.feedback_gate = nn.Linear(behaviours, width, bias=False)
        self.decay_logits = nn.Parameter(torch.linspace(2, 5, width))
        self.log_prior_mass = nn.Parameter(torch.ones(width))

        self.dropout = settings.dropout
        self.hidden = nn.Linear(width, settings.hidden)
        self.output = nn.Linear(settings.hidden, both, bias=False)
        self.shortcut = nn.Linear(width, both, bias=False)
        self.gates = nn.Parameter(0.5 + 0.3 * torch.randn(behaviours, width))
        for layer in (self.output, self.shortcut):
            nn.init.normal_(layer.weight, std=0.01)
        self.context_evidence: nn.Parameter | None = None
        """It lets a missing click count for less where clicks are rare anyway."""
        codes = catalogue.contexts.n_codes
        if codes > 1:
            self.context_evidence = nn.Parameter(torch.zeros(codes, width))
        self.register_buffer("usual_rates", catalogue.item_rates.clone())

    def finish(self, rows: Histories) -> None:
        state = self.start(rows)
        count = min(_USUAL_USERS, _USUAL_BUDGET // len(self.usual_rates))
        users = torch.randperm(rows.n_users)[:count]
        groups = users.split(max(1, _USUAL_PAIRS // len(self.usual_rates)))
        sums = (
            self.probabilities(select(state, group), None, self.behaviours).sum(0)
            for group in groups
        )
        self.usual_rates = reduce(torch.add, sums) / len(users)

    def start(self, histories: Histories) -> State:
        tables, ages = self._tables, histories.ages
        traces = torch.zeros(histories.n_users, 2, self.width)
        for first in range(0, len(histories), 65_536):  # Chunks bound the memory used.
            part = slice(first, first + 65_536)
            rows = histories.select(part)
            residual = self._summed_residuals(rows.items[:, None], rows.feedback[:, None])
            residual = self._with_context(residual, rows)
            evidence = torch.stack([tables.item_usual[rows.items], residual], 1)
            weights = (tables.log_decay * ages[part, None, None]).exp()
            traces.index_add_(0, rows.users, evidence.mul_(weights))
        mass = _mass(tables.log_decay, histories.lengths[:, None])
        usual, means = (trace / (mass + tables.prior_mass) for trace in traces.unbind(1))
        profile = self._profiles(torch.arange(histories.n_users))
        return {"means": means, "mass": mass, "origin": means, "usual": usual, "profile": profile}

    def advance(
        self, state: State, slates: Tensor, feedback: Tensor, kappa: float, noise: Noise
    ) -> State:
        """Add the slate's items to the averages together, with equal weights."""
        tables, size = self._tables, slates.shape[1]
        kept, added = (tables.log_decay * size).exp_(), _mass(tables.log_decay, size)
        traces = (state["mass"] + tables.prior_mass).mul_(state["means"]).mul_(kept)
        traces.addcmul_(self._summed_residuals(slates, feedback), added, value=1 / size)
        mass = added.addcmul(state["mass"], kept)
        means = state["origin"].lerp(traces.div_(mass + tables.prior_mass), kappa)
        return {**state, "means": means, "mass": mass}

    def scores(self, state: State, slates: Tensor | None, behaviours: int) -> Tensor:
        tables = self._tables
        queries, biases = self._head(state["means"] + state["usual"], state["profile"])
        if slates is None:
            scores = ((queries[:, None] * self.gates[:behaviours]) @ tables.vectors.T).mT
            return scores.add_(tables.biases[:, :behaviours]).add_(biases[:, None, :behaviours])
        matches = embedding(slates, tables.vectors).mul_(queries[:, None]).flatten(0, 1)
        biases = embedding(slates, tables.biases).add_(biases[:, None]).flatten(0, 1)
        scores = (self.gates @ matches.T).add_(biases.T)
        return scores[:behaviours].T.view(*slates.shape, behaviours)

    def row_scores(self, rows: Histories, past_lengths: Tensor) -> Tensor:
        log_decay = logsigmoid(self.decay_logits)
        items, positions = self._embed(rows.items), rows.positions[:, None]
        item_added, item_gated = self._item_evidence(items)
        code_added, code_gates = self._feedback_evidence(rows.feedback)
        traces = self._with_context(item_added + code_added + item_gated * code_gates, rows)
        # This is the recurrence as a prefix scan: each pass doubles how far back a trace reaches.
        for power in range(int(positions.max()).bit_length()):
            reach = 2**power
            traces = traces + traces.roll(reach, 0) * (
                (positions >= reach) * (log_decay * reach).exp()
            )
        last_seen = rows.starts[rows.users] + past_lengths - 1
        traces = traces.index_select(0, last_seen.clamp_min(0)) * (past_lengths[:, None] > 0)
        means = traces / (_mass(log_decay, past_lengths[:, None]) + self.log_prior_mass.exp())
        queries, biases = self._head(means, self._profiles(rows.users))
        return (queries * items[:, : self.width]) @ self.gates.T + biases + items[:, self.width :]

    def _tabulate(self, items: Tensor) -> None:
        # This works in place where it can, since each table has a row for every item.
        added, gated = (table.contiguous() for table in self._item_evidence(items))
        usual_added, of_feedback = self._feedback_evidence(self.usual_rates)
        of_feedback.mul_(gated).add_(usual_added)
        del usual_added
        if self.preset == "paper":
            # The usual part becomes zero, so a rollout updates all of it, as in the original.
            of_feedback = -added
        tables = (
            *items.split([self.width, self.behaviours], 1),
            added.add_(of_feedback),
            of_feedback.neg_(),
            gated,
            *self._feedback_evidence(unpack(torch.arange(2**self.behaviours), self.behaviours)),
            logsigmoid(self.decay_logits),
            self.log_prior_mass.exp(),
        )
        self._tables = _Tables(*(table.contiguous() for table in tables))

    def _profiles(self, users: Tensor) -> Tensor:
        """Return each user's bias of the hidden layer."""
        return super()._profiles(users) + self.hidden.bias

    # A row's evidence is item_added + code_added + item_gated * code_gates. The sum can say "more
    # than this item usually gets", and the product "for this kind of item".

    def _item_evidence(self, items: Tensor) -> tuple[Tensor, Tensor]:
        added, gated = self.item_evidence(items).chunk(2, 1)
        return added, gated

    def _feedback_evidence(self, feedback: Tensor) -> tuple[Tensor, Tensor]:
        standardised = self._standardise(feedback)
        return self.feedback_evidence(standardised), self.feedback_gate(standardised)

    def _with_context(self, evidence: Tensor, rows: Histories) -> Tensor:
        if self.context_evidence is None or rows.contexts is None:
            return evidence
        return evidence + embedding(rows.contexts, self.context_evidence, padding_idx=0).sum(1)

    def _summed_residuals(self, slates: Tensor, feedback: Tensor) -> Tensor:
        tables, codes = self._tables, pack(feedback)
        total = (
            embedding(slates, tables.item_gated).mul_(embedding(codes, tables.code_gates)).sum(1)
        )
        total += embedding_bag(slates, tables.item_added, mode="sum")
        return total.add_(embedding_bag(codes, tables.code_added, mode="sum"))

    def _head(self, means: Tensor, profiles: Tensor) -> tuple[Tensor, Tensor]:
        means = dropout(means, self.dropout, self.training)
        hidden = silu(profiles.addmm(means, self.hidden.weight.T))
        hidden = dropout(hidden, self.dropout, self.training)
        users = linear(hidden, self.output.weight).addmm(means, self.shortcut.weight.T)
        return users[:, : self.width], users[:, self.width :]


def _mass(log_decay: Tensor, rows: Tensor | int) -> Tensor:
    """1 + decay + ... + decay^(rows - 1)."""
    return (log_decay * rows).expm1() / log_decay.expm1()
