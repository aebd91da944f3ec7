"""Ordinary models of the primary behaviour, which a simulator should rank as well as.

Each is fitted twice. A fit to the training rows lets the validation rows choose its settings, and
a fit to both then ranks the test rows. Items' rates and popularities come from every user's rows.
The rest is learned from the `sample` of users, which bounds the time and the memory.
"""

from collections.abc import Iterator
from itertools import pairwise, product

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from kuaisim.core.seeding import one_thread
from kuaisim.data.attributes import Attributes
from kuaisim.data.dataset import Dataset, Split
from kuaisim.data.history import Histories
from kuaisim.simulator.fidelity.metrics import precisions, user_auc
from kuaisim.simulator.popularity import Decay, Timeline, best_decay

Floats = NDArray[np.floating]
Indices = NDArray[np.integer]

_ITEM_PRIOR_ROWS = (20, 5, 10, 50, 100)
"""An item's rate is shrunk by one of these numbers of rows. The first wins a tie."""
_USER_PRIOR_ROWS, _GROUP_PRIOR_ROWS = 10, 200
_RANKS = (1, 2, 4, 8, 16, 32)
_CHOICE_RANKS = (4, 8, 16, 32, 64)
_HALF_LIVES = (np.inf, 90, 30, 10, 3, 1)  # Days
_MAX_ITEMS = 20_000
"""A factorisation has vectors for at most this many items."""
_MAX_SCORES = 2**22


def response_scores(dataset: Dataset, split: Split, sample: Tensor) -> dict[str, Tensor]:
    """Return each model's scores of the test rows of the users that the (U,) `sample` marks.

    The models are `item_rates`, and those rates plus a weighted sum of terms that are learned from
    their residuals: a `factorisation`, and `feature_crosses` if the items have features.
    """
    sampled = sample[dataset.rows.users]
    valid, test = (dataset.rows.select(part & sampled) for part in (split.valid, split.test))
    groups = (valid.groups() if len(valid) else valid.users).numpy()

    def validation_auc(prior: int) -> float:
        rates = torch.from_numpy(early.item_rates(prior))[valid.items]
        return user_auc(labels, rates, torch.from_numpy(groups)) or 0.0

    early, labels = _Responses(dataset, split.train, sampled), _labels(dataset, valid)
    prior = max(_ITEM_PRIOR_ROWS, key=validation_auc)
    # Only differences among one user's rows in one context bear on a ranking.
    errors = _centred(labels.numpy() - early.item_rates(prior)[valid.items.numpy()], groups)
    weights = {
        name: _weights([_centred(term, groups) for term in terms], errors)
        for name, terms in early.terms(prior, valid).items()
    }
    late = _Responses(dataset, ~split.test, sampled)
    rates = late.item_rates(prior)[test.items.numpy()]
    scores = {"item_rates": rates}
    for name, terms in late.terms(prior, test).items():
        scores[name] = rates + weights[name] @ np.stack(terms)
    return {name: torch.from_numpy(values) for name, values in scores.items()}


class _Responses:
    """The primary behaviour in the `known` rows."""

    def __init__(self, dataset: Dataset, known: Tensor, sampled: Tensor) -> None:
        rows, n_items = dataset.rows, len(dataset.item_ids)
        responded = rows.feedback[:, dataset.behaviours.primary_index]
        self._positives = rows.items[known & responded].bincount(minlength=n_items).numpy()
        self._counts = rows.items[known].bincount(minlength=n_items).numpy()
        self._dataset = dataset
        self._rows = rows.select(known & sampled)

    def item_rates(self, prior: int) -> Floats:
        overall = self._positives.sum() / self._counts.sum()
        return np.asarray((self._positives + prior * overall) / (self._counts + prior))

    def terms(self, prior: int, asked: Histories) -> dict[str, list[Floats]]:
        """Return each personalised model's terms for the `asked` rows."""
        members, places = torch.cat([self._rows.users, asked.users]).unique(return_inverse=True)
        users, asked_users = np.split(places.numpy(), [len(self._rows)])
        items, shape = self._rows.items.numpy(), (len(members), len(self._counts))
        residuals = _labels(self._dataset, self._rows).numpy() - self.item_rates(prior)[items]
        for codes in () if self._rows.contexts is None else self._rows.contexts.T.numpy():
            residuals = _centred(residuals, codes)
        residuals = _centred(residuals, users, _USER_PRIOR_ROWS)
        sums = _matrix(residuals, users, items, shape)
        counts = _matrix(np.ones(len(users)), users, items, shape)
        pairs = asked_users, asked.items.numpy()
        terms = {"factorisation": list(_factor_terms(sums, counts, *pairs))}
        features = self._dataset.item_attributes
        if features.names:
            user_features = _multi_hot(self._dataset.user_attributes, members)
            crosses = _cross_terms(sums, counts, user_features, features, *pairs)
            terms["feature_crosses"] = list(crosses)
        return terms


