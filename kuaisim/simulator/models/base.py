"""Base classes for the response models that are fitted to a log."""

from abc import abstractmethod
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag

from kuaisim.core.settings import Settings
from kuaisim.data.behaviours import pack, unpack
from kuaisim.data.history import Histories
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.models.link import DoubledSigmoid, JointBehaviours
from kuaisim.simulator.response import Preset, ResponseModel, State
from kuaisim.simulator.solvers import minimise

Width = Annotated[int, Field(ge=1, le=1024)]
Std = Annotated[float, Field(gt=0)]
"""The standard deviation of a Gaussian prior."""
Epochs = Annotated[int, Field(ge=1, le=1000)]
Rate = Annotated[float, Field(gt=0, le=1)]
Decay = Annotated[float, Field(ge=0, le=100)]
Dropout = Annotated[float, Field(ge=0, lt=1)]


class FittedSettings(Settings):
    """The settings of a fit. Each built-in model's subclass has defaults that were tuned for it.

    Example:
        ```python
        from kuaisim.extend import FittedSettings


        class Settings(FittedSettings):
            user_std: float = 0.4


        print(Settings(epochs=3))
        ```
    """

    width: Width = 32
    """D, the width of an item's vector."""
    hidden: Width = 64
    """The width of a profile's embedding, and of hidden layers."""
    own_spread: Std = 0.18
    """The prior standard deviation of an item's id embedding. If it is small, only many rows can
    move an embedding."""
    feature_spread: Std = 0.045
    """The prior standard deviation of the embeddings of item features."""
    epochs: Epochs = 6
    """The number of passes over the training rows."""
    learning_rate: Rate = 0.02
    """The optimizer's learning rate."""
    weight_decay: Decay = 1.0
    """The weight decay of the linear layers."""


_ITEM_BIAS_STD, _CONTEXT_STD = 0.4, 2.0
_CONTEXT_ROWS = 100_000


class ScoredModel(ResponseModel):
    """Scores each behaviour of a user and an item. A `Link` turns the scores into feedback."""

    centre: Tensor  # The base rates.

    def __init__(self, catalogue: Catalogue, settings: Settings, preset: Preset) -> None:
        super().__init__(catalogue, settings, preset)
        self.behaviours = len(catalogue.behaviours)
        link_type = {"calibrated": JointBehaviours, "paper": DoubledSigmoid}[preset]
        self.link = link_type(self.behaviours)
        self.context_biases: nn.Parameter | None = None
        """It has a row for each code of `Contexts`. Row 0, the commonest context's, stays zero."""
        codes = catalogue.contexts.n_codes
        if codes > 1:
            self.context_biases = nn.Parameter(torch.zeros(codes, self.behaviours))
        self.register_buffer("centre", catalogue.base_rates, persistent=False)

    @abstractmethod
    def scores(self, state: State, slates: Tensor | None, behaviours: int) -> Tensor:
        """Return the scores that the link takes, in the shape that `probabilities` returns."""

    def score_variances(
        self, state: State, slates: Tensor | None, behaviours: int
    ) -> Tensor | None:
        """Return how the `scores` vary over `draw_users`, or None if these users are certain."""
        return None

    def context_scores(self, codes: Tensor | None) -> Tensor:
        """Return what contexts with these (R, C) codes add to the scores, as (R or 1, F)."""
        if codes is None or self.context_biases is None:
            return self.centre.new_zeros(1, self.behaviours)
        return embedding(codes, self.context_biases, padding_idx=0).sum(1)

    def in_context(self, codes: Tensor) -> Self:
        """Return the model whose scores have each user's own effect of this (C,) context."""
        return self

    def draw(self, state: State, slates: Tensor, noise: Tensor) -> Tensor:
        return self.link.draw(self.scores(state, slates, noise.shape[-1]), noise)

    def probabilities(self, state: State, slates: Tensor | None, behaviours: int) -> Tensor:
        variances = self.score_variances(state, slates, behaviours)
        return self.link.marginals(self.scores(state, slates, behaviours), variances=variances)

    def shifted_probabilities(self, state: State, slates: Tensor | None, shifts: Tensor) -> Tensor:
        if not isinstance(self.link, JointBehaviours):
            return super().shifted_probabilities(state, slates, shifts)
        asked = state, slates, shifts.shape[-1]
        variances = self.score_variances(*asked)
        return self.link.marginals(self.scores(*asked), shifts, variances=variances)


