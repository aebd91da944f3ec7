"""The methods that do not learn when to ask."""

import torch
from torch import Tensor

from kuaisim.data.readers.kuairec_labels import Training
from kuaisim.studies.kuairec.dialogue import RECOMMEND, SLATE, Dialogues, Method
from kuaisim.studies.kuairec.factorisation import Factorisation

_DENIED_PENALTY = 100.0
_MIN_SPLIT = 0.1


class Random(Method):
    def scores(self, dialogues: Dialogues) -> Tensor:
        return torch.rand(dialogues.candidates.shape, generator=dialogues.generator)


class Popularity(Method):
    """Recommends the items that the most users liked."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        votes = self._votes(training).double()
        totals = training.items.bincount(votes, minlength=len(training.tags))
        self._ranks = totals.argsort(stable=True).argsort()  # Ranks have no ties to break.

    def scores(self, dialogues: Dialogues) -> Tensor:
        return self._ranks[dialogues.items]

    def _votes(self, training: Training) -> Tensor:
        return torch.ones(len(training.users))


class Positivity(Popularity):
    """Recommends the items with the highest share of a user's positives, on average over users."""

    def _votes(self, training: Training) -> Tensor:
        return 1 / training.users.bincount()[training.users]


class FactorisationOnly(Method):
    """It never asks. In the subclasses that do, an item with a denied tag comes last."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self.model = Factorisation(training)

    def scores(self, dialogues: Dialogues) -> Tensor:
        scores: Tensor = self.model(dialogues.users, dialogues.confirmed, dialogues.items)
        denied_tags = dialogues.denied.float()
        return scores.addmm_(denied_tags, dialogues.tags.float().T, alpha=-_DENIED_PENALTY)


class MaxEntropy(FactorisationOnly):
    """Asks about the tag that best halves the candidates, if it splits off a tenth or more."""

    def ask(self, dialogues: Dialogues, scores: Tensor) -> Tensor:
        candidates = dialogues.candidates.float()
        split, tag = best_question(dialogues, candidates)
        return tag.where((split >= _MIN_SPLIT) & (candidates.sum(1) > SLATE), RECOMMEND)


SIMPLE_METHODS: dict[str, type[Method]] = {
    "random": Random,
    "popularity": Popularity,
    "positivity": Positivity,
    "fm": FactorisationOnly,
    "max_entropy": MaxEntropy,
}


def best_question(dialogues: Dialogues, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the largest share of the (B, C) weights that a new tag splits off, and that tag.

    The share is that of the smaller side, so it is at most one half.
    """
    shares = weights @ dialogues.tags.float() / weights.sum(1, keepdim=True)
    splits = shares.minimum(1 - shares).masked_fill(dialogues.confirmed | dialogues.denied, 0)
    return splits.max(1)
