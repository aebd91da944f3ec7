"""Response models that are not fitted: a synthetic log's truth, and a fully observed table."""

from typing import Self

import torch
from torch import Tensor

from kuaisim.core.settings import Settings
from kuaisim.data.history import Histories
from kuaisim.data.synthetic import TRAITS, SyntheticWorld, true_feedback, true_probabilities
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.response import Preset, ResponseModel, State


class GroundTruthModel(ResponseModel):
    """Users respond exactly as they did while the log was drawn, and never change."""

    name = "truth"

    user_traits: Tensor
    item_traits: Tensor

    def __init__(self, catalogue: Catalogue, settings: Settings, preset: Preset) -> None:
        super().__init__(catalogue, settings, preset)
        self.register_buffer("user_traits", torch.zeros(catalogue.n_users, TRAITS))
        self.register_buffer("item_traits", torch.zeros(catalogue.n_items, TRAITS))

    @classmethod
    def of(cls, world: SyntheticWorld, catalogue: Catalogue) -> Self:
        """Build the model for the users and items of `world` that are in the catalogue."""
        model = cls(catalogue, Settings(), "calibrated")
        model.user_traits = world.user_traits[catalogue.user_ids.tolist()]
        model.item_traits = world.item_traits[catalogue.item_ids.tolist()]
        return model

    def start(self, histories: Histories) -> State:
        return {"traits": self.user_traits}

    def draw(self, state: State, slates: Tensor, noise: Tensor) -> Tensor:
        return true_feedback(state["traits"], self.item_traits[slates], noise)

    def probabilities(self, state: State, slates: Tensor | None, behaviours: int) -> Tensor:
        items = self.item_traits[None] if slates is None else self.item_traits[slates]
        return true_probabilities(state["traits"], items)[..., :behaviours]

    def shifted_probabilities(self, state: State, slates: Tensor | None, shifts: Tensor) -> Tensor:
        items = self.item_traits[None] if slates is None else self.item_traits[slates]
        return true_probabilities(state["traits"], items, shifts)


class LabelMatrixModel(ResponseModel):
    """Each user responds to each item as the table records, and never changes."""

    name = "matrix"

    labels: Tensor

    def __init__(self, catalogue: Catalogue, settings: Settings, preset: Preset) -> None:
        super().__init__(catalogue, settings, preset)
        shape = (catalogue.n_users, catalogue.n_items, len(catalogue.behaviours))
        self.register_buffer("labels", torch.zeros(shape, dtype=torch.bool))

    @classmethod
    def of(cls, labels: Tensor, catalogue: Catalogue) -> Self:
        """Build the model from (U, N, F) booleans, in the catalogue's order."""
        model = cls(catalogue, Settings(), "calibrated")
        model.labels.copy_(labels)
        return model

    def start(self, histories: Histories) -> State:
        return {"users": torch.arange(histories.n_users)}

    def draw(self, state: State, slates: Tensor, noise: Tensor) -> Tensor:
        return self.probabilities(state, slates, noise.shape[-1])

    def probabilities(self, state: State, slates: Tensor | None, behaviours: int) -> Tensor:
        users = state["users"]
        labels = self.labels[users] if slates is None else self.labels[users[:, None], slates]
        return labels[..., :behaviours].float()
