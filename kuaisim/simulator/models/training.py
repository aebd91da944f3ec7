"""Training a `FittedModel` by cross-entropy, with early stopping and recalibration."""

import copy
import math

import torch
from torch import Tensor, nn

from kuaisim.core.devices import CPU, moved, on
from kuaisim.core.errors import InputError
from kuaisim.data.dataset import Dataset, Split
from kuaisim.data.history import Histories
from kuaisim.simulator.models.base import FittedModel
from kuaisim.simulator.models.results import OnEpoch, Predictions, ResponseFit, lengths_before_test
from kuaisim.simulator.slate_effects import fit_repeats
from kuaisim.simulator.solvers import batches_per_epoch

_BATCH_ROWS = 4096


def train_on_split(
    model: FittedModel,
    dataset: Dataset,
    split: Split,
    on_epoch: OnEpoch = lambda epoch, loss: None,
    device: torch.device = CPU,
    weights: Tensor | None = None,
) -> int:
    """Train on `device` without the test rows, and return the best epoch.

    The model ends on the CPU. `weights` are the (R,) weights of the rows' losses.
    """
    known, valid = dataset.select(~split.test), split.valid[~split.test]
    weights = None if weights is None else weights[split.train].to(device)
    model.to(device)
    with on(device):
        epoch = train(model, moved(known, device), valid.to(device), on_epoch, weights)
    model.to(CPU).eval()
    return epoch


def trained_fit(model: FittedModel, epoch: int, dataset: Dataset, split: Split) -> ResponseFit:
    """Predict the held-out rows, each from its user's rows with an earlier timestamp."""
    test = split.test
    scores = predict(model, dataset)
    from_first = predict_rows(model, dataset.rows, lengths_before_test(dataset, test))[test]
    validation = Predictions(model.link, scores[split.valid])
    return ResponseFit(
        model=model,
        epoch=epoch,
        validation=validation.report(dataset.rows.feedback[split.valid], dataset.behaviours.names),
        test=Predictions(model.link, scores[test]),
        test_for_ranking=Predictions(model.link, from_first),
        repeats=fit_repeats(dataset, ~test, model.link, scores),
    )


def train(
    model: FittedModel,
    known: Dataset,
    valid: Tensor,
    on_epoch: OnEpoch,
    weights: Tensor | None = None,
) -> int:
    """Train on the rows of `known` outside the mask `valid`, and return the best epoch.

    `weights` are those of the training rows' losses. This draws from torch's global generator, as
    dropout does, so call it under `seeded`.
    """
    training = known.select(~valid)
    rows, past_lengths = training.rows, training.past_lengths()
    valid_feedback = known.rows.feedback[valid].float()
    settings = model.settings
    model.link.rule_out(known.rows.feedback)
    model.link.initialise(rows.feedback[torch.randperm(len(rows))[:100_000]].float())
    model.initialise_contexts(rows)

    layers = {layer.weight for layer in model.modules() if isinstance(layer, nn.Linear)}
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    decayed = [parameter for parameter in learned if parameter in layers]
    others = [parameter for parameter in learned if parameter not in layers]
    groups = [
        {"params": decayed, "weight_decay": settings.weight_decay},
        {"params": others, "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, settings.learning_rate, fused=True)
    batches = batches_per_epoch(len(rows), rows.n_users, len(known.item_ids))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, settings.epochs * batches)

    best_loss, best_epoch, best_weights = math.inf, 0, model.state_dict()
    for epoch in range(1, settings.epochs + 1):
        model.train()
        for index in rows.by_group(torch.randperm(rows.n_users) % batches):
            batch = rows.select(index)
            scores = model.logged_scores(batch, past_lengths[index])
            losses = model.link.losses(scores, batch.feedback.float())
            loss = (losses if weights is None else losses * weights[index, None]).sum() / len(batch)
            optimizer.zero_grad()
            (loss - model.log_prior() / len(rows)).backward()
            optimizer.step()
            schedule.step()
        valid_loss = Predictions(model.link, predict(model, known)[valid]).loss(valid_feedback)
        on_epoch(epoch, valid_loss)
        if valid_loss < best_loss:
            best_loss, best_epoch = valid_loss, epoch
            best_weights = copy.deepcopy(model.state_dict())

    if not best_epoch:
        raise InputError("the fit diverged: its loss is not finite. Lower learning_rate.")
    model.load_state_dict(best_weights)
    if model.preset != "paper":  # That preset uses only the original objective.
        model.refine(rows)
    model.link.recalibrate(predict(model, known)[valid], valid_feedback)
    model.requires_grad_(False).finish(known.rows)
    return best_epoch


def predict(model: FittedModel, dataset: Dataset) -> Tensor:
    """Return each row's (R, F) scores, given its user's rows with an earlier timestamp."""
    return predict_rows(model, dataset.rows, dataset.past_lengths())


@torch.no_grad()
def predict_rows(model: FittedModel, rows: Histories, past_lengths: Tensor) -> Tensor:
    """Call the model's `logged_scores` in batches, so that any number of rows fits in memory."""
    model.eval()
    scores = torch.empty(rows.feedback.shape)
    for part in rows.by_group(rows.lengths.cumsum(0) // _BATCH_ROWS):
        scores[part] = model.logged_scores(rows.select(part), past_lengths[part])
    return scores
