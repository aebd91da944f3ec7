"""The fitted posterior as an env steps it: tables of means and standard deviations."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag, pad

from kuaisim.core.seeding import generator
from kuaisim.core.settings import Settings
from kuaisim.data.history import Histories
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.models.base import Epochs, ScoredModel, Width
from kuaisim.simulator.response import Noise, Preset, State


class PosteriorSettings(Settings):
    """The model learns every prior from the log, so these are only limits."""

    width: Width = 32
    """The most latent factors. The log decides how many are kept."""
    epochs: Epochs = 8
    """The number of passes over the rows, once the terms that they support have been found."""


class Posterior(NamedTuple):
    """A user has T traits: D tastes, then F biases, and then an effect for each of C contexts."""

    user_means: Tensor
    """(U, T)"""
    user_stds: Tensor
    item_means: Tensor
    """(N, D + F) what each item offers to each taste, and then its biases."""
    item_stds: Tensor
    loadings: Tensor
    """(T, F) what a unit of each trait adds to each behaviour's score."""
    context_codes: Tensor
    """(C,) the codes of `Contexts` that the last traits belong to."""
    terms: Tensor
    """(T,) numbers that are equal for traits which share a prior, such as the tastes for tags."""
    term_errors: Tensor
    """(T,) the standard error of the size of each trait's term, as a share of that size."""
    skews: Tensor
    """(F,) 1 - 2p for a typical row of each behaviour."""
    feature_stds: Tensor
    """(codes, F) the uncertainty that items share through a feature. `item_stds` leaves it out."""
    item_shrinkage: Tensor
    """(N, F) the share of that which reaches each item's biases. Many rows make it small."""
    taste_codes: Tensor
    """(D,) the code of the item feature's value that each taste is for, or 0 for a factor."""
    item_ageing: Tensor
    """(N, F) the part of the items' biases that is due to their being past their first day."""


class PosteriorModel(ScoredModel):
    """`score[f] = (tastes * item's vector) . loadings[:, f] + user's bias[f] + item's bias[f]`.

    A logged user is a normal distribution over traits. An episode draws one user from it, who then
    never changes. So a policy's expected value is the posterior mean of its true value.
    """

    name = "posterior"
    settings_type = PosteriorSettings
    has_worlds = True

    settings: PosteriorSettings
    item_codes: Tensor

    def __init__(self, catalogue: Catalogue, settings: PosteriorSettings, preset: Preset) -> None:
        super().__init__(catalogue, settings, preset)
        self.register_buffer("item_codes", catalogue.item_attributes.codes, persistent=False)
        for name in Posterior._fields:
            self.register_buffer(name, torch.zeros(0))

    def load_state_dict(self, state_dict: Mapping[str, Any], *_: object, **__: object) -> Any:
        """The fit decides the tables' shapes, so they are taken as they are, and not copied."""
        # Only new items need these two, so a model runs without them.
        state_dict = {"taste_codes": torch.zeros(0), "item_ageing": torch.zeros(0), **state_dict}
        for name in Posterior._fields:
            setattr(self, name, state_dict[name])
        return super().load_state_dict(state_dict)

    @property
    def posterior(self) -> Posterior:
        return Posterior(*map(self.get_buffer, Posterior._fields))

    def train(self, mode: bool = True) -> Self:
        """Fill the tables of the average world, in the commonest context.

        An item's bias there gives the item its mean rate over all worlds, which for an uncertain
        item is not the rate at its mean bias.
        """
        posterior = self.posterior
        self._width = width = posterior.item_means.shape[1] - self.behaviours
        tastes = posterior.user_means[:, :width].hypot(posterior.user_stds[:, :width])
        weights = tastes.square().mean(0)[:, None] * posterior.loadings[:width].square()
        of_vectors, of_biases = posterior.item_stds.square().split([width, self.behaviours], 1)
        items = posterior.item_means.clone()
        items[:, width:] += (of_vectors @ weights + of_biases) * posterior.skews / 2
        self._items = items
        self._loadings = posterior.loadings
        self._context = posterior.context_codes[:0]
        self._split_loadings()
        return super().train(mode)

    def _split_loadings(self) -> None:
        """A user's effects of the contexts that are not served get loadings of zero."""
        is_served = (self.posterior.context_codes[:, None] == self._context).any(1)
        is_used = pad(is_served, (self.behaviours, 0), value=True)
        self._taste_loadings = self._loadings[: self._width]
        self._bias_loadings = self._loadings[self._width :] * is_used[:, None]

    def in_world(self, world: int) -> Self:
        """Draw the items' effects, and the size of each term. Users are drawn as in any world."""
        posterior, rng = self.posterior, generator(world, "world")

        def normals(*shape: int) -> Tensor:
            return torch.randn(shape, generator=rng, device="cpu").to(posterior.skews.device)

        sizes = 1 + posterior.term_errors * normals(len(posterior.terms))[posterior.terms]
        items = normals(*posterior.item_means.shape).mul_(posterior.item_stds)
        features = normals(*posterior.feature_stds.shape) * posterior.feature_stds
        shared = embedding_bag(self.item_codes, features, mode="sum")
        items[:, self._width :] += shared * posterior.item_shrinkage
        drawn = copy.copy(self)
        drawn._items = items.add_(posterior.item_means)
        drawn._loadings = posterior.loadings * sizes[:, None]
        drawn._split_loadings()
        return drawn

    def in_context(self, codes: Tensor) -> Self:
        served = copy.copy(self)
        served._context = codes
        served._split_loadings()
        return served

    def score_tables(self) -> tuple[Tensor, Tensor]:
        """Return the (N, D + F) items and the (T, F) loadings of this world and this context."""
        return self._items, torch.cat([self._taste_loadings, self._bias_loadings])

    def start(self, histories: Histories) -> State:
        """The posterior already holds what the logged rows say."""
        return {"traits": self.posterior.user_means, "stds": self.posterior.user_stds}

    def draw_users(self, state: State, noise: Noise) -> State:
        normals = torch.special.ndtri(noise(state["traits"].shape[1]))
        return {"traits": state["traits"].addcmul(state["stds"], normals)}

    def scores(self, state: State, slates: Tensor | None, behaviours: int) -> Tensor:
        table, width = self._items, self._width
        items = table if slates is None else embedding(slates, table)
        loadings = self._taste_loadings[:, :behaviours], self._bias_loadings[:, :behaviours]
        of_users = _of_users(state["traits"], items[..., :width], *loadings)
        return of_users + items[..., width : width + behaviours]

    def score_variances(
        self, state: State, slates: Tensor | None, behaviours: int
    ) -> Tensor | None:
        if "stds" not in state:
            return None
        table = self._items[:, : self._width]
        vectors = table if slates is None else table[slates]
        loadings = self._taste_loadings[:, :behaviours], self._bias_loadings[:, :behaviours]
        return _of_users(state["stds"].square(), vectors.square(), *map(torch.square, loadings))


def _of_users(
    traits: Tensor, vectors: Tensor, taste_loadings: Tensor, bias_loadings: Tensor
) -> Tensor:
    """Return the users' part of the scores of (B, K, D) or (N, D) items. K may be broadcast."""
    width = vectors.shape[-1]
    biases = (traits[:, width:] @ bias_loadings)[:, None]
    if not width:
        return biases
    if vectors.dim() == 2:
        return ((traits[:, None, :width] * taste_loadings.T) @ vectors.T).mT.add_(biases)
    return ((vectors * traits[:, None, :width]) @ taste_loadings).add_(biases)
