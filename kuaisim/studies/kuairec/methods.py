"""The methods that do not learn when to ask."""

import torch
from torch import Tensor

from kuaisim.data.readers.kuairec_labels import Training
from kuaisim.studies.kuairec.dialogue import RECOMMEND, SLATE, Dialogues, Method
from kuaisim.studies.kuairec.factorisation import Factorisation

_RULED_OUT = 100.0
_LEAST_SPLIT = 0.1


class Random(Method):
    def scores(self, dialogues: Dialogues) -> Tensor:
        return torch.rand(dialogues.candidates.shape, generator=dialogues.generator)


class Popularity(Method):
    """The items that the most users liked."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        votes = self._votes(training).double()
        totals = training.items.bincount(votes, minlength=len(training.tags))
        self._places = totals.argsort(stable=True).argsort()  # No ties are left to chance.

    def scores(self, dialogues: Dialogues) -> Tensor:
        return self._places[dialogues.items]

    def _votes(self, training: Training) -> Tensor:
        return torch.ones(len(training.users))


class Positivity(Popularity):
    """The items with the highest share of a user's positives, on average over users."""

    def _votes(self, training: Training) -> Tensor:
        return 1 / training.users.bincount()[training.users]


class FactorisationOnly(Method):
    """It never asks. For the methods that do, an item with a denied tag comes last."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self.model = Factorisation(training)

    def scores(self, dialogues: Dialogues) -> Tensor:
        scores: Tensor = self.model(dialogues.users, dialogues.confirmed, dialogues.items)
        return scores.addmm_(dialogues.denied.float(), dialogues.tags.float().T, alpha=-_RULED_OUT)


class MaxEntropy(FactorisationOnly):
    """Asks about the tag that best halves the candidates, while one splits off a tenth or more."""

    def ask(self, dialogues: Dialogues, scores: Tensor) -> Tensor:
        candidates = dialogues.candidates.float()
        split, tag = best_question(dialogues, candidates)
        return tag.where((split >= _LEAST_SPLIT) & (candidates.sum(1) > SLATE), RECOMMEND)


def best_question(dialogues: Dialogues, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The largest share of (B, C) weights, up to half, that a new tag splits off; and the tag."""
    shares = weights @ dialogues.tags.float() / weights.sum(1, keepdim=True)
    splits = shares.minimum(1 - shares).masked_fill(dialogues.confirmed | dialogues.denied, 0)
    split, tag = splits.max(1)
    return split, tag
