"""Turns the recorded state tensors into named, labelled columns of numbers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kuaisim.data.attributes import Attribute
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.rules import FittedLeave, FixedLength, Probabilistic, Temper
from kuaisim.envs.scenarios.base import TopicScenario
from kuaisim.extras.watch.recorder import Recording
from kuaisim.simulator.catalogue import Catalogue

MAX_COLUMNS = 64
"""Of a wider tensor, each user keeps the columns that change most."""
_LEAVE_STATES: dict[type, str] = {
    Temper: "temper",
    FixedLength: "requests",
    FittedLeave: "requests",
}


@dataclass(frozen=True)
class Quantity:
    """One tensor of a scenario or of the leave rule, through a policy's T requests."""

    owner: str
    name: str
    after: Sequence[Tensor]
    """A (B, ...) tensor for each request."""
    before: Sequence[Tensor] | None = None
    """Only a state has a value before the request."""
    labels: Sequence[str] | None = None
    """The names along the last dimension, if they are known."""
    kind: str = "state"


def quantities(recording: Recording, env: TaskEnv) -> Iterator[Quantity]:
    steps = recording.steps

    def of(attribute: str) -> list[Any]:
        return [getattr(step, attribute) for step in steps]

    for label, scenario in env.scenarios.scenarios.items():
        for name, first in steps[0].states_before[label].items():
            after = [step.states_after[label][name] for step in steps]
            before = [step.states_before[label][name] for step in steps]
            yield Quantity(label, name, after, before, _labels(first, scenario, env))
        for key, values in recording.trajectories.scenario_metrics.items():
            if key.startswith(f"{label}/"):
                yield Quantity(label, key.removeprefix(f"{label}/"), list(values), kind="metric")
    rule = env.leave_rule
    if rule is None:
        return
    if type(rule) is not Probabilistic:  # Its state never changes.
        name, before = _LEAVE_STATES.get(type(rule), "state"), of("leave_before")
        yield Quantity("leave rule", name, of("leave_after"), before, _labels(before[0], rule, env))
    if rule.uses_noise:
        yield Quantity("leave rule", "probability", of("leave_probability"), kind="draw")
        yield Quantity("leave rule", "random number", of("leave_noise"), kind="draw")


def of_episode(pair: Sequence[Quantity], episode: int, lengths: Sequence[int]) -> dict[str, Any]:
    """Return one user's values under both policies, in the same columns.

    `before` and `after` are indexed by policy, request and column.
    """

    def rows(tensors: Sequence[Tensor], length: int) -> Tensor:
        return torch.stack([values[episode].reshape(-1).double() for values in tensors[:length]])

    first, shape = pair[0], tuple(pair[0].after[0].shape[1:])
    after = [rows(own.after, length) for own, length in zip(pair, lengths, strict=True)]
    before = [rows(own.before, n) for own, n in zip(pair, lengths, strict=True) if own.before]
    kept, used = _telling_columns(torch.cat(after + before)) if shape else ([0], 1)
    return {
        "owner": first.owner,
        "name": first.name,
        "kind": first.kind,
        "shape": list(shape),
        "columns": [_column_name(column, shape, first.labels) for column in kept],
        "left_out": used - len(kept),
        "before": [numbers(values[:, kept]) for values in before] or None,
        "after": [numbers(values[:, kept]) for values in after],
    }


def numbers(values: Tensor) -> Any:
    """Return nested lists with six significant digits. JSON has no NaN, so it becomes None."""

    def shortened(value: Any) -> Any:
        if isinstance(value, list):
            return [shortened(part) for part in value]
        if not math.isfinite(value):
            return None
        return int(value) if value == int(value) else float(f"{value:.6g}")

    return shortened(values.tolist())


def _telling_columns(values: Tensor) -> tuple[list[int], int]:
    """Return the columns to keep, most changing first, and how many are not always zero."""
    values = values.nan_to_num(nan=1.0)
    used = values.any(0).nonzero()[:, 0]
    order = (values.amax(0) - values.amin(0))[used].argsort(descending=True, stable=True)
    return used[order[:MAX_COLUMNS]].tolist(), len(used)


def _column_name(column: int, shape: tuple[int, ...], labels: Sequence[str] | None) -> str:
    if not shape:
        return ""
    *outer, last = map(int, np.unravel_index(column, shape))
    return ", ".join([*(f"row {index}" for index in outer), labels[last] if labels else str(last)])


def _labels(state: Tensor, plugin: object, env: TaskEnv) -> list[str] | None:
    """A tensor does not say what its columns are, so its width has to match exactly one thing."""
    if state.dim() < 2:
        return None
    catalogue, width = env.simulator.catalogue, state.shape[-1]
    if isinstance(plugin, TopicScenario) and width == plugin.n_topics:
        return _value_names(catalogue.item_attribute(plugin.options.attribute))
    held = {value.name: value for value in vars(plugin).values() if isinstance(value, Attribute)}
    named = [_value_names(attribute) for attribute in held.values()]
    matches = [names[:width] for names in named if width in (len(names), len(names) - 1)]
    others: list[tuple[int, Callable[[], list[str]]]] = [
        (len(catalogue.behaviours), lambda: list(catalogue.behaviours.names)),
        (catalogue.n_items, lambda: _item_names(catalogue)),
        (env.settings.slate_size, list),
    ]
    matches += [names() for size, names in others if size == width]
    return matches[0] if len(matches) == 1 else None


def _item_names(catalogue: Catalogue) -> list[str]:
    """The id stays beside the title, because two items may share a title."""
    titles = [""] * catalogue.n_items if catalogue.item_titles is None else catalogue.item_titles
    return [
        f"{title} (item {item_id})" if title else f"item {item_id}"
        for item_id, title in zip(catalogue.item_ids, titles, strict=True)
    ]


def _value_names(attribute: Attribute) -> list[str]:
    return [*(f"{attribute.name} {value}" for value in attribute.values), f"no {attribute.name}"]
