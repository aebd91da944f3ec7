"""Links turn scores into feedback. This file has the interface and the original KuaiSim's link."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from kuaisim.simulator.exclusions import Exclusion


class Link(nn.Module, ABC):
    """Turns a model's (..., F) scores into a joint distribution of the behaviours."""

    exclusions: Sequence[Exclusion] = ()
    """The pairs of outcomes that it never draws together."""

    @abstractmethod
    def losses(self, scores: Tensor, feedback: Tensor) -> Tensor:
        """Return the (R, F) training losses of (R, F) feedback."""

    def loss_per_row(self, scores: Tensor, feedback: Tensor) -> float:
        return self.losses(scores, feedback).sum().item() / len(scores)

    @abstractmethod
    def draw(self, scores: Tensor, noise: Tensor) -> Tensor:
        """Draw zeros and ones, using one uniform number for each."""

    @abstractmethod
    def marginals(self, scores: Tensor) -> Tensor:
        """Return each behaviour's exact probability. `scores` may hold only the first few."""

    @abstractmethod
    def initialise(self, feedback: Tensor) -> None:
        """Initialise the link from a sample of the training feedback."""

    def rule_out(self, feedback: Tensor) -> None:
        """Rule out the pairs of outcomes that these (R, F) logged booleans exclude."""

    def recalibrate(self, scores: Tensor, feedback: Tensor) -> None:
        """Adjust to the validation rows, once the model is trained."""


class DoubledSigmoid(Link):
    """The original KuaiSim's link: independent probabilities of sigmoid(sigmoid(score)).

    Those lie between .5 and .73. In the loss, a behaviour's negatives together weigh as much as its
    positives.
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

    def initialise(self, feedback: Tensor) -> None:
        self.odds = feedback.sum(0) / (1 - feedback).sum(0).clamp_min(1)
