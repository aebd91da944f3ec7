"""A fully observed table of labels, as a response model."""

from typing import Self

import torch
from torch import Tensor

from kuaisim.core.settings import Settings
from kuaisim.data.history import Histories
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.response import Preset, ResponseModel, State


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
