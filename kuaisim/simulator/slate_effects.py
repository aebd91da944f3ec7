"""The models of how a response depends on the item's position, and on its being a repeat."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from kuaisim.data.dataset import Dataset
from kuaisim.simulator.models.base import ScoredModel
from kuaisim.simulator.models.link import JointBehaviours, Link
from kuaisim.simulator.observation import HISTORY
from kuaisim.simulator.solvers import minimise

MIN_ROWS = 100
"""A kind of repeat needs this many logged rows to be fitted."""
_MAX_ROWS = 500_000


@dataclass(frozen=True)
class PositionModel:
    """What an env uses with `positions=fitted`."""

    positions: list[int]
    shifts: dict[str, list[float]]
    """What each of the positions adds to each behaviour's logit in the commonest context."""


@dataclass(frozen=True)
class RepeatEffect:
    rows: int
    shifts: dict[str, float] | None
    """What a repeat adds to each behaviour's logit. It is None if there are too few `rows`, and
    then such a repeat gets no feedback in an env."""

    @classmethod
    def of(cls, rows: int, shifts: list[float], names: tuple[str, ...]) -> Self:
        return cls(rows, dict(zip(names, shifts, strict=True)) if rows >= MIN_ROWS else None)


@dataclass(frozen=True)
class RepeatModel:
    """What an env uses with `repeats=fitted`.

    An item is a repeat if it is among those of the user's observed history. Its effect depends on
    whether its last showing got the primary behaviour.
    """

    after_no_response: RepeatEffect
    after_response: RepeatEffect

    @classmethod
    def of(cls, kinds: Tensor, shifts: Tensor, names: tuple[str, ...]) -> Self | None:
        """Take the rows' `repeat_kinds` and (2, F) shifts. Return None if repeats are too few."""
        counts = [int((kinds == kind).sum()) for kind in (0, 1)]
        if max(counts) < MIN_ROWS:
            return None
        return cls(*map(RepeatEffect.of, counts, shifts.tolist(), (names, names)))


def repeat_kinds(dataset: Dataset) -> Tensor:
    """Return (R,) kinds: 0 for a repeat after no response, 1 after one, and -1 for no repeat.

    A row is not a repeat of another with the same time, since that is often a duplicate.
    """
    rows = dataset.rows
    order, is_same_pair = rows.by_pair()
    later, earlier = order[1:], order[:-1]
    again = is_same_pair & (later - earlier <= HISTORY)
    again &= dataset.times[later] > dataset.times[earlier]
    kinds = torch.full((len(rows),), -1)
    kinds[later[again]] = rows.feedback[earlier[again], dataset.behaviours.primary_index].long()
    return kinds


def fit_repeats(dataset: Dataset, used: Tensor, link: Link, scores: Tensor) -> RepeatModel | None:
    """Fit what each kind of repeat adds to the (R, F) `scores` of the rows in the mask `used`."""
    kinds = repeat_kinds(dataset)[used]
    if (kinds >= 0).sum() < MIN_ROWS or not isinstance(link, JointBehaviours):
        return None
    sample = slice(None, None, 1 + len(kinds) // _MAX_ROWS)
    rows = used.nonzero()[sample, 0]
    labels = dataset.rows.feedback[rows].double()
    groups = kinds[sample] + 1
    offsets = link.conditional_logits(scores[rows], labels.float()).double()
    shifts = torch.zeros(3, labels.shape[1], dtype=torch.float64, requires_grad=True)

    def loss() -> Tensor:
        total = binary_cross_entropy_with_logits(offsets + shifts[groups], labels, reduction="sum")
        return total + shifts.square().sum() / 2

    # The many new items make the first steps tiny, and a looser tolerance would stop there.
    minimise([shifts], loss, tolerance=1e-5)
    return RepeatModel.of(kinds, shifts[1:] - shifts[0], dataset.behaviours.names)


def fit_positions(dataset: Dataset, model: ScoredModel) -> PositionModel | None:
    """Read the positions' effects off the response model, which fitted them as contexts."""
    contexts = dataset.contexts
    values = contexts.values.get("position", [])
    is_numbered = len(values) > 1 and all(value.removeprefix("-").isdecimal() for value in values)
    if not (is_numbered and isinstance(model.link, JointBehaviours)):
        return None
    values = sorted(values, key=int)
    codes = torch.stack([contexts.codes_of({"position": value}) for value in values])
    shifts = model.context_scores(codes) * model.link.scale
    return PositionModel(
        positions=[int(value) for value in values],
        shifts=dict(zip(dataset.behaviours.names, shifts.T.tolist(), strict=True)),
    )