def _factor_terms(
    sums: csr_array, counts: csr_array, users: Indices, items: Indices
) -> Iterator[Floats]:
    """Yield what each band of an SVD's factors predicts, so that the weights choose the rank."""
    kept, columns = _commonest(counts.sum(0))
    # Unscaled, the factors would describe only the users and items with the most rows.
    user_scales = (counts.sum(1) + _USER_PRIOR_ROWS)[:, None] ** -0.5
    item_scales = (counts.sum(0)[kept] + _USER_PRIOR_ROWS) ** -0.5
    matrix = (sums[:, kept] * user_scales * item_scales).tocsr()
    axes = _svd_axes(matrix, _RANKS[-1])
    user_vectors, item_vectors = matrix @ axes, np.pad(axes, ((0, 1), (0, 0)))
    for first, last in pairwise((0, *_RANKS)):
        yield (user_vectors[users, first:last] * item_vectors[columns[items], first:last]).sum(1)


def _cross_terms(
    sums: csr_array,
    counts: csr_array,
    user_features: csr_array,
    features: Attributes,
    users: Indices,
    items: Indices,
) -> Iterator[Floats]:
    """For each item feature, yield the effect of the user, and that of the user's features."""
    seen = np.union1d(counts.indices, items)
    sums, counts, items = sums[:, seen], counts[:, seen], seen.searchsorted(items)
    all_values = _multi_hot(features, torch.from_numpy(seen)).tocsc()
    column_of = np.array([name.partition("=")[0] for name in features.names])
    for column in features.columns:
        values = all_values[:, np.flatnonzero(column_of == column)].tocsr()
        totals, sizes = (sums @ values).toarray(), (counts @ values).toarray()
        own = totals / (sizes + _USER_PRIOR_ROWS)
        shared = user_features.T @ totals / (user_features.T @ sizes + _GROUP_PRIOR_ROWS)
        rows, codes = values[items].nonzero()
        for effects in (own, user_features @ shared):
            yield np.bincount(rows, effects[users[rows], codes], len(users)).astype(float)


def _weights(terms: list[Floats], targets: Floats) -> Floats:
    """Regress the targets on the terms. A term that does not help gets a weight of zero."""
    from scipy.optimize import nnls  # A training worker never needs it.

    if not len(targets):
        return np.zeros(len(terms))
    return np.asarray(nnls(np.stack(terms, 1), targets, maxiter=100 * len(terms))[0])