class FittedModel(ScoredModel):
    """Embeds items and user profiles, and is trained by gradient descent."""

    settings_type: ClassVar[type[FittedSettings]] = FittedSettings
    """The class of its settings, which is `FittedSettings` or a subclass."""
    users_change: ClassVar[bool] = True

    settings: FittedSettings
    user_codes: Tensor
    item_codes: Tensor
    spread: Tensor  # Feedback is standardised with this standard deviation.

    def __init__(self, catalogue: Catalogue, settings: FittedSettings, preset: Preset) -> None:
        super().__init__(catalogue, settings, preset)
        self.width = settings.width
        self.item_width = self.width + self.behaviours
        """An item's embedding is a vector, followed by a bias for each behaviour."""
        features = 0.05 * torch.randn(len(catalogue.item_attributes.names) + 1, self.item_width)
        id_embeddings = 0.01 * torch.randn(catalogue.n_items, self.item_width)
        features[:, self.width :] = id_embeddings[:, self.width :] = 0
        self.item_features, self.item_own = nn.Parameter(features), nn.Parameter(id_embeddings)
        profiles = 0.02 * torch.randn(len(catalogue.user_attributes.names) + 1, settings.hidden)
        self.user_features = nn.Parameter(profiles)

        rates = catalogue.base_rates
        for name, tensor in {
            "user_codes": catalogue.user_attributes.codes,
            "item_codes": catalogue.item_attributes.codes,
            "spread": (rates * (1 - rates)).sqrt().clamp_min(0.1),
        }.items():
            self.register_buffer(name, tensor, persistent=False)

    @abstractmethod
    def row_scores(self, rows: Histories, past_lengths: Tensor) -> Tensor:
        """(R, F) scores of logged rows. Row r sees only its user's first `past_lengths[r]` rows."""

    def logged_scores(self, rows: Histories, past_lengths: Tensor) -> Tensor:
        """Return `row_scores`, which are of the commonest context, in each row's own context."""
        return self.row_scores(rows, past_lengths) + self.context_scores(rows.contexts)

    def initialise_contexts(self, rows: Histories) -> None:
        """Fit the contexts' biases and the link before anything else is trained.

        If they were trained together with the items, the items would absorb part of their effect.
        """
        if self.context_biases is None or rows.contexts is None:
            return
        biases = self.context_biases
        columns = rows.contexts.shape[1]
        sample = torch.randperm(len(rows))[:_CONTEXT_ROWS]
        patterns = torch.column_stack([rows.contexts[sample], pack(rows.feedback[sample])])
        patterns, counts = patterns.unique(dim=0, return_counts=True)
        feedback = unpack(patterns[:, columns], self.behaviours)

        def loss() -> Tensor:
            losses = self.link.losses(self.context_scores(patterns[:, :columns]), feedback)
            pairs = zip(link, starts, strict=True)
            drift = sum((parameter - start).square().sum() for parameter, start in pairs)
            return torch.dot(counts.float(), losses.sum(1)).add((biases.square().sum() + drift) / 2)

        link = [parameter for parameter in self.link.parameters() if parameter.requires_grad]
        starts = [parameter.detach().clone() for parameter in link]
        minimise([biases, *link], loss, tolerance=1e-3)

    def refine(self, rows: Histories) -> None:
        """Run any further training on the training rows, after the cross-entropy epochs."""

    def finish(self, rows: Histories) -> None:
        """Precompute what rollouts need, after the model is trained and recalibrated."""

    def log_prior(self) -> Tensor:
        """Return the weights' log prior, up to a constant. It counts once for the whole log."""
        vectors, biases = self.item_own[:, : self.width], self.item_own[:, self.width :]
        contexts = 0 if self.context_biases is None else self.context_biases.square().sum()
        return -0.5 * (
            vectors.square().sum() / self.settings.own_spread**2
            + biases.square().sum() / _ITEM_BIAS_STD**2
            + self.item_features.square().sum() / self.settings.feature_spread**2
            + contexts / _CONTEXT_STD**2
        )

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Leaving training mode fills the tables that rollouts look up."""
        if not mode:
            with torch.no_grad():
                self._tabulate(self._embed(torch.arange(len(self.item_own))))
        return super().train(mode)

    def _tabulate(self, items: Tensor) -> None:
        self._every_item = items

    def _items(self, items: Tensor | None) -> Tensor:
        """Embed (...) indices as (..., item_width), or all items as (1, N, item_width) for None."""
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
        """Embed the users' features as (B, hidden)."""
        return embedding_bag(self.user_codes[users], self.user_features, mode="sum", padding_idx=0)

    def _standardise(self, feedback: Tensor) -> Tensor:
        return (feedback.float() - self.centre) / self.spread


class QueryModel(FittedModel):
    """The base class of a response model that scores items by a user's queries.

    An item's score for a behaviour is the dot product of its vector with the user's query for that
    behaviour. A query is D numbers and a bias. The state holds the (B, F, D + 1) `queries`. Give a
    subclass as the `model` of a fit. It has D as `self.width`, and F as `self.behaviours`.

    Args:
        catalogue: The log's `Catalogue`.
        settings: An instance of `settings_type`, which it keeps as `self.settings`.
        preset: `calibrated` or `paper`.

    Example:
        ```python
        from kuaisim.extend import QueryModel


        class Factorisation(QueryModel):
            def __init__(self, catalogue, settings, preset):
                super().__init__(catalogue, settings, preset)
                shape = (catalogue.n_users, self.behaviours, self.width + 1)
                self.users = torch.nn.Parameter(torch.zeros(shape))

            def row_queries(self, rows, past_lengths):
                return self.users[rows.users]

            def start(self, histories):
                return {"queries": self.users.detach()}

            def log_prior(self):
                return super().log_prior() - 5 * self.users.square().sum()


        simulator = kuaisim.fit("KuaiRand-Pure", model=Factorisation, max_users=300)
        ```
    """

    @abstractmethod
    def row_queries(self, rows: Histories, past_lengths: Tensor) -> Tensor:
        """Return the (R, F, D + 1) queries of logged rows.

        Row r may depend only on the first `past_lengths[r]` rows of its user.
        """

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
    """Build a small MLP whose outputs start near zero, so that a fit starts at the base rates."""
    last = nn.Linear(hidden, outputs)
    nn.init.normal_(last.weight, std=0.01)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Dropout(dropout), last)
