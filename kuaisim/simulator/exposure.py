"""The exposure model: which items the logging policy shows to which user.

The probability that a row of user u shows item i is proportional to p(i) x exp(query . vector),
where p(i) is the item's share of the log. `fit_exposure` trains it.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag

from kuaisim.data.attributes import Attributes
from kuaisim.data.dataset import Dataset, Split
from kuaisim.data.history import Histories
from kuaisim.simulator.report import ExposureReport
from kuaisim.simulator.solvers import batches_per_epoch

WIDTH = 32
_PRIOR_ROWS = 2
"""A user's mean vectors are shrunk as if the user had this many more rows, with a zero vector."""
_ID_STD, _ITEM_FEATURE_STD, _USER_FEATURE_STD = 0.35, 0.3, 0.05
"""The standard deviations of the embeddings' Gaussian priors."""
_SAMPLE = 4096
"""A sum over more users or items than this is estimated from a sample of this size."""


@dataclass(frozen=True)
class Block:
    """Users and items whose rows were cut out of the log, so that their absence says nothing."""

    users: Tensor  # (U,) booleans
    items: Tensor  # (N,) booleans

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        users = torch.zeros(len(dataset.user_ids), dtype=torch.bool)
        items = torch.zeros(len(dataset.item_ids), dtype=torch.bool)
        if dataset.unbiased is not None and not dataset.randomised:
            users[dataset.unbiased.rows.users] = items[dataset.unbiased.rows.items] = True
        return cls(users, items)

    def log_boosts(self, rows: Histories) -> Tensor:
        """Return the (N,) logs of what the items' counts would be multiplied by without the cut."""
        outside = ~self.users[rows.users]
        others = outside & ~self.items[rows.items]
        return self.items * (1 + (~outside).sum() / others.sum().clamp_min(1)).log()


class TwoTowers(nn.Module):
    """Embeds an item from its id and features, and a user from their profile and logged items."""

    user_codes: Tensor
    item_codes: Tensor

    def __init__(self, users: Attributes, items: Attributes, primary: int) -> None:
        super().__init__()
        self._primary = primary
        self.item_ids = nn.Parameter(0.02 * torch.randn(len(items.codes), WIDTH))
        self.item_features = nn.Parameter(0.05 * torch.randn(len(items.names) + 1, WIDTH))
        self.user_features = nn.Parameter(0.02 * torch.randn(len(users.names) + 1, WIDTH))
        self.of_history = nn.Linear(2 * WIDTH, WIDTH)
        with torch.no_grad():
            self.of_history.weight.copy_(torch.eye(WIDTH, 2 * WIDTH))
            self.of_history.bias.zero_()
        self.register_buffer("user_codes", users.codes, persistent=False)
        self.register_buffer("item_codes", items.codes, persistent=False)

    def vectors(self, items: Tensor | None = None) -> Tensor:
        """Return the (R, WIDTH) vectors of these items, or (N, WIDTH) for all."""
        codes = self.item_codes if items is None else self.item_codes[items]
        own = self.item_ids if items is None else embedding(items, self.item_ids)
        return own + embedding_bag(codes, self.item_features, mode="sum", padding_idx=0)

    def queries(self, rows: Histories) -> Tensor:
        """Return the (U, WIDTH) queries of all users, given their rows."""
        vectors = self.vectors()
        sums, counts = [], []
        for weights in self._weights(rows).T:
            sums.append(
                embedding_bag(
                    rows.items, vectors, rows.starts, mode="sum", per_sample_weights=weights
                )
            )
            counts.append(torch.zeros(rows.n_users).index_add_(0, rows.users, weights))
        means = torch.stack(sums, 1) / (torch.stack(counts, 1)[..., None] + _PRIOR_ROWS)
        history: Tensor = self.of_history(means.flatten(1))
        return self._profiles(torch.arange(rows.n_users)) + history

    def leave_one_out(self, rows: Histories) -> tuple[Tensor, Tensor]:
        """Return each row's item vector, and its user's query given their other rows."""
        users, owners = rows.users.unique_consecutive(return_inverse=True)
        vectors = self.vectors(rows.items)
        weights = self._weights(rows)[..., None]
        own = vectors[:, None] * weights

        def sum_of_others(values: Tensor) -> Tensor:
            totals = values.new_zeros(len(users), *values.shape[1:]).index_add(0, owners, values)
            return totals.index_select(0, owners) - values

        sums, counts = sum_of_others(own), sum_of_others(weights)
        history = self.of_history((sums / (counts + _PRIOR_ROWS)).flatten(1))
        return vectors, self._profiles(users).index_select(0, owners) + history

    def log_prior(self) -> Tensor:
        return -0.5 * (
            self.item_ids.square().sum() / _ID_STD**2
            + self.item_features.square().sum() / _ITEM_FEATURE_STD**2
            + self.user_features.square().sum() / _USER_FEATURE_STD**2
        )

    def _weights(self, rows: Histories) -> Tensor:
        """Return (R, 2) weights: of the mean of the shown items, and of the positive ones."""
        return torch.stack([torch.ones(len(rows)), rows.feedback[:, self._primary].float()]).T

    def _profiles(self, users: Tensor) -> Tensor:
        return embedding_bag(self.user_codes[users], self.user_features, mode="sum", padding_idx=0)


