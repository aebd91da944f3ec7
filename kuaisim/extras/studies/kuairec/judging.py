"""One task of the study, which evaluates the methods on one partly observed matrix."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from kuaisim.core.errors import InputError, with_source_line
from kuaisim.core.plugins.loading import PluginKind
from kuaisim.core.seeding import derive_seed, generator, one_thread, seeded
from kuaisim.data.readers.kuairec import Labels, Training
from kuaisim.extras.studies.kuairec.dialogue import (
    MAX_TURNS,
    SETTINGS,
    Method,
    Openings,
    openings,
    turns_to_success,
)
from kuaisim.extras.studies.kuairec.methods import (
    FactorisationOnly,
    MaxEntropy,
    Popularity,
    Positivity,
    Random,
)
from kuaisim.extras.studies.kuairec.policy_gradient import PolicyGradient
from kuaisim.extras.studies.kuairec.sparse_data import (
    IMPUTATIONS,
    Exposure,
    draw_entries,
    estimate_probabilities,
    fill,
    item_weights,
)

METHODS = PluginKind(
    "method",
    Method,
    {
        "random": Random,
        "popularity": Popularity,
        "positivity": Positivity,
        "fm": FactorisationOnly,
        "max_entropy": MaxEntropy,
        "policy_gradient": PolicyGradient,
    },
)
METRICS = ("turns", "success_at_5", "success_at_10", "success_at_15")


@one_thread()
def train_method(name: str, training: Training, seed: int) -> Method:
    try:
        with seeded(seed, "method"):
            method: Method = METHODS.class_of(name)(training)
        cloudpickle.dumps(method)  # Ray will send it to the tasks in this way.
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
    starts = Openings.join(
        openings(matrices[imputation], labels.tags, setting, noise) for setting, imputation in cases
    )
    rows = []
    for name in names:
        with seeded(seed, "dialogues"):
            turns = turns_to_success(methods[name], starts, labels.tags, generator(seed, "choices"))
        found = dict(zip(cases, map(_metrics, turns.split(dialogues)), strict=True))
        for setting, imputation in product(SETTINGS, (None, *IMPUTATIONS)):
            # A whole matrix has nothing to impute, so every imputation has the same result.
            metrics = found.get((setting, imputation), found[setting, None])
            rows.append({"method": name, "setting": setting, "imputation": imputation, **metrics})
    return rows


def _matrices(labels: Labels, exposure: Exposure, density: float, seed: int) -> dict[Any, Tensor]:
    """Return the positives under each imputation. If no entry is missing, the only key is None."""
    drawn = draw_entries(item_weights(labels, exposure), len(labels.positives), density, seed)
    seen = labels.positives & drawn
    if not seen.any():
        raise InputError(f"no positive is drawn at a density of {density}. Use higher densities.")
    matrices: dict[Any, Tensor] = {None: seen}
    if drawn.all():
        return matrices
    for imputation in IMPUTATIONS:
        rng = generator(seed, "imputation")
        probabilities = estimate_probabilities(seen, drawn, imputation, rng)
        matrices[imputation] = fill(seen, drawn, probabilities, rng)
    return matrices


def _metrics(turns: Tensor) -> dict[str, float]:
    """Summarise the dialogues' turns. A dialogue that fails counts as 15 turns."""
    values = (turns.clamp_max(MAX_TURNS), turns <= 5, turns <= 10, turns <= MAX_TURNS)
    return {name: value.double().mean().item() for name, value in zip(METRICS, values, strict=True)}
