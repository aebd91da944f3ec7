"""What the response models that are fitted to a log have in common."""

from abc import abstractmethod
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag

from kuaisim.core.settings import Settings
from kuaisim.data.history import Histories
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.models.joint_behaviours import JointBehaviours
from kuaisim.simulator.models.link import DoubledSigmoid
from kuaisim.simulator.response import Preset, ResponseModel, State

_OWN_BIAS_SPREAD = 0.4


Width = Annotated[int, Field(ge=1, le=1024)]
Spread = Annotated[float, Field(gt=0)]
"""The standard deviation of a Gaussian prior."""
Epochs = Annotated[int, Field(ge=1, le=1000)]
Rate = Annotated[float, Field(gt=0, le=1)]
Decay = Annotated[float, Field(ge=0, le=100)]
Dropout = Annotated[float, Field(ge=0, lt=1)]


class FittedSettings(Settings):
    """A subclass gives the defaults that are missing here."""

    width: Width = 32
    """D, of an item's vector."""
    hidden: Width = 64
    """The width of a profile's embedding, and of hidden layers."""
    own_spread: Spread
    """Of an item's own vector. Near zero, it moves only where many rows support it."""
    feature_spread: Spread
    """Of the embeddings of items' features."""
    epochs: Epochs = 6
    learning_rate: Rate
    weight_decay: Decay
    """Of the linear layers."""


class FittedModel(ResponseModel):
    """Embeds items and profiles, scores each behaviour, and leaves their joint law to a `Link`."""

    settings_type: ClassVar[type[FittedSettings]] = FittedSettings

    settings: FittedSettings
    user_codes: Tensor
    item_codes: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, catalogue: Catalogue, settings: FittedSettings, preset: Preset) -> None:
        super().__init__(catalogue, settings, preset)
        self.width, self.behaviours = settings.width, len(catalogue.behaviours)
        self.link = {"calibrated": JointBehaviours, "paper": DoubledSigmoid}[preset](
            self.behaviours
        )

        self.item_width = self.width + self.behaviours
        """An item is a vector, then a bias for each behaviour."""
        features = 0.05 * torch.randn(len(catalogue.item_attributes.names) + 1, self.item_width)
        own = 0.01 * torch.randn(catalogue.n_items, self.item_width)
        features[:, self.width :] = own[:, self.width :] = 0
        self.item_features, self.item_own = nn.Parameter(features), nn.Parameter(own)
        profiles = 0.02 * torch.randn(len(catalogue.user_attributes.names) + 1, settings.hidden)
        self.user_features = nn.Parameter(profiles)

        rates = catalogue.base_rates
        for name, tensor in {
            "user_codes": catalogue.user_attributes.codes,
            "item_codes": catalogue.item_attributes.codes,
            "centre": rates,
            "spread": (rates * (1 - rates)).sqrt().clamp_min(0.1),
        }.items():
            self.register_buffer(name, tensor, persistent=False)

    @abstractmethod
    def scores(self, state: State, slates: Tensor | None, behaviours: int) -> Tensor:
        """Shaped as `probabilities`."""

    @abstractmethod
    def row_scores(self, rows: Histories, past_lengths: Tensor) -> Tensor:
        """(R, F) scores of logged rows. Row r sees only its user's first `past_lengths[r]` rows."""

    def refine(self, rows: Histories) -> None:
        """Whatever else is learned from the training rows, after their cross-entropy."""

    def finish(self, rows: Histories) -> None:
        """Work out whatever a rollout needs of the trained and recalibrated model."""

    def log_prior(self) -> Tensor:
        """Of the weights, up to a constant. It counts once against the whole log's likelihood."""
        vectors, biases = self.item_own[:, : self.width], self.item_own[:, self.width :]
        return -0.5 * (
            vectors.square().sum() / self.settings.own_spread**2
            + biases.square().sum() / _OWN_BIAS_SPREAD**2
            + self.item_features.square().sum() / self.settings.feature_spread**2
        )

    def draw(self, state: State, slates: Tensor, noise: Tensor) -> Tensor:
        return self.link.draw(self.scores(state, slates, noise.shape[-1]), noise)

    def probabilities(self, state: State, slates: Tensor | None, behaviours: int) -> Tensor:
        return self.link.marginals(self.scores(state, slates, behaviours))

    def train(self, mode: bool = True) -> Self:
        """Leaving training mode fills the tables that a rollout looks up."""
        if not mode:
            with torch.no_grad():
                self._tabulate(self._embed(torch.arange(len(self.item_own))))
        return super().train(mode)

    def _tabulate(self, items: Tensor) -> None:
        self._every_item = items

    def _items(self, items: Tensor | None) -> Tensor:
        """(..., item_width) of (...) indices, or (1, N, item_width) for None."""
        if items is None:
            return self._every_item[None]
        if self.training:
            return self._embed(items.flatten()).view(*items.shape, self.item_width)
        return embedding(items, self._every_item)

    def _embed(self, items: Tensor) -> Tensor:
        codes = self.item_codes[items]
        features = embedding_bag(codes, self.item_features, mode="sum", padding_idx=0)
        return features + embedding(items, self.item_own)

    def _profiles(self, users: Tensor) -> Tensor:
        """(B, hidden)"""
        return embedding_bag(self.user_codes[users], self.user_features, mode="sum", padding_idx=0)

    def _surprise(self, feedback: Tensor) -> Tensor:
        """Feedback, standardised."""
        return (feedback.float() - self.centre) / self.spread


class QueryModel(FittedModel):
    """A user is a query for each behaviour, which is matched with items' vectors.

    A query is D numbers and a bias. The state holds the (B, F, D + 1) `queries`.
    """

    @abstractmethod
    def row_queries(self, rows: Histories, past_lengths: Tensor) -> Tensor:
        """(R, F, D + 1), seeing what `row_scores` may."""

    def row_scores(self, rows: Histories, past_lengths: Tensor) -> Tensor:
        queries, items = self.row_queries(rows, past_lengths), self._items(rows.items)
        matches = (queries[..., :-1] * self._vectors(items)[:, None]).sum(2)
        return matches + queries[..., -1] + items[:, self.width :]

    def scores(self, state: State, slates: Tensor | None, behaviours: int) -> Tensor:
        queries, items = state["queries"][:, :behaviours], self._items(slates)
        matches = torch.einsum("bfd,bkd->bkf", queries[..., :-1], self._vectors(items))
        return matches + queries[:, None, :, -1] + items[..., self.width :][..., :behaviours]

    def _vectors(self, items: Tensor) -> Tensor:
        return items[..., : self.width]


def scorer(inputs: int, hidden: int, outputs: int, dropout: float) -> nn.Sequential:
    """A small network whose outputs start near zero, so that a fit starts at the base rates."""
    last = nn.Linear(hidden, outputs)
    nn.init.normal_(last.weight, std=0.01)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Dropout(dropout), last)
