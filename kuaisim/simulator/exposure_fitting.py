"""Fitting the exposure model by sampled softmax, and checking it against popularity alone."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kuaisim.data.dataset import Dataset
from kuaisim.data.history import Histories
from kuaisim.data.split import Split
from kuaisim.simulator.exposure import (
    Block,
    ExposureModel,
    TwoTowers,
    weighted_sample,
)
from kuaisim.simulator.solvers import batches_per_epoch

_EPOCHS, _LEARNING_RATE = 6, 0.02
_NEGATIVES = 128
_TRAINING_ROWS = 3_000_000
"""A large log gets fewer epochs, so that training takes about this many rows, or one epoch."""
_HELD_OUT_ROWS = 16_384
"""The model is validated and tested on samples of at most this many rows."""


def fit_exposure(
    dataset: Dataset, split: Split, block: Block, weights: Tensor | None = None
) -> tuple[ExposureModel, dict[str, Any]]:
    """Train on the training rows, and keep the best epoch on the validation rows.

    `weights` are (R,) weights of the rows' losses. Call this under `seeded`.
    """
    rows, first = dataset.rows, dataset.rows.first_showings()
    training = rows.select(first & split.train)
    valid, test = (_HeldOut(rows.select(first & it), block) for it in (split.valid, split.test))
    towers = TwoTowers(
        dataset.user_attributes, dataset.item_attributes, dataset.behaviours.primary_index
    )
    model, past, sharpnesses = ExposureModel(towers), rows.select(split.train), torch.arange(9) / 5
    weights = None if weights is None else weights[first & split.train]

    epochs = _EPOCHS * (3 if dataset.positives_only else 1)  # There, the towers are the main model.
    best_gain, best_weights = 0.0, towers.state_dict()
    for _ in train_towers(towers, training, block, weights, epochs):
        gains = valid.gains(valid.scores(towers, past), sharpnesses)
        gain, best = gains.mean(1).max(0)
        if gain > best_gain:
            best_gain, best_weights = float(gain), copy.deepcopy(towers.state_dict())
            standard_error = valid.rows.users.bincount(gains[best] - gain).norm() / gains.shape[1]
            model.sharpness = sharpnesses[best] * (gain > 2 * standard_error)
    towers.load_state_dict(best_weights)
    _tabulate(model.requires_grad_(False), rows, block)

    report: dict[str, Any] = {"personal": bool(model.sharpness), "auc": None, "gain": None}
    if len(scores := test.scores(towers, rows.select(~split.test))):
        report["auc"] = test.auc(scores)
        report["gain"] = float(test.gains(scores, model.sharpness[None]).mean())
    return model, report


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
            batch, others = rows.select(index), negatives.draw()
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
        self._items, self._block, self._log_boosts = rows.items, block, block.log_boosts(rows)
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

    def gains(self, scores: Tensor, sharpnesses: Tensor) -> Tensor:
        """Return each row's (S, R) gain in log-likelihood over popularity, at S sharpnesses."""
        found = [
            self._offsets.add(scores, alpha=it).log_softmax(1)[:, 0] for it in sharpnesses.tolist()
        ]
        return torch.stack(found) - self._offsets.log_softmax(1)[:, 0]

    def auc(self, scores: Tensor) -> float:
        wins = (1 + (scores[:, :1] - scores[:, 1:]).sign()) / 2
        return float(wins[self._offsets[:, 1:].isfinite()].mean().nan_to_num(0.5))


def _scores(queries: Tensor, vectors: Tensor, others: Tensor) -> Tensor:
    """Return (R, 1 + M) scores: of each row's own item, and then of M other items."""
    return torch.cat([(queries * vectors).sum(1, keepdim=True), queries @ others.T], 1)


def _tabulate(model: ExposureModel, rows: Histories, block: Block) -> None:
    """Fill the model's tables from all the logged rows, which is what an episode starts from."""
    counts = rows.items.bincount(minlength=len(model.log_shares)).float()
    counts = counts * block.log_boosts(rows).exp() + 0.5
    model.log_shares = (counts / counts.sum()).log()
    model.popularity = model.log_shares - model.log_shares[rows.items].mean()
    if not model.sharpness:
        return
    queries, vectors = model.sharpness * model.towers.queries(rows), model.towers.vectors()
    items, log_weights = weighted_sample(counts)
    sampled = vectors[items].T
    totals = [log_weights.addmm(part, sampled).logsumexp(1) for part in queries.split(64)]
    model.user_offsets = -torch.cat(totals)
    # The model's own distribution of an item's users is far less noisy than its few logged users.
    users, log_weights = weighted_sample(rows.lengths.float())
    sampled, offsets, centres = queries[users].T, model.user_offsets[users], []
    for part in vectors.split(64):
        log_ratios = offsets.addmm(part, sampled)
        centres.append(((log_ratios + log_weights).softmax(1) * log_ratios).sum(1))
    model.item_offsets = -torch.cat(centres)
