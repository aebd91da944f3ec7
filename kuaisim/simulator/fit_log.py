"""From a log, as a user has it, to a simulator."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import Field

from kuaisim.core.devices import device_named
from kuaisim.data.dataset import Dataset, SplitRule
from kuaisim.data.prepare import MIN_INTERACTIONS, prepare
from kuaisim.data.readers.registry import Data, read_log
from kuaisim.data.readers.rows import Cut
from kuaisim.simulator.fit import FitConfig
from kuaisim.simulator.fit import fit as fit_dataset
from kuaisim.simulator.response import Preset
from kuaisim.simulator.simulator import Simulator


class FitSettings(Cut, FitConfig):
    """The options of `kuaisim fit`."""

    min_interactions: int = Field(MIN_INTERACTIONS, ge=1)
    split: SplitRule | None = None
    """By default, the one that suits the data set."""

    def dataset(self, data: Data, description: Mapping[str, Any] | None = None) -> Dataset:
        return prepare(read_log(data, self, description), self.min_interactions, self.split)


def fit(
    data: Data,
    *,
    model: str = "recurrent",
    settings: Mapping[str, Any] | None = None,
    preset: Preset = "calibrated",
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
    cut = {"max_users": max_users, "max_items": max_items, "min_interactions": min_interactions}
    config = {"model": model, "settings": settings, "preset": preset, "seed": seed}
    options, place = FitSettings.parse(cut | config | {"split": split}), device_named(device)
    return fit_dataset(options.dataset(data, description), options, device=place)