class ExposureModel(nn.Module):
    """The fitted towers, with the tables that turn their scores into match and popularity."""

    sharpness: Tensor
    """It scales the towers' scores. It is zero if they are no better than popularity alone."""
    log_shares: Tensor
    """(N,) log p(i)."""
    popularity: Tensor
    """(N,) log p(i), less its mean over the logged rows."""
    user_offsets: Tensor
    """(U,) what turns a user's scores into log p(i | u) - log p(i)."""
    item_offsets: Tensor
    """(N,) what centres that log ratio on the users who are shown the item. The centred log ratio
    is called the match."""

    def __init__(self, towers: TwoTowers) -> None:
        super().__init__()
        self.towers = towers
        self.register_buffer("sharpness", torch.zeros(()))
        self.register_buffer("user_offsets", torch.zeros(len(towers.user_codes)))
        for name in ("log_shares", "popularity", "item_offsets"):
            self.register_buffer(name, torch.zeros(len(towers.item_codes)))

    def factors(self, rows: Histories) -> tuple[Tensor, Tensor]:
        """Return (U, WIDTH + 2) and (N, WIDTH + 2) factors, whose dot product is the match."""
        queries, vectors = self.sharpness * self.towers.queries(rows), self.towers.vectors()
        return (
            torch.column_stack([queries, self.user_offsets, torch.ones(len(queries))]),
            torch.column_stack([vectors, torch.ones(len(vectors)), self.item_offsets]),
        )

    def logits(self, match: Tensor) -> Tensor:
        """Turn a (B, N) match into log p(i | u)."""
        return match + (self.log_shares - self.item_offsets)

    def tabulate(self, rows: Histories, block: Block) -> None:
        """Fill the tables from the logged rows that an episode starts from."""
        counts = rows.items.bincount(minlength=len(self.log_shares)).float()
        counts = counts * block.log_boosts(rows).exp() + 0.5
        self.log_shares = (counts / counts.sum()).log()
        self.popularity = self.log_shares - self.log_shares[rows.items].mean()
        if not self.sharpness:
            return
        queries, vectors = self.sharpness * self.towers.queries(rows), self.towers.vectors()
        items, log_weights = weighted_sample(counts)
        sampled = vectors[items].T
        totals = [log_weights.addmm(part, sampled).logsumexp(1) for part in queries.split(64)]
        self.user_offsets = -torch.cat(totals)
        # The model's distribution of an item's users is far less noisy than its few logged users.
        users, log_weights = weighted_sample(rows.lengths.float())
        sampled = queries[users].T
        offsets = self.user_offsets[users]
        centres = []
        for part in vectors.split(64):
            log_ratios = offsets.addmm(part, sampled)
            centres.append(((log_ratios + log_weights).softmax(1) * log_ratios).sum(1))
        self.item_offsets = -torch.cat(centres)