def choice_lists(
    dataset: Dataset, split: Split, sample: Tensor, users: Tensor, top: int
) -> dict[str, Tensor]:
    """Return each model's (B, top) new items for these sorted users of a log of positives.

    `popularity` counts recent choices for more. The `factorisation` is a truncated SVD of who chose
    what, and may also favour the items whose popularity is rising. A short list ends in -1.
    """
    first = dataset.rows.first_showings()
    sampled = sample[dataset.rows.users] & first
    items, n_items = dataset.rows.items, len(dataset.item_ids)

    def timeline_of(known: Tensor) -> Timeline:
        ages = dataset.days[known].max() - dataset.days[known & first]  # In whole days.
        return Timeline(items[known & first], ages, torch.ones(len(ages)), n_items)

    every_item = torch.ones(n_items, dtype=torch.bool)
    forecast = timeline_of(split.train), every_item, items[split.valid & first]
    decay = best_decay([forecast], _HALF_LIVES, floors=[Decay().floor])

    def fitted(known: Tensor) -> _Choices:
        counts = timeline_of(known).floored_counts(decay)
        recent, overall = (np.asarray(each / each.sum()) for each in counts)
        return _Choices(dataset.rows.select(known & sampled), recent, overall, top)

    early, valid = fitted(split.train), dataset.rows.select(split.valid & sampled)
    judges = valid.users.unique()
    judges = judges[:: 1 + len(judges) * len(early.items) // _MAX_SCORES]
    rank, trend = max(
        product(_CHOICE_RANKS, (0, 1)),
        key=lambda settings: float(precisions(early.lists(judges, *settings), judges, valid).sum()),
    )
    late = fitted(~split.test)
    return {"popularity": late.lists(users, 0, 0), "factorisation": late.lists(users, rank, trend)}


class _Choices:
    """A truncated SVD of first choices, over the items that are most popular now."""

    def __init__(self, rows: Histories, recent: Floats, overall: Floats, top: int) -> None:
        self.items, _ = _commonest(recent)
        shape = rows.n_users, len(recent)
        matrix = _matrix(np.ones(len(rows)), rows.users.numpy(), rows.items.numpy(), shape)
        self._matrix = matrix[:, self.items]
        self._axes = _svd_axes(self._matrix[rows.users.unique().numpy()], _CHOICE_RANKS[-1])
        self._recent = recent[self.items]
        self._trends = self._recent / overall[self.items]
        self._top = top

    def lists(self, users: Tensor, rank: int, trend: int) -> Tensor:
        """Rank by the first `rank` factors. Popularity ranks the items that they say nothing of."""
        axes = self._axes[:, :rank]
        lists = []
        for part in users.split(_MAX_SCORES // len(self.items)):
            had = self._matrix[part.numpy()]
            scores = had @ axes @ (axes.T * self._trends**trend) + 1e-3 * self._recent
            scores[had.nonzero()] = -np.inf
            best = torch.from_numpy(scores).topk(self._top)
            lists.append(
                torch.from_numpy(self.items)[best.indices].where(best.values.isfinite(), -1)
            )
        return torch.cat(lists)


def _labels(dataset: Dataset, rows: Histories) -> Tensor:
    return rows.feedback[:, dataset.behaviours.primary_index].float()


def _centred(values: Floats, groups: Indices, prior_rows: int = 0) -> Floats:
    """Subtract from each value the mean of its group, shrunk towards zero by `prior_rows`."""
    sizes = np.bincount(groups)[groups] + prior_rows
    return np.asarray(values - np.bincount(groups, values)[groups] / sizes)


def _matrix(values: Floats, rows: Indices, columns: Indices, shape: tuple[int, int]) -> csr_array:
    return csr_array((values.astype(np.float32), (rows, columns)), shape)


def _multi_hot(features: Attributes, which: Tensor) -> csr_array:
    codes = features.codes[which].numpy()
    rows, places = codes.nonzero()
    shape = len(codes), len(features.names)
    return _matrix(np.ones(len(rows)), rows, codes[rows, places] - 1, shape)


def _commonest(counts: Floats) -> tuple[Indices, Indices]:
    """Return the items that get vectors, and each item's place among them, or else -1."""
    kept = np.argsort(-counts, kind="stable")[:_MAX_ITEMS]
    places = np.full(len(counts), -1)
    places[kept] = np.arange(len(kept))
    return kept, places


def _svd_axes(matrix: csr_array, rank: int) -> Floats:
    """Return up to `rank` right singular vectors, as columns."""
    from sklearn.utils.extmath import randomized_svd  # A training worker never needs it.

    if not matrix.count_nonzero():
        return np.zeros((matrix.shape[1], 0), np.float32)
    with one_thread():  # The import may have loaded another BLAS, which needs the limit too.
        return np.asarray(randomized_svd(matrix, min(rank, *matrix.shape), random_state=0)[2].T)
