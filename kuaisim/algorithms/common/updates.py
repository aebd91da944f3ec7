"""Runs an algorithm's updates on a train batch, and checks what they report."""

import math
import reprlib
from collections import defaultdict
from typing import Any

from torch import Tensor

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.common.batch import Batch, Columns, split
from kuaisim.core.errors import InputError

Reports = dict[str, list[Tensor | float]]
"""What each update reported, by name. A tensor is not read until `means`, which spares a wait."""


def run_updates(algorithm: Algorithm, columns: Columns, updates: int) -> Reports:
    """Cut the rows into `updates` batches, and learn from each in turn."""
    reports: Reports = defaultdict(list)
    for rows in split(columns, updates):
        for name, value in _checked(algorithm.update(Batch.of(rows)), type(algorithm)).items():
            reports[name].append(value)
    return reports


def means(reports: Reports) -> dict[str, float]:
    found = {name: sum(map(float, values)) / len(values) for name, values in reports.items()}
    for name, mean in found.items():
        if not math.isfinite(mean):
            raise FloatingPointError(
                f"training diverged: {name} is {mean}. Lower the learning rates."
            )
    return found


def _checked(result: Any, kind: type[Algorithm]) -> dict[str, Tensor | float]:
    def refusal(returned: str) -> InputError:
        return InputError(
            f"{kind.__module__}:{kind.__qualname__}.update returned {returned}. It must return a "
            'dict of single numbers, such as {"loss": loss}, or {} to report nothing.'
        )

    if not hasattr(result, "items"):
        raise refusal("None" if result is None else f"a value of type {type(result).__name__}")
    numbers: dict[str, Tensor | float] = {}
    for name, value in result.items():
        try:
            is_scalar = isinstance(value, Tensor) and value.numel() == 1
            numbers[name] = value.detach() if is_scalar else float(value)
        except (TypeError, ValueError, RuntimeError):
            shape = getattr(value, "shape", None)
            what = reprlib.repr(value) if shape is None else f"an array of shape {tuple(shape)}"
            raise refusal(f"{what} for {name!r}") from None
    return numbers
