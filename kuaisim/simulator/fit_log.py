"""From a log, as a user has it, to a simulator."""

from typing import Any

import torch

from kuaisim.data.dataset import SplitRule
from kuaisim.data.prepare import MIN_INTERACTIONS, Preparation, prepare
from kuaisim.data.readers.registry import Data, read_log
from kuaisim.devices import device_named
from kuaisim.settings import Seed
from kuaisim.simulator.fit import fit as fit_dataset
from kuaisim.simulator.simulator import Simulator


class FitSettings(Preparation):
    seed: Seed = 0


def fit(
    data: Data,
    *,
    min_interactions: int = MIN_INTERACTIONS,
    split: SplitRule | None = None,
    max_users: int | None = None,
    max_items: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    **description: Any,
) -> Simulator:
    """As `kuaisim fit`, and also for a DataFrame. Keep the result with its `save`.

    `description` is the keys of a log's YAML description, where a table may be a DataFrame too.
    """
    cut = {"max_users": max_users, "max_items": max_items}
    given = {"min_interactions": min_interactions, "split": split, "seed": seed}
    settings, place = FitSettings.parse(cut | given), device_named(device)
    dataset = prepare(read_log(data, settings, description), settings.min_interactions, split)
    return fit_dataset(dataset, settings.seed, device=place)
