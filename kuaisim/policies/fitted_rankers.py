"""The models of `ease` and `trending`, which are fitted to a simulator's training rows."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.seeding import one_thread, tensor_digest
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.topk import best_items, top_scores, users_at_once
from kuaisim.simulator.observation import FEEDBACK, ITEMS, PADDING, USER
from kuaisim.simulator.popularity import Timeline, best_decay
from kuaisim.simulator.simulator import Simulator
from kuaisim.simulator.stored_log import StoredLog

MODELLED_ITEMS = 4096
"""EASE's memory grows with the square of this, and its time with the cube."""
PENALTY = 500.0
"""The middle of the three that Steck (2019) chose for his data sets: 200, 500 and 1,000. It is
fixed, because each further one that was tried would cost as much as the whole fit."""
_TIE_BREAK = 1e-9
_DENSE_USERS = 1024


def trending_scores(simulator: Simulator) -> Tensor:
    """Return the (N,) decayed counts of the primary responses, as the training rows end."""
    log = _log_of(simulator, "trending")
    if log.times is None:
        raise InputError(
            "trending needs the times of the logged rows, and this simulator has none. Fit one to "
            "a log that has timestamps, or use popular."
        )
    dataset, split = log.dataset, log.split
    is_positive = dataset.rows.feedback[:, dataset.behaviours.primary_index]
    earlier = Timeline.of(dataset, is_positive & split.train)
    later = dataset.rows.items[is_positive & split.valid]
    with one_thread():
        decay = best_decay([(earlier, earlier.counts() > 0, later)])
        return Timeline.of(dataset, is_positive & ~split.test).counts(decay.half_life).float()


@dataclass(frozen=True)
class EaseModel:
    """A linear model of each item from a user's other items, among M modelled items."""

    items: Tensor
    """(M,) the items that have positives from the most users, in that order."""
    weights: Tensor
    """(M, M) what a positive on the row's item adds to the score of the column's."""
    positives: csr_array
    """(U, M) ones for each user's positives in the training rows."""
    columns: Tensor
    """(N,) each item's place in `items`, or -1."""
    popularity: Tensor
    """(N,) how many users have a positive on each item, as a share of the most that any has."""
    primary_index: int

    @classmethod
    def of(cls, simulator: Simulator) -> "EaseModel":
        """Fit it, unless the same positives were fitted lately in this process."""
        return _fit_ease(_Positives.of(simulator))

    def scores(self, observation: Tensor, knows_users: bool) -> Tensor:
        """Return (B, N) scores. An item that is not modelled ties with the worst that is, and
        popularity breaks every tie."""
        modelled = self._modelled_scores(observation, knows_users).double()
        scores = modelled.amin(1, keepdim=True).repeat(1, len(self.columns))
        scores[:, self.items] = modelled
        return scores + _TIE_BREAK * self.popularity

    def lists(
        self, observation: Tensor, knows_users: bool, depth: int, candidates: Candidates | None
    ) -> Tensor:
        """Return (B, L) lists with `PADDING`, which start with each user's `depth` best items."""
        lists = []
        for group in observation.split(users_at_once(len(self.items))):
            scores = self._modelled_scores(group, knows_users)
            if candidates is not None:
                allowed = candidates.allows(group[:, USER], self.items.expand(len(group), -1))
                scores.masked_fill_(~allowed, -torch.inf)
            best = top_scores(scores, min(depth, len(self.items)))
            lists.append(self.items[best].where(scores.gather(1, best).isfinite(), PADDING))
        others = self.popularity.where(self.columns < 0, -1)
        rest = best_items(others, observation[:, USER], depth, candidates)
        return torch.cat([torch.cat(lists), rest.where(self.columns[rest] < 0, PADDING)], 1)

    def _modelled_scores(self, observation: Tensor, knows_users: bool) -> Tensor:
        """Return (B, M) scores, from the training positives of a known user, and from the positives
        in the observation of any other."""
        users, history = observation[:, USER], observation[:, ITEMS]
        is_known = (users != PADDING) & knows_users
        columns = self.columns[history]
        is_used = (observation[:, FEEDBACK] >> self.primary_index & 1).bool()
        is_used &= (history != PADDING) & (columns >= 0) & ~is_known[:, None]
        shown = _binary(is_used.nonzero()[:, 0], columns[is_used], len(users), len(self.items))
        logged = self.positives[users.clamp_min(0).numpy()].multiply(is_known[:, None].numpy())
        return torch.from_numpy((shown + logged) @ self.weights.numpy())


@dataclass(frozen=True)
class _Positives:
    """The training rows that have a primary response. Equal ones have the same fit."""

    digest: str
    n_users: int
    n_items: int
    primary_index: int
    users: Tensor = field(compare=False)
    items: Tensor = field(compare=False)

    @classmethod
    def of(cls, simulator: Simulator) -> Self:
        log = _log_of(simulator, "ease")
        rows, primary = log.dataset.rows, log.dataset.behaviours.primary_index
        kept = rows.feedback[:, primary] & ~log.split.test
        pairs = rows.users[kept], rows.items[kept]
        return cls(tensor_digest(*pairs), rows.n_users, simulator.n_items, primary, *pairs)


@lru_cache(maxsize=2)
@one_thread()
def _fit_ease(rows: _Positives) -> EaseModel:
    positives = _binary(rows.users, rows.items, rows.n_users, rows.n_items)
    counts = torch.from_numpy(np.bincount(positives.indices, minlength=rows.n_items))
    n_modelled = min(MODELLED_ITEMS, int(counts.count_nonzero()))
    items = counts.argsort(descending=True, stable=True)[:n_modelled]
    positives = positives[:, items.numpy()]

    gram = _gram(positives)
    gram.diagonal().add_(PENALTY)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    weights = (inverse / -inverse.diagonal()).fill_diagonal_(0).contiguous()

    columns = torch.full((rows.n_items,), -1).index_copy_(0, items, torch.arange(n_modelled))
    popularity = counts.double() / counts.max()
    return EaseModel(items, weights, positives, columns, popularity, rows.primary_index)


def _gram(positives: csr_array) -> Tensor:
    """Return the (M, M) numbers of users who have both of two items.

    A sparse product costs the square of each user's positives, so a dense one takes the heavy ones.
    """
    is_heavy = np.diff(positives.indptr) > positives.shape[1] // 16
    light, heavy = positives[~is_heavy], positives[is_heavy]
    gram = torch.from_numpy((light.T @ light).toarray())
    for first in range(0, heavy.shape[0], _DENSE_USERS):
        block = torch.from_numpy(heavy[first : first + _DENSE_USERS].toarray())
        gram.addmm_(block.T, block)
    return gram


def _binary(rows: Tensor, columns: Tensor, n_rows: int, n_columns: int) -> csr_array:
    """Return a matrix that has a one at each pair, however often the pair is given."""
    ones = np.ones(len(rows), np.float32)
    matrix = csr_array((ones, (rows.numpy(), columns.numpy())), shape=(n_rows, n_columns))
    matrix.data[:] = 1
    return matrix


def _log_of(simulator: Simulator, name: str) -> StoredLog:
    log = simulator.log
    if log is None:
        raise InputError(
            f"{name} is fitted to the log's training rows, which this simulator does not keep. Fit "
            "a new one, without the paper preset."
        )
    behaviours = log.dataset.behaviours
    if not log.dataset.rows.feedback[log.split.train, behaviours.primary_index].any():
        raise InputError(f"{name} needs training rows with {behaviours.primary}, and has none.")
    return log
