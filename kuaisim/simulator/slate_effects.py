"""Fitting how a response depends on the item's position, and on its being a repeat."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from kuaisim.data.contexts import Contexts
from kuaisim.data.dataset import Dataset, Split
from kuaisim.simulator.models.base import FittedModel
from kuaisim.simulator.models.link import JointBehaviours
from kuaisim.simulator.models.training import predict
from kuaisim.simulator.solvers import minimise

WINDOW = 50
"""An item is a repeat if it is among this many of the user's last rows, as in an observation."""
KINDS = ("after_no_response", "after_response")
"""A repeat's kind is whether the item's last showing got the primary behaviour."""
MIN_ROWS = 100
_MAX_ROWS = 500_000


def repeat_kinds(dataset: Dataset) -> Tensor:
    """Return each row's (R,) index into `KINDS`, or -1 if it is no repeat.

    A row is not a repeat of another with the same time, since that is often a duplicate.
    """
    rows = dataset.rows
    keys, order = (rows.users * len(dataset.item_ids) + rows.items).sort(stable=True)
    later, earlier = order[1:], order[:-1]
    again = (keys.diff() == 0) & (later - earlier <= WINDOW)
    again &= dataset.times[later] > dataset.times[earlier]
    kinds = torch.full((len(rows),), -1)
    kinds[later[again]] = rows.feedback[earlier[again], dataset.behaviours.primary_index].long()
    return kinds


def fit_repeats(dataset: Dataset, split: Split, model: FittedModel) -> dict[str, Any] | None:
    """Fit what each kind of repeat adds to the logits, compared with a new item in its place."""
    known = dataset.select(~split.test)
    kinds = repeat_kinds(known)
    counts = (kinds + 1).bincount(minlength=3)[1:].tolist()
    if max(counts) < MIN_ROWS or not isinstance(model.link, JointBehaviours):
        return None
    sample = slice(None, None, 1 + len(kinds) // _MAX_ROWS)
    labels, groups = known.rows.feedback[sample].float(), kinds[sample] + 1
    offsets = model.link.conditional_logits(predict(model, known)[sample], labels)
    shifts = torch.zeros(3, model.behaviours, requires_grad=True)

    def loss() -> Tensor:
        total = binary_cross_entropy_with_logits(offsets + shifts[groups], labels, reduction="sum")
        return total + shifts.square().sum() / 2

    minimise([shifts], loss, tolerance=1e-2)
    return repeat_report(counts, (shifts[1:] - shifts[0]).tolist(), dataset.behaviours.names)


def repeat_report(
    counts: list[int], shifts: list[list[float]], names: tuple[str, ...]
) -> dict[str, Any]:
    """A kind with too few rows has no shifts, and in an env it gets no feedback."""
    return {
        kind: {
            "rows": rows,
            "shifts": dict(zip(names, it, strict=True)) if rows >= MIN_ROWS else None,
        }
        for kind, rows, it in zip(KINDS, counts, shifts, strict=True)
    }


def position_effects(
    model: FittedModel, contexts: Contexts, names: tuple[str, ...]
) -> dict[str, Any] | None:
    """List the positions in order, and what each adds to the logits of the commonest context."""
    values = contexts.values.get("position", [])
    is_numbered = len(values) > 1 and all(it.removeprefix("-").isdecimal() for it in values)
    if not (is_numbered and isinstance(model.link, JointBehaviours)):
        return None
    positions = sorted(map(int, values))
    codes = torch.stack([contexts.codes_of({"position": it}) for it in sorted(values, key=int)])
    shifts = model.context_scores(codes) * model.link.scale
    return {"positions": positions, "shifts": dict(zip(names, shifts.T.tolist(), strict=True))}
