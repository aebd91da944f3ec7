"""Checking the rates that a description states for uniformly drawn items."""

from collections.abc import Mapping
from itertools import permutations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kuaisim.core.errors import InputError, unknown
from kuaisim.data.behaviours import Behaviours

_PRACTICALLY_NEVER = 0.02
"""B needs A if its rate without A is at most this share of its rate with A."""
_MIN_EXPECTED_ROWS = 5


def parse_rate(given: object) -> float:
    text = str(given).strip()
    number = float(pd.to_numeric(text.removesuffix("%").strip(), errors="coerce"))
    in_percent = text.endswith("%") or number > 1
    if 0 < number < 1 and not in_percent:
        return number
    hint = f"For {number:g}%, write {number / 100:g}." if in_percent and 0 < number < 100 else ""
    raise InputError(
        f"a rate is a number strictly between 0 and 1, not {given!r:.80}. "
        + (hint or "Give the share of random items that get this response, as in 0.185.")
    )


def check_rates(
    rates: Mapping[str, float], behaviours: Behaviours, feedback: NDArray[np.bool_]
) -> None:
    """Refuse an unknown behaviour, and rates that contradict the log's (R, F) feedback."""
    labels = dict(zip(behaviours.names, feedback.T, strict=True))
    for name in rates:
        if name not in labels:
            raise InputError(f"random_rates: {unknown('behaviour', name, labels)}")
    for name, needed in permutations(rates, 2):
        if rates[name] > rates[needed] and _needs(labels[name], labels[needed]):
            together, total = (labels[name] & labels[needed]).sum(), labels[name].sum()
            raise InputError(
                f"random_rates: {name} ({rates[name]:g}) cannot be commoner than {needed} "
                f"({rates[needed]:g}), because {together:,} of the log's {total:,} rows with "
                f"{name} have {needed} too. Give each rate as a share of all the random rows, "
                "and check that they are not swapped."
            )


def _needs(behaviour: NDArray[np.bool_], other: NDArray[np.bool_]) -> bool:
    """Whether `behaviour` is all but absent without `other`, in enough rows to tell."""
    expected = behaviour[other].mean() * (~other).sum() if other.any() else 0
    seen = behaviour[~other].sum()
    return bool(expected >= _MIN_EXPECTED_ROWS and seen <= _PRACTICALLY_NEVER * expected)
