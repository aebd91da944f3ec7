"""The methods that do not learn when to ask. `policy_gradient` has one that does."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding

from kuaisim.data.readers.kuairec import Training
from kuaisim.extras.studies.kuairec.dialogue import RECOMMEND, SLATE, Dialogues, Method

# These six were chosen on a held-out tenth of the training positives.
_WIDTH = 16
_STEPS = 400
_BATCH = 1024
_NEGATIVES = 512
_LEARNING_RATE = 0.01
_PRIOR_STD = 0.15

_DENIED_PENALTY = 100.0
_MIN_SPLIT = 0.1


class Factorisation(nn.Module):
    """A factorisation machine, which is fitted when it is made.

    score = item bias + (user vector + the confirmed tags' vectors) . item vector
    """

    def __init__(self, training: Training) -> None:
        super().__init__()
        n_items, n_tags = training.tags.shape
        self.tags = training.tags.float()
        sizes = (training.n_users, n_tags, n_items, n_tags)
        self.users, self.confirmed, self.items, self.item_tags = (
            nn.Parameter(0.02 * torch.randn(size, _WIDTH)) for size in sizes
        )
        self.biases = nn.Parameter((training.items.bincount(minlength=n_items) + 1.0).log())
        self._fit(training)

    def forward(self, users: Tensor, confirmed: Tensor, items: Tensor) -> Tensor:
        """Return (B, C) scores for (B,) users, their (B, T) confirmed tags and (C,) items."""
        queries = self._queries(users, confirmed)
        return torch.addmm(self.biases[items], queries, self._vectors(items).T)

    def _queries(self, users: Tensor, confirmed: Tensor) -> Tensor:
        return embedding(users, self.users) + confirmed.float() @ self.confirmed

    def _vectors(self, items: Tensor) -> Tensor:
        return embedding(items, self.items) + self.tags[items] @ self.item_tags

    def _fit(self, training: Training) -> None:
        """Fit by sampled softmax. The negatives are random items that have the confirmed tags."""
        optimizer = torch.optim.Adam(self.parameters(), _LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, _STEPS)
        for _ in range(_STEPS):
            rows = torch.randint(len(training.users), (_BATCH,))
            users, items = training.users[rows], training.items[rows]
            others = torch.randint(len(self.tags), (_NEGATIVES,))
            confirmed = self.tags[items] * (torch.rand(_BATCH, self.tags.shape[1]) < 0.5)
            positives = (self._queries(users, confirmed) * self._vectors(items)).sum(1)
            ruled_out = confirmed @ (1 - self.tags[others]).T
            negatives = self(users, confirmed, others) - 1e4 * ruled_out
            logits = torch.column_stack([positives + self.biases[items], negatives])
            prior = (self.users.square().sum() + self.items.square().sum()) / (2 * _PRIOR_STD**2)
            optimizer.zero_grad()
            loss = cross_entropy(logits, torch.zeros_like(items))
            (loss + prior / len(training.users)).backward()
            optimizer.step()
            schedule.step()
        self.requires_grad_(False)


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
    """Recommends by the factorisation, and never asks.

    Its subclasses do ask, so it puts an item with a denied tag last.
    """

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


def best_question(dialogues: Dialogues, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the largest share of the (B, C) weights that a new tag splits off, and that tag.

    The share is that of the smaller side, so it is at most one half.
    """
    shares = weights @ dialogues.tags.float() / weights.sum(1, keepdim=True)
    splits = shares.minimum(1 - shares).masked_fill(dialogues.confirmed | dialogues.denied, 0)
    return splits.max(1)
