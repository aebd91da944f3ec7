"""The public `kuaisim.fit`, which reads a log and fits a simulator to it."""

from collections.abc import Mapping
from typing import Any
from warnings import warn

import torch

from kuaisim.core.devices import resolve_device
from kuaisim.core.errors import ResultWarning
from kuaisim.data.dataset import SplitRule
from kuaisim.data.prepare import MIN_INTERACTIONS
from kuaisim.data.readers.registry import Data, LoadSettings
from kuaisim.simulator.fit import FitConfig
from kuaisim.simulator.fit import fit as fit_dataset
from kuaisim.simulator.models.base import FittedModel
from kuaisim.simulator.response import Preset
from kuaisim.simulator.simulator import Simulator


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

    Args:
        data: A DataFrame, the path of a log or of its YAML description, or an official data set's
            name.
        model: The response model's name, or a subclass of `QueryModel`.
        settings: Overrides of the response model's default settings.
        preset: `calibrated`, or `paper` for the original KuaiSim's objective and dynamics.
        min_interactions: Users and items with fewer rows than this are dropped.
        split: How rows are held out: `days`, `last_rows` or `last_share`. By default, the one
            that suits the data set.
        max_users: Keep a sample of this many users.
        max_items: Keep this many of the items that those users were shown most.
        seed: The seed of the fit.
        device: The device on which the response model is trained.
        **description: The keys of a log's description, such as `behaviours`. A table may be a
            DataFrame here.

    Returns:
        The `Simulator`. It is not stored until you call its `save`.

    Example:
        ```python
        simulator = kuaisim.fit("KuaiRand-Pure", max_users=500, settings={"epochs": 2})
        simulator.save("sims/small")
        ```
    """
    limits = {"max_users": max_users, "max_items": max_items, "min_interactions": min_interactions}
    config = {"model": model, "settings": settings, "preset": preset, "seed": seed}
    options = FitSettings.parse(limits | config | {"split": split})
    device = resolve_device(device)
    simulator = fit_dataset(options.dataset(data, description), options, device=device)
    assert simulator.report is not None
    for note in simulator.report.leak_notes():
        warn(note, ResultWarning, stacklevel=2)
    return simulator
