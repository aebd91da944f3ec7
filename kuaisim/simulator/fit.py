"""Fitting a simulator to a prepared data set."""

from collections.abc import Callable
from typing import Any, Self

import torch
from pydantic import model_validator

from kuaisim.core.devices import CPU, moved, on
from kuaisim.core.errors import unknown
from kuaisim.core.seeding import one_thread, seeded
from kuaisim.core.settings import Seed, Settings
from kuaisim.data.dataset import Dataset
from kuaisim.data.prepare import check_learnable
from kuaisim.data.split import Split, split_rows
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.models.base import FittedModel
from kuaisim.simulator.models.registry import FITTED
from kuaisim.simulator.models.settings import FittedSettings
from kuaisim.simulator.response import Preset, ResponseModel
from kuaisim.simulator.return_fitting import fit_returns
from kuaisim.simulator.simulator import Simulator
from kuaisim.simulator.training import OnEpoch, train
from kuaisim.simulator.validation import fidelity
from kuaisim.simulator.validation.drift import drift

REVISION = "0.1.0"
"""Change this when a change to the code alters a fit, so that cached fits are redone."""


class FitConfig(Settings):
    """The settings for fitting a data set. `FitSettings` adds those for reading the log."""

    model: str = "recurrent"
    settings: dict[str, Any] | None = None
    """Overrides of the response model's default settings."""
    preset: Preset = "calibrated"
    seed: Seed = 0

    @property
    def model_settings(self) -> FittedSettings:
        return FITTED[self.model].settings_type.parse(self.settings, "settings")

    @property
    def identity(self) -> list[Any]:
        return [self.model, self.model_settings.identifying_values(), self.preset, self.seed]

    @model_validator(mode="after")
    def _known(self) -> Self:
        if self.model not in FITTED:
            raise unknown("model", self.model, FITTED)
        _ = self.model_settings
        return self


_DEFAULT = FitConfig()


@one_thread()
def fit(
    dataset: Dataset,
    config: FitConfig = _DEFAULT,
    on_epoch: OnEpoch = lambda epoch, loss: None,
    device: torch.device = CPU,
) -> Simulator:
    """Fit the response model on `device`, and everything else on the CPU.

    Only the return model is trained on the test rows, and it uses only their dates.
    """
    split, seed = split_rows(dataset), config.seed
    catalogue = catalogue_of(dataset, split)
    model, epoch = fit_responses(dataset, split, catalogue, config, on_epoch, device)
    returns, return_report = (
        fit_returns(dataset, catalogue, seed) if dataset.timed else (None, None)
    )
    report = {
        "model": config.model,
        "preset": config.preset,
        "seed": seed,
        "split": dataset.split,
        "rows": split.sizes(),
        "days": {part: dataset.select(mask).date_range() for part, mask in vars(split).items()},
        "epoch": epoch,
        "validation": fidelity.on_validation_rows(model, dataset, split),
        **fidelity.on_test_rows(model, dataset, split, catalogue, seed),
        "unbiased": fidelity.on_unbiased_rows(model, dataset, split, catalogue, seed),
        "drift": drift(model, dataset, seed),
        "session_lengths": fidelity.session_lengths(dataset),
        "returns": return_report,
        "notes": dataset.notes,
    }
    return Simulator.assemble(dataset.name, catalogue, dataset.rows, model, returns, report)


def catalogue_of(dataset: Dataset, split: Split) -> Catalogue:
    training = dataset.select(split.train)
    check_learnable(training, "training row")
    return Catalogue.from_training(training)


def fit_responses(
    dataset: Dataset,
    split: Split,
    catalogue: Catalogue,
    config: FitConfig,
    on_epoch: OnEpoch = lambda epoch, loss: None,
    device: torch.device = CPU,
) -> tuple[FittedModel, int]:
    """Return the trained response model, and the epoch whose weights were kept."""
    known, valid = dataset.select(~split.test), split.valid[~split.test]
    with seeded(config.seed, "fit", device=device):
        model = FITTED[config.model](catalogue, config.model_settings, config.preset).to(device)
        with on(device):
            epoch = train(model, moved(known, device), valid.to(device), on_epoch)
    return model.to(CPU).eval(), epoch


@one_thread()
def true_simulator(dataset: Dataset, truth: Callable[[Catalogue], ResponseModel]) -> Simulator:
    """Build a simulator whose response model is the known ground truth of the log."""
    catalogue = catalogue_of(dataset, split_rows(dataset))
    returns = fit_returns(dataset, catalogue, seed=0)[0] if dataset.timed else None
    return Simulator.assemble(dataset.name, catalogue, dataset.rows, truth(catalogue), returns, {})
