"""Fitting a simulator. The public `fit` reads a log, and `fit_dataset` fits each part to it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self
from warnings import warn

import torch
from pydantic import field_validator, model_validator
from torch import Tensor

from kuaisim.core.devices import CPU, resolve_device
from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.core.plugins.loading import as_data
from kuaisim.core.plugins.sources import plugins_in, source_digest
from kuaisim.core.plugins.user_modules import pinned
from kuaisim.core.seeding import derive_seed, in_fixed_order, one_thread, seeded
from kuaisim.core.settings import Seed, Settings
from kuaisim.data.contexts import Contexts
from kuaisim.data.dataset import Dataset, Split, SplitKind, split_rows
from kuaisim.data.load import Data, LoadSettings
from kuaisim.data.prepare import MIN_INTERACTIONS, check_learnable
from kuaisim.data.subsets import SubsetName
from kuaisim.simulator.amounts import fit_amounts
from kuaisim.simulator.catalogue import Catalogue, item_ages
from kuaisim.simulator.correction import fit_correction
from kuaisim.simulator.embedding import embedded
from kuaisim.simulator.exposure import Block, ExposureModel, fit_exposure
from kuaisim.simulator.fidelity import ranking, responses
from kuaisim.simulator.fidelity.new_items import on_held_out_items
from kuaisim.simulator.leaving import fit_leaving
from kuaisim.simulator.models import choice
from kuaisim.simulator.models.base import FittedModel, FittedSettings
from kuaisim.simulator.models.choice import ChoiceModel
from kuaisim.simulator.models.posterior.fit import fit_posterior
from kuaisim.simulator.models.posterior.model import PosteriorModel, PosteriorSettings
from kuaisim.simulator.models.recurrent import RecurrentModel
from kuaisim.simulator.models.registry import fitted_model
from kuaisim.simulator.models.results import OnEpoch, ResponseFit
from kuaisim.simulator.models.training import train_on_split, trained_fit
from kuaisim.simulator.new_items import NEEDS_POSTERIOR
from kuaisim.simulator.report import ExposureReport, FitReport, ResponseReport
from kuaisim.simulator.response import Preset, ResponseModel
from kuaisim.simulator.returns import fit_returns
from kuaisim.simulator.simulator import Simulator, with_new_items
from kuaisim.simulator.slate_effects import fit_positions
from kuaisim.simulator.stored_form import bundle_of
from kuaisim.simulator.stored_log import StoredLog
from kuaisim.simulator.subsets import mismatches

REVISION = "0.3.0"
"""Change this when a change to the code alters a fit, so that cached fits are redone."""


class FitConfig(Settings):
    """The settings for fitting a data set. `FitSettings` adds those for reading the log."""

    model: str = PosteriorModel.name
    """The response model: a built-in name, or `package.module:Class`. Under the paper preset, the
    default is `recurrent`."""
    settings: dict[str, Any] | None = None
    """Overrides of the response model's default settings."""
    preset: Preset = "calibrated"
    """`paper` restores the original KuaiSim's objective and dynamics, defects included."""
    seed: Seed = 0
    """The seed of the fit."""

    @property
    def model_settings(self) -> PosteriorSettings | FittedSettings:
        return fitted_model(self.model).settings_type.parse(self.settings, "settings")

    @property
    def identity(self) -> list[Any]:
        values = [self.model, self.model_settings.identifying_values(), self.preset, self.seed]
        return values + [source_digest(plugin) for plugin in plugins_in(self.model).values()]

    _model_by_name = field_validator("model", mode="before")(as_data)

    @model_validator(mode="before")
    @classmethod
    def _default_model(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("model") is not None:
            return values
        is_paper = values.get("preset") == "paper"
        return values | {"model": RecurrentModel.name if is_paper else PosteriorModel.name}

    @model_validator(mode="after")
    def _known(self) -> Self:
        if self.preset == "paper" and self.model == PosteriorModel.name:
            raise InputError(
                "the paper preset's objective has no posterior. Leave out the model, or name "
                "another."
            )
        _ = self.model_settings
        return self


_DEFAULT = FitConfig()


class FitSettings(LoadSettings, FitConfig):
    """The options of `kuaisim fit`: how the log is read, and how it is fitted."""

    def mismatch_note(self, simulator: Simulator, replay: Simulator | None = None) -> list[str]:
        """Warn if there is a `subset`, and these are not the benchmark's simulators of it."""
        found = mismatches(self.subset, simulator, replay)
        start = f"This is not the benchmark's {self.subset}, so its results are not comparable."
        return [" ".join([start, *found])] if found else []


def fit(
    data: Data,
    *,
    model: str | type[FittedModel] | None = None,
    settings: Mapping[str, Any] | None = None,
    preset: Preset = "calibrated",
    min_interactions: int = MIN_INTERACTIONS,
    split: SplitKind | None = None,
    max_users: int | None = None,
    max_items: int | None = None,
    subset: SubsetName | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    **description: Any,
) -> Simulator:
    """Fit a simulator to a log and return it, as the `kuaisim fit` command does.

    Args:
        data: A DataFrame, the path of a log or of its YAML description, or an official data set's
            name.
        model: The response model's name, or a subclass of `QueryModel`. The default is `posterior`,
            or under the paper preset `recurrent`.
        settings: Overrides of the response model's default settings.
        preset: `calibrated`, or `paper` for the original KuaiSim's objective and dynamics.
        min_interactions: Users and items with fewer rows than this are dropped.
        split: How rows are held out: `days`, `last_rows` or `last_share`. By default, the one
            that suits the data set.
        max_users: Keep a sample of this many users.
        max_items: Keep this many of the items that those users were shown most.
        subset: Read only the benchmark's rows: `kuairand-v1` or `jester-v1`.
        seed: The seed of the fit.
        device: The device on which the response model is trained.
        **description: The keys of a log's description, such as `behaviours`, `item_text` or
            `item_vectors`. A table may be a DataFrame here.

    Returns:
        The `Simulator`. It is not stored until you call its `save`.

    Example:
        ```python
        simulator = kuaisim.fit("KuaiRand-Pure", max_users=500)
        simulator.save("sims/small")
        ```
    """
    limits = {"max_users": max_users, "max_items": max_items, "min_interactions": min_interactions}
    config = {"model": model, "settings": settings, "preset": preset, "seed": seed}
    options = FitSettings.parse(limits | config | {"split": split, "subset": subset})
    device = resolve_device(device)
    simulator = fit_dataset(options.dataset(data, description), options, device=device)
    assert simulator.report is not None
    for note in [*simulator.report.leak_notes(), *options.mismatch_note(simulator)]:
        warn(note, ResultWarning, stacklevel=2)
    return simulator


@pinned()
@one_thread()
@torch.enable_grad()
def fit_dataset(
    dataset: Dataset,
    config: FitConfig = _DEFAULT,
    on_epoch: OnEpoch = lambda epoch, loss: None,
    device: torch.device = CPU,
) -> Simulator:
    """Fit the response model on `device`, and everything else on the CPU.

    The report's checks on the test rows are of models that never saw their responses.
    """
    is_paper = config.preset == "paper"
    if dataset.positives_only and (is_paper or config.settings or config.model != _DEFAULT.model):
        raise InputError(
            "a log of positives is fitted by the choice model, which has no settings. Leave out "
            "the model, its settings and the preset."
        )
    if dataset.new_items is not None and config.model != PosteriorModel.name:
        raise InputError(NEEDS_POSTERIOR)
    dataset, projection = embedded(dataset, device)
    if is_paper:
        dataset = _behaviours_only(dataset)
    seed = config.seed
    split = split_rows(dataset)
    log = StoredLog(dataset, split, Block.of(dataset))
    catalogue = catalogue_of(dataset, split, config.preset)
    exposure, exposure_report = _fit_exposure(log, seed)
    amount_model, checked_amounts = fit_amounts(dataset, split)

    model: ResponseModel
    checked: ResponseModel | None = None
    correction = position_model = response_report = choice_report = None
    if dataset.positives_only:
        with seeded(seed, "choices"):
            model, checked = choice.fit_choices(dataset, split, catalogue, exposure)
        repeat_model = choice.fit_choice_repeats(checked, dataset, split)
        choice_report = choice.choice_report(checked, dataset, split)
        ranking_report = ranking.of_choices(dataset, split, checked)
        amount_reports = responses.amounts_of_choices(checked_amounts, log, seed)
    else:
        fitted = fit_responses(dataset, split, catalogue, exposure, config, on_epoch, device)
        model, checked, repeat_model = fitted.model, fitted.checked_model, fitted.repeats
        correction_report = None
        if not is_paper:
            with seeded(seed, "correction"):
                correction, correction_report = fit_correction(dataset, model, exposure)
        position_model = fit_positions(dataset, model)
        test_report, ranking_report, amount_reports = responses.on_test_rows(
            fitted, log, catalogue, checked_amounts, seed
        )
        response_report = ResponseReport(
            epoch=fitted.epoch,
            taste=fitted.taste,
            validation=fitted.validation,
            test=test_report,
            unbiased=responses.on_unbiased_rows(model, log, catalogue, exposure, correction, seed),
            drift=responses.drift(model, dataset, seed) if model.users_change else None,
            session_lengths=responses.session_lengths(dataset),
            correction=correction_report,
        )

    new_item_report = None
    if isinstance(checked, PosteriorModel):
        new_item_report = on_held_out_items(dataset, split, checked.posterior)
    returns = return_report = None
    if dataset.timed and not dataset.anonymous:
        returns, return_report = fit_returns(dataset, catalogue, seed)
    report = FitReport(
        model=ChoiceModel.name if dataset.positives_only else config.model,
        preset=config.preset,
        seed=seed,
        split=dataset.split,
        rows=split.sizes(),
        days={part: dataset.select(mask).date_range() for part, mask in vars(split).items()},
        notes=list(dataset.notes),
        returns=return_report,
        responses=response_report,
        choices=choice_report,
        amounts=amount_reports,
        exposure=exposure_report,
        context=dataset.contexts.commonest,
        partial=dataset.partial,
        known_item_share=responses.known_item_share(dataset, split),
        ranking=ranking_report,
        new_items=new_item_report,
    )
    bundle = bundle_of(
        dataset.name,
        catalogue,
        dataset.rows,
        model,
        returns,
        report,
        exposure=exposure,
        correction=correction,
        amount_model=amount_model,
        leave_model=fit_leaving(dataset, split),
        position_model=position_model,
        repeat_model=repeat_model,
        log=None if is_paper else log,
        checked_model=checked,
        checked_amount_model=checked_amounts,
        item_layout=dataset.item_layout,
        projection=projection,
    )
    simulator = Simulator(bundle)
    return simulator if dataset.new_items is None else with_new_items(simulator, dataset.new_items)


@pinned()
@one_thread()
@torch.inference_mode(False)
@torch.enable_grad()
def refit(simulator: Simulator, number: int) -> Simulator:
    """Fit the same users again, with another seed and a Bayesian bootstrap of the rows.

    Such refits vary about as much as fits to other logs of these users would, and so stand in for
    the worlds of a model that has no posterior. They share the
    catalogue, so that every policy runs on each of them, and all that is fitted beside the
    responses, such as the return model.
    """
    log, report, catalogue = simulator.log, simulator.report, simulator.catalogue
    assert log is not None
    assert report is not None
    seed = derive_seed(report.seed, "refit", number)
    model: ResponseModel
    correction = None
    with seeded(seed, "bootstrap"):
        weights = torch.empty(len(log.dataset.rows)).exponential_()
        exposure, _ = _fit_exposure(log, seed, weights)
        if isinstance(simulator.model, ChoiceModel):
            model = choice.refit_choices(
                simulator.model, log.dataset, log.split, catalogue, exposure
            )
        else:
            assert isinstance(simulator.model, FittedModel)
            with seeded(seed, "fit"):
                model = type(simulator.model)(catalogue, simulator.model.settings, "calibrated")
                train_on_split(model, log.dataset, log.split, weights=weights)
            correction, _ = fit_correction(log.dataset, model, exposure, bootstrap=True)
    bundle = bundle_of(
        simulator.name,
        catalogue,
        log.dataset.rows,
        model,
        simulator.returns,
        exposure=exposure,
        correction=correction,
        amount_model=simulator.amount_model,
        leave_model=simulator.leave_model,
        position_model=simulator.position_model,
        repeat_model=simulator.repeat_model,
    )
    return Simulator(bundle)


def catalogue_of(dataset: Dataset, split: Split, preset: Preset = "calibrated") -> Catalogue:
    training = dataset.select(split.train)
    check_learnable(training, "training row")
    catalogue = Catalogue.from_training(training, collaborative=preset != "paper")
    if dataset.timed:
        ages = item_ages(dataset.rows.items, dataset.days, catalogue.n_items)
        catalogue = replace(catalogue, item_ages=ages)
    if dataset.positives_only:
        return choice.with_choice_rates(catalogue, choice.stated_rate(dataset))
    return catalogue


def fit_responses(
    dataset: Dataset,
    split: Split,
    catalogue: Catalogue,
    exposure: ExposureModel | None,
    config: FitConfig,
    on_epoch: OnEpoch = lambda epoch, loss: None,
    device: torch.device = CPU,
) -> ResponseFit:
    """Fit the response model of a log that has the items which users were shown."""
    kind, settings = fitted_model(config.model), config.model_settings
    with seeded(config.seed, "fit", device=device), in_fixed_order(device):
        if isinstance(settings, PosteriorSettings):
            audiences = exposure.towers.vectors() if exposure and exposure.sharpness > 0 else None
            return fit_posterior(dataset, split, catalogue, settings, audiences, on_epoch, device)
        assert issubclass(kind, FittedModel)
        model = kind(catalogue, settings, config.preset)
        epoch = train_on_split(model, dataset, split, on_epoch, device)
    return trained_fit(model, epoch, dataset, split)


@one_thread()
def true_simulator(dataset: Dataset, truth: Callable[[Catalogue], ResponseModel]) -> Simulator:
    """Build a simulator whose response model is the known ground truth of the log."""
    dataset = replace(dataset, rows=replace(dataset.rows, amounts=None), amounts=())
    log = StoredLog(dataset, split_rows(dataset), Block.of(dataset))
    catalogue = catalogue_of(dataset, log.split)
    returns = fit_returns(dataset, catalogue, seed=0)[0] if dataset.timed else None
    model = truth(catalogue)
    exposure, _ = _fit_exposure(log, seed=0)
    bundle = bundle_of(dataset.name, catalogue, dataset.rows, model, returns, exposure=exposure)
    return Simulator(bundle)


def _fit_exposure(
    log: StoredLog, seed: int, weights: Tensor | None = None
) -> tuple[ExposureModel, ExposureReport]:
    with seeded(seed, "exposure"):
        return fit_exposure(log.dataset, log.split, log.block, weights)


def _behaviours_only(dataset: Dataset) -> Dataset:
    rows = replace(dataset.rows, contexts=None, amounts=None)
    return replace(dataset, rows=rows, contexts=Contexts(), amounts=())
