"""One task of the study, which evaluates the methods on one partly observed matrix."""

from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from kuaisim.core.errors import InputError, unknown, with_source_line
from kuaisim.core.plugins.loading import is_plugin, load_class
from kuaisim.core.seeding import derive_seed, generator, one_thread, seeded
from kuaisim.data.readers.kuairec_labels import Labels, Training
from kuaisim.extras.studies.kuairec.dialogue import (
    MAX_TURNS,
    SETTINGS,
    Method,
    Openings,
    openings,
    turns_to_success,
)
from kuaisim.extras.studies.kuairec.methods import SIMPLE_METHODS
from kuaisim.extras.studies.kuairec.policy_gradient import PolicyGradient
from kuaisim.extras.studies.kuairec.sparse_data import (
    IMPUTATIONS,
    Exposure,
    draw_cells,
    estimate_probabilities,
    fill,
    item_weights,
)

METHODS: dict[str, type[Method]] = SIMPLE_METHODS | {"policy_gradient": PolicyGradient}
METRICS = ("turns", "success_at_5", "success_at_10", "success_at_15")


def method_named(name: str) -> type[Method]:
    """Find a built-in method, or a custom one that is named as `package.module:Class`."""
    if not (is_plugin(name) or name in METHODS):
        raise InputError(f"{unknown('method', name, METHODS)} Or give package.module:Class.")
    method_type: type[Method] = load_class(name, Method) if is_plugin(name) else METHODS[name]
    return method_type


@one_thread()
def train_method(name: str, training: Training, seed: int) -> Method:
    try:
        with seeded(seed, "method"):
            method = method_named(name)(training)
        cloudpickle.dumps(method)
    except InputError:
        raise
    except Exception as error:  # noqa: BLE001 - a user's method can raise anything.
        raise InputError(
            f"{name} cannot be trained and pickled: {with_source_line(error)}. Correct it."
        ) from None
    return method


def evaluate_methods(
    labels: Labels,
    methods: Mapping[str, Method],
    *,
    names: Sequence[str],
    exposure: Exposure,
    density: float,
    repeat: int,
    dialogues: int,
    seed: int,
) -> list[dict[str, Any]]:
    """Return a row of metrics for each method, setting and imputation, on the same dialogues."""
    seed = derive_seed(seed, "repeat", repeat)
    matrices = _matrices(labels, exposure, density, seed)
    noise = torch.rand(dialogues, 2, generator=generator(seed, "openings"))
    cases = [(setting, imputation) for imputation in matrices for setting in SETTINGS]
    parts = (openings(matrices[how], labels.tags, setting, noise) for setting, how in cases)
    starts, rows = Openings.join(parts), []
    for name in names:
        with seeded(seed, "dialogues"):
            turns = turns_to_success(methods[name], starts, labels.tags, generator(seed, "choices"))
        found = dict(zip(cases, map(_metrics, turns.split(dialogues)), strict=True))
        rows += [
            {"method": name, "setting": setting, "imputation": how}
            | found.get((setting, how), found[setting, None])
            for setting in SETTINGS
            for how in (None, *IMPUTATIONS)
        ]
    return rows


def _matrices(labels: Labels, exposure: Exposure, density: float, seed: int) -> dict[Any, Tensor]:
    """Return the positives under each imputation. If no cell is missing, the only key is None."""
    drawn = draw_cells(item_weights(labels, exposure), len(labels.positives), density, seed)
    matrices: dict[Any, Tensor] = {None: (seen := labels.positives & drawn)}
    if not seen.any():
        raise InputError(f"no positive is drawn at a density of {density}. Use higher densities.")
    for imputation in () if drawn.all() else IMPUTATIONS:
        rng = generator(seed, "imputation")
        probabilities = estimate_probabilities(seen, drawn, imputation, rng)
        matrices[imputation] = fill(seen, drawn, probabilities, rng)
    return matrices


def _metrics(turns: Tensor) -> dict[str, float]:
    """A dialogue that fails counts as 15 turns."""
    values = (turns.clamp_max(MAX_TURNS), turns <= 5, turns <= 10, turns <= MAX_TURNS)
    return {name: it.double().mean().item() for name, it in zip(METRICS, values, strict=True)}
