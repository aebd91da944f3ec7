"""Fitting a response model by cross-entropy, stopped and recalibrated on the validation rows."""

import copy
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from kuaisim.data.dataset import Dataset
from kuaisim.data.history import Histories
from kuaisim.simulator.fitted import FittedModel

EPOCHS = 6
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 0.1
_BATCHES = 64
"""Per epoch, or more where that would put over `_BATCH_ROWS` rows in one."""
_BATCH_ROWS = 4096

OnEpoch = Callable[[int, float], None]
"""Told each finished epoch, from 1, and its validation loss per row."""


def train(model: FittedModel, known: Dataset, valid: Tensor, on_epoch: OnEpoch) -> int:
    """Fit to the rows of `known` outside the mask `valid`. Returns the epoch that was kept.

    Draws from torch's global generator, as dropout does: call it under `seeded`.
    """
    training = known.select(~valid)
    rows, past_lengths = training.rows, training.past_lengths()
    valid_feedback = known.rows.feedback[valid].float()
    _start_at_base_rates(model, rows)

    layers = {layer.weight for layer in model.modules() if isinstance(layer, nn.Linear)}
    # A free scale would let the weights slip their priors by shrinking together.
    learned = [parameter for parameter in model.parameters() if parameter is not model.chain.scale]
    groups = [
        {"params": [p for p in learned if p in layers], "weight_decay": _WEIGHT_DECAY},
        {"params": [p for p in learned if p not in layers], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, _LEARNING_RATE, fused=True)
    # A step also costs in proportion to the catalogue, so a large one gets larger batches.
    batch_rows = max(_BATCH_ROWS, len(known.item_ids) // 4)
    batches = min(max(_BATCHES, len(rows) // batch_rows), rows.n_users)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, EPOCHS * batches)

    best_loss, best_epoch, best_weights = math.inf, 0, model.state_dict()
    for epoch in range(1, EPOCHS + 1):
        model.train()
        for index in _whole_users(rows, torch.randperm(rows.n_users) % batches):
            batch = rows.select(index)
            scores = model.row_scores(batch, past_lengths[index])
            loss = model.chain.loss(scores, batch.feedback.float()) / len(batch)
            optimizer.zero_grad()
            (loss - model.log_prior() / len(rows)).backward()
            optimizer.step()
            schedule.step()
        scores = predict(model, known)[valid]
        valid_loss = model.chain.loss(scores, valid_feedback).item() / len(scores)
        on_epoch(epoch, valid_loss)
        if valid_loss < best_loss:
            best_loss, best_epoch = valid_loss, epoch
            best_weights = copy.deepcopy(model.state_dict())

    model.load_state_dict(best_weights)
    model.chain.refit(predict(model, known)[valid], valid_feedback, spread=0.1)
    model.requires_grad_(False)
    return best_epoch


def predict(model: FittedModel, dataset: Dataset) -> Tensor:
    """(R, F) each row's scores, from its user's rows with an earlier timestamp."""
    return predict_rows(model, dataset.rows, dataset.past_lengths())


@torch.no_grad()
def predict_rows(model: FittedModel, rows: Histories, past_lengths: Tensor) -> Tensor:
    """As the model's `row_scores`, for any number of rows."""
    model.eval()
    scores = torch.empty(rows.feedback.shape)
    for part in _whole_users(rows, rows.lengths.cumsum(0) // _BATCH_ROWS):
        scores[part] = model.row_scores(rows.select(part), past_lengths[part])
    return scores


def _whole_users(rows: Histories, groups: Tensor) -> Iterator[Tensor]:
    """The indices of each group's rows, given the (U,) group of each user."""
    row_groups = groups[rows.users]
    order = row_groups.argsort(stable=True)
    yield from (part for part in order.split(torch.bincount(row_groups).tolist()) if len(part))


def _start_at_base_rates(model: FittedModel, rows: Histories) -> None:
    """Adam's small steps would take longer than the whole fit to reach a logit of -7."""
    feedback = rows.feedback[torch.randperm(len(rows))[:100_000]].float()
    model.chain.refit(torch.zeros_like(feedback), feedback, spread=3.0)
