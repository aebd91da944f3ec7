"""What fitting a response model gives, whichever way it was fitted."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy

from kuaisim.data.dataset import Dataset
from kuaisim.simulator.fidelity.metrics import auc
from kuaisim.simulator.models.base import ScoredModel
from kuaisim.simulator.models.link import JointBehaviours, Link, expected_sigmoid
from kuaisim.simulator.report import TasteReport, ValidationReport
from kuaisim.simulator.slate_effects import RepeatModel

_ROWS_AT_ONCE = 16_384

OnEpoch = Callable[[int, float], None]
"""A callback that gets each finished epoch's number, from 1, and its validation loss per row."""


@dataclass(frozen=True)
class Predictions:
    """The (R, F) scores of rows that the model had not learned from, and the link it had then."""

    link: Link
    scores: Tensor
    variances: Tensor | None = None

    def marginals(self) -> Tensor:
        """Return the (R, F) probabilities."""
        parts = []
        for first in range(0, len(self.scores), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            variances = None if self.variances is None else self.variances[rows]
            parts.append(self.link.marginals(self.scores[rows], variances=variances))
        return torch.cat(parts)

    def loss(self, feedback: Tensor) -> float:
        """Return the mean loss of a row, given the rows' (R, F) feedback as floats."""
        if self.variances is None:
            return self.link.losses(self.scores, feedback).sum().item() / len(feedback)
        assert isinstance(self.link, JointBehaviours)
        rates = expected_sigmoid(
            self.link.conditional_logits(self.scores, feedback), self.variances
        )
        total = binary_cross_entropy(rates.clamp(0, 1), feedback, reduction="sum")
        return total.item() / len(feedback)

    def report(self, feedback: Tensor, names: tuple[str, ...]) -> ValidationReport:
        """Score the predictions of the validation rows, which had this (R, F) feedback."""
        aucs = map(auc, feedback.float().T, self.marginals().T)
        return ValidationReport(self.loss(feedback.float()), dict(zip(names, aucs, strict=True)))

    def draw(self, repeats: int, rng: torch.Generator) -> Tensor:
        """Draw every row's feedback this many times over, as (repeats * R, F)."""
        scores = self.scores.repeat(repeats, 1)
        if self.variances is not None:
            stds = self.variances.sqrt().repeat(repeats, 1)
            scores.addcmul_(stds, torch.randn(scores.shape, generator=rng))
        return self.link.draw(scores, torch.rand(scores.shape, generator=rng))


@dataclass(frozen=True)
class ResponseFit:
    model: ScoredModel
    validation: ValidationReport
    test: Predictions
    test_for_ranking: Predictions
    """These know nothing of the user's other test rows, so that they can be compared."""
    repeats: RepeatModel | None
    checked_model: ScoredModel | None = None
    """The model before it learned from the test rows, if it did."""
    epoch: int | None = None
    """The epoch whose weights were kept, if the training stops early."""
    taste: TasteReport | None = None


def lengths_before_test(dataset: Dataset, test: Tensor) -> Tensor:
    """Return `past_lengths`, with all of a user's test rows given the history before the first.

    The per-user AUC needs that. Otherwise a click would raise the predictions of later rows, and so
    rank below them.
    """
    rows, past_lengths = dataset.rows, dataset.past_lengths()
    firsts = rows.lengths.scatter_reduce(0, rows.users[test], past_lengths[test], "amin")
    return firsts[rows.users].where(test, past_lengths)
