"""The public `kuaisim.fit`, which reads a log and fits a simulator to it."""

from collections.abc import Mapping
from typing import Any
from warnings import warn

import torch

from kuaisim.core.devices import resolve_device
from kuaisim.core.errors import ResultWarning
from kuaisim.data.dataset import SplitRule
from kuaisim.data.load import LoadSettings
from kuaisim.data.prepare import MIN_INTERACTIONS
from kuaisim.data.readers.registry import Data
from kuaisim.simulator.fit import FitConfig
from kuaisim.simulator.fit import fit as fit_dataset
from kuaisim.simulator.models.base import FittedModel
from kuaisim.simulator.response import Preset
from kuaisim.simulator.simulator import Simulator
from kuaisim.simulator.validation.log_checks import leak_notes


class FitSettings(LoadSettings, FitConfig):
    """The options of `kuaisim fit`: how the log is read, and how it is fitted."""


def fit(
    data: Data,
    *,
    model: str | type[FittedModel] = "recurrent",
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
    """Fit a simulator to a log and return it, as the `kuaisim fit` command does.

    `data` is a DataFrame, a path or an official data set's name. `settings` overrides the model's
    defaults, and the other named arguments are the command's options. `description` takes the keys
    of a log's YAML description, where a table may also be a DataFrame.

        kuaisim.fit("log.csv", behaviours={"like": "rating >= 4"}).save("simulator")
    """
    limits = {"max_users": max_users, "max_items": max_items, "min_interactions": min_interactions}
    config = {"model": model, "settings": settings, "preset": preset, "seed": seed}
    options, device = FitSettings.parse(limits | config | {"split": split}), resolve_device(device)
    simulator = fit_dataset(options.dataset(data, description), options, device=device)
    for note in leak_notes(simulator.fit_report):
        warn(note, ResultWarning, stacklevel=2)
    return simulator
