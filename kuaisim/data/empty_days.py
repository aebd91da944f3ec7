"""Days on which nothing was logged for anybody. They do not show that a user stayed away."""

import numpy as np
from numpy.typing import ArrayLike

DayRanges = tuple[tuple[int, int], ...]
"""The first and last day of each run of days, in order. Days count from 1970."""
_NAMED_RANGES = 10


def empty_ranges(logged_days: ArrayLike) -> DayRanges:
    days = np.unique(logged_days)
    before = np.flatnonzero(np.diff(days) > 1)
    return tuple((int(days[index]) + 1, int(days[index + 1]) - 1) for index in before)


def date_of(day: int) -> str:
    return str(np.datetime64(day, "D"))


def empty_day_notes(ranges: DayRanges) -> list[str]:
    if not ranges:
        return []
    count = sum(last - first + 1 for first, last in ranges)
    named = ", ".join(
        date_of(first) if first == last else f"{date_of(first)} to {date_of(last)}"
        for first, last in ranges[:_NAMED_RANGES]
    )
    if len(ranges) > _NAMED_RANGES:
        named += f" and {len(ranges) - _NAMED_RANGES:,} more range(s)"
    return [
        f"Nothing was logged for anybody on {count:,} day(s): {named}. Those days are "
        "treated as unobserved, so return gaps across them are censored, not counted as churn."
    ]
