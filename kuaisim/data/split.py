"""Splitting a data set into training, validation and test rows."""

from dataclasses import dataclass

from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.data.dataset import Dataset

HELD_OUT_SHARE = 0.15
HELD_OUT_ROWS = 5


@dataclass(frozen=True)
class Split:
    """Three (R,) masks that partition the rows."""

    train: Tensor
    valid: Tensor
    test: Tensor

    def sizes(self) -> dict[str, int]:
        return {part: int(mask.sum()) for part, mask in vars(self).items()}


def split_rows(dataset: Dataset) -> Split:
    if dataset.split == "days":
        return _by_days(dataset)
    rows = dataset.rows
    share = (HELD_OUT_SHARE * rows.lengths + 0.5).long()
    held_out = (
        (rows.lengths // 3).clamp_max(HELD_OUT_ROWS) if dataset.split == "last_rows" else share
    )
    train, test = rows.ages >= 2 * held_out[rows.users], rows.ages < held_out[rows.users]
    if not test.any():
        raise InputError(
            f"no user of {dataset.name} has enough rows to hold any out. Give longer histories."
        )
    return Split(train, ~train & ~test, test)


def _by_days(dataset: Dataset) -> Split:
    """Test on the last 15% of the days that have rows, and validate on as many before them."""
    days = dataset.days.unique()
    if len(days) < 3:
        raise InputError(
            f"{dataset.name} has rows on {len(days)} day(s), and training, validation and test "
            "need one each. Give a log of 3 days or more, or use --split last_share."
        )
    held_out = max(1, int(HELD_OUT_SHARE * len(days) + 0.5))
    train, test = dataset.days < days[-2 * held_out], dataset.days >= days[-held_out]
    return Split(train, ~train & ~test, test)
