"""From a model's scores to feedback: the interface, and the original KuaiSim's way."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits


class Link(nn.Module, ABC):
    """Turns a model's (..., F) scores into a joint law of the behaviours."""

    @abstractmethod
    def losses(self, scores: Tensor, feedback: Tensor) -> Tensor:
        """(R, F) what fitting minimises, for (R, F) feedback."""

    def mean_loss(self, scores: Tensor, feedback: Tensor) -> float:
        """Of a row, over all its behaviours."""
        return self.losses(scores, feedback).sum().item() / len(scores)

    @abstractmethod
    def draw(self, scores: Tensor, noise: Tensor) -> Tensor:
        """Zeros and ones, from as many uniform numbers."""

    @abstractmethod
    def marginals(self, scores: Tensor) -> Tensor:
        """The exact probabilities of the behaviours, which may be the first few of the F."""

    @abstractmethod
    def begin(self, feedback: Tensor) -> None:
        """Prepare to be fitted to rows like these."""

    def recalibrate(self, scores: Tensor, feedback: Tensor) -> None:
        """Adjust to the validation rows, once the model is trained."""


class DoubledSigmoid(Link):
    """Independent behaviours, each with a probability of sigmoid(sigmoid(score)): .5 to .73.

    In the loss, a behaviour's negatives together weigh as much as its positives.
    """

    odds: Tensor

    def __init__(self, behaviours: int) -> None:
        super().__init__()
        self.register_buffer("odds", torch.ones(behaviours))

    def losses(self, scores: Tensor, feedback: Tensor) -> Tensor:
        weights = feedback + (1 - feedback) * self.odds
        return binary_cross_entropy_with_logits(
            scores.sigmoid(), feedback, weights, reduction="none"
        )

    def draw(self, scores: Tensor, noise: Tensor) -> Tensor:
        return (noise < self.marginals(scores)).float()

    def marginals(self, scores: Tensor) -> Tensor:
        return scores.sigmoid().sigmoid()

    def begin(self, feedback: Tensor) -> None:
        self.odds = feedback.sum(0) / (1 - feedback).sum(0).clamp_min(1)
