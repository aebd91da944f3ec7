"""Our adaptation of RecoGym (Rohde et al., 2018)."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import embedding

from kuaisim.data.history import Histories
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.models.base import Decay, Epochs, FittedSettings, QueryModel, Rate, Std
from kuaisim.simulator.response import Noise, Preset, State


class RecoGymSettings(FittedSettings):
    own_spread: Std = 0.18
    feature_spread: Std = 0.045
    epochs: Epochs = 4
    learning_rate: Rate = 0.04
    weight_decay: Decay = 1.1
    user_spread: Std = 0.39
    """The prior on a user's id embedding."""
    drift: float = Field(0.1, ge=0)
    """The standard deviation of a factor's step at each request. It is assumed, not fitted."""


class RecoGymModel(QueryModel):
    """Latent factors for users and items. A user's factors follow a random walk, whatever is shown.

    They are learned from the user's training rows and profile, so later rows do not inform them.
    """

    name = "recogym"
    settings_type = RecoGymSettings

    settings: RecoGymSettings

    def __init__(self, catalogue: Catalogue, settings: RecoGymSettings, preset: Preset) -> None:
        super().__init__(catalogue, settings, preset)
        self.user_own = nn.Parameter(torch.zeros(catalogue.n_users, self.item_width))
        self.of_profile = nn.Linear(settings.hidden, self.item_width)
        self.gates = nn.Parameter(0.5 + 0.3 * torch.randn(self.behaviours, self.width))

    def log_prior(self) -> Tensor:
        return super().log_prior() - 0.5 * self.user_own.square().sum()

    def row_queries(self, rows: Histories, past_lengths: Tensor) -> Tensor:
        return self._queries(self._factors(rows.users))

    def start(self, histories: Histories) -> State:
        factors = self._factors(torch.arange(histories.n_users))
        return {"factors": factors, "origin": factors, "queries": self._queries(factors)}

    def advance(
        self, state: State, slates: Tensor, feedback: Tensor, kappa: float, noise: Noise
    ) -> State:
        factors = state["factors"].clone()
        factors[:, : self.width] += self.settings.drift * torch.special.ndtri(noise(self.width))
        factors = state["origin"].lerp(factors, kappa)
        return state | {"factors": factors, "queries": self._queries(factors)}

    def _factors(self, users: Tensor) -> Tensor:
        """Return (B, item_width) factors: a vector, followed by a bias for each behaviour."""
        of_profile: Tensor = self.of_profile(self._profiles(users))
        return of_profile + self.settings.user_spread * embedding(users, self.user_own)

    def _queries(self, factors: Tensor) -> Tensor:
        vectors, biases = factors[:, None, : self.width], factors[:, self.width :, None]
        return torch.cat([vectors * self.gates, biases], 2)