def weighted_sample(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return indices and their log weights, which stand for a distribution with these counts."""
    if len(counts) <= _SAMPLE:
        return torch.arange(len(counts)), (counts / counts.sum()).log()
    shares = counts.double().cumsum(0) / counts.double().sum()
    drawn = torch.searchsorted(shares, (torch.arange(_SAMPLE) + 0.5) / _SAMPLE)
    return drawn, torch.full((_SAMPLE,), -math.log(_SAMPLE))


_EPOCHS = 6
_LEARNING_RATE = 0.02
_NEGATIVES = 128
_TRAINING_ROWS = 3_000_000
"""A large log gets fewer epochs, so that training takes about this many rows, or one epoch."""
_HELD_OUT_ROWS = 16_384
"""The model is validated and tested on samples of at most this many rows."""


def fit_exposure(
    dataset: Dataset, split: Split, block: Block, weights: Tensor | None = None
) -> tuple[ExposureModel, ExposureReport]:
    """Train on the training rows, and keep the best epoch on the validation rows.

    `weights` are (R,) weights of the rows' losses. Call this under `seeded`.
    """
    rows, first = dataset.rows, dataset.rows.first_showings()
    training = rows.select(first & split.train)
    valid = _HeldOut(rows.select(first & split.valid), block)
    test = _HeldOut(rows.select(first & split.test), block)
    towers = TwoTowers(
        dataset.user_attributes, dataset.item_attributes, dataset.behaviours.primary_index
    )
    model = ExposureModel(towers)
    past = rows.select(split.train)
    is_past = valid.competitors_among(training)
    sharpnesses = torch.arange(9) / 5
    weights = None if weights is None else weights[first & split.train]

    # For a log of positives the towers are the main model, so they are trained for longer.
    epochs = 3 * _EPOCHS if dataset.positives_only else _EPOCHS
    best_gain, best_weights = 0.0, towers.state_dict()
    for _ in train_towers(towers, training, block, weights, epochs):
        scores = valid.scores(towers, past)
        gains = valid.gains(scores, sharpnesses)
        gain, best = gains.mean(1).max(0)
        if gain > best_gain:
            best_gain = float(gain)
            best_weights = copy.deepcopy(towers.state_dict())
            # The rows are first showings, so merely knowing what a user has had is a gain too.
            among_new = valid.gains(scores, sharpnesses[best, None], excluded=is_past)
            is_significant = valid.is_positive(gains[best]) and valid.is_positive(among_new[0])
            model.sharpness = sharpnesses[best] if is_significant else torch.zeros(())
    towers.load_state_dict(best_weights)
    model.requires_grad_(False).tabulate(rows, block)

    personal = bool(model.sharpness)
    scores = test.scores(towers, rows.select(~split.test))
    if not len(scores):
        return model, ExposureReport(personal, auc=None, gain=None)
    test_gain = float(test.gains(scores, model.sharpness[None]).mean())
    return model, ExposureReport(personal, test.auc(scores), test_gain)


def train_towers(
    towers: TwoTowers,
    rows: Histories,
    block: Block,
    weights: Tensor | None = None,
    epochs: int = _EPOCHS,
) -> Iterator[int]:
    """Yield after each epoch. A row's item competes with items that are drawn by popularity."""
    optimizer = torch.optim.Adam(towers.parameters(), _LEARNING_RATE, fused=True)
    batches = batches_per_epoch(len(rows), rows.n_users, len(towers.item_ids))
    epochs = min(epochs, max(1, _TRAINING_ROWS // len(rows)))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, epochs * batches)
    negatives = _Negatives(rows, block)
    for epoch in range(epochs):
        for index in rows.by_group(torch.randperm(rows.n_users) % batches):
            batch = rows.select(index)
            others = negatives.draw()
            vectors, queries = towers.leave_one_out(batch)
            scores = _scores(queries, vectors, towers.vectors(others))
            losses = -(scores + negatives.offsets(batch, others)).log_softmax(1)[:, 0]
            loss = (losses if weights is None else losses * weights[index]).mean()
            optimizer.zero_grad()
            (loss - towers.log_prior() / len(rows)).backward()
            optimizer.step()
            schedule.step()
        yield epoch


class _Negatives:
    """Draws the items that a row's item competes with, by their popularity in these rows."""

    def __init__(self, rows: Histories, block: Block) -> None:
        self._items = rows.items
        self._block = block
        self._log_boosts = block.log_boosts(rows)
        self._is_cut = bool(block.items.any())

    def draw(self) -> Tensor:
        return self._items[torch.randint(len(self._items), (_NEGATIVES,))]

    def offsets(self, rows: Histories, others: Tensor) -> Tensor:
        """Return what to add to `_scores` for the block, which is -inf where it hides an item."""
        if not self._is_cut:
            return torch.zeros(1, 1 + _NEGATIVES)
        hidden = self._block.users[rows.users, None] & self._block.items[others]
        own = self._log_boosts[rows.items, None]
        return torch.cat([own, self._log_boosts[others].masked_fill(hidden, -torch.inf)], 1)


class _HeldOut:
    """Held-out rows. Each competes with other held-out rows' items, which are as popular then."""

    def __init__(self, rows: Histories, block: Block) -> None:
        negatives = _Negatives(rows, block)
        self.rows = rows.select(torch.randperm(len(rows))[:_HELD_OUT_ROWS].sort().values)
        firsts = range(0, len(self.rows), 64)
        self._groups = [(slice(first, first + 64), negatives.draw()) for first in firsts]
        self._offsets = torch.empty(len(self.rows), 1 + _NEGATIVES)
        for part, others in self._groups:
            self._offsets[part] = negatives.offsets(self.rows.select(part), others)

    @torch.no_grad()
    def scores(self, towers: TwoTowers, past: Histories) -> Tensor:
        queries, vectors = towers.queries(past)[self.rows.users], towers.vectors()
        scores = torch.empty_like(self._offsets)
        for part, others in self._groups:
            scores[part] = _scores(queries[part], vectors[self.rows.items[part]], vectors[others])
        return scores

    def competitors_among(self, past: Histories) -> Tensor:
        """Mark the entries of `scores` whose items the user has in these rows."""
        keys = (past.items * past.n_users + past.users).sort().values
        marks = torch.zeros(self._offsets.shape, dtype=torch.bool)
        for part, others in self._groups:
            pairs = others * past.n_users + self.rows.users[part, None]
            marks[part, 1:] = (
                keys[torch.searchsorted(keys, pairs).clamp_max(len(keys) - 1)] == pairs
            )
        return marks

    def gains(self, scores: Tensor, sharpnesses: Tensor, excluded: Tensor | None = None) -> Tensor:
        """Return each row's (S, R) gain in log-likelihood over popularity, at S sharpnesses."""
        offsets = self._offsets if excluded is None else self._offsets.where(~excluded, -torch.inf)
        found = [
            offsets.add(scores, alpha=sharpness).log_softmax(1)[:, 0]
            for sharpness in sharpnesses.tolist()
        ]
        return torch.stack(found) - offsets.log_softmax(1)[:, 0]

    def is_positive(self, gains: Tensor) -> bool:
        """Whether the mean of (R,) gains is two standard errors, over users, above zero."""
        standard_error = self.rows.users.bincount(gains - gains.mean()).norm() / len(gains)
        return bool(gains.mean() > 2 * standard_error)

    def auc(self, scores: Tensor) -> float:
        wins = (1 + (scores[:, :1] - scores[:, 1:]).sign()) / 2
        return float(wins[self._offsets[:, 1:].isfinite()].mean().nan_to_num(0.5))


def _scores(queries: Tensor, vectors: Tensor, others: Tensor) -> Tensor:
    """Return (R, 1 + M) scores: of each row's own item, and then of M other items."""
    return torch.cat([(queries * vectors).sum(1, keepdim=True), queries @ others.T], 1)
