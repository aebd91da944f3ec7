"""A simulator's stored form: how fitted parts are packed, and how the models are read back."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, TypeVar

from pydantic import TypeAdapter

from kuaisim.core.devices import CPU, moved
from kuaisim.core.errors import InputError
from kuaisim.core.plugins.sources import plugins_in, source_digest
from kuaisim.core.serialization import Bundle, Format, Part
from kuaisim.data.dataset import DAY_MS
from kuaisim.data.history import Histories
from kuaisim.data.items import ItemLayout
from kuaisim.simulator.amounts import AmountModel
from kuaisim.simulator.catalogue import Catalogue, item_ages
from kuaisim.simulator.correction import Correction
from kuaisim.simulator.embedding import Projection
from kuaisim.simulator.exposure import ExposureModel, TwoTowers
from kuaisim.simulator.item_vectors import content_vectors
from kuaisim.simulator.leaving import LeaveModel
from kuaisim.simulator.models.base import ScoredModel
from kuaisim.simulator.models.link import Exclusion
from kuaisim.simulator.models.registry import model_name, stored_model
from kuaisim.simulator.new_items import CHECKED, differing
from kuaisim.simulator.report import FitReport
from kuaisim.simulator.response import ResponseModel
from kuaisim.simulator.returns import ReturnModel
from kuaisim.simulator.slate_effects import PositionModel, RepeatModel
from kuaisim.simulator.stored_log import StoredLog

FORMAT = Format("simulator", version=3, remake="kuaisim fit")
"""Version 2 adds the exposure model, the selection correction, contexts, amounts and the log.
Version 3 adds the exclusions between behaviours, the logged rows' times, the checked models,
the posterior model with the errors of its correction, and how the items were read."""

T = TypeVar("T")


def bundle_of(
    name: str,
    catalogue: Catalogue,
    histories: Histories,
    model: ResponseModel,
    returns: ReturnModel | None,
    report: FitReport | None = None,
    *,
    exposure: ExposureModel | None = None,
    correction: Correction | None = None,
    amount_model: AmountModel | None = None,
    leave_model: LeaveModel | None = None,
    position_model: PositionModel | None = None,
    repeat_model: RepeatModel | None = None,
    log: StoredLog | None = None,
    checked_model: ResponseModel | None = None,
    checked_amount_model: AmountModel | None = None,
    item_layout: ItemLayout | None = None,
    projection: Projection | None = None,
) -> Bundle:
    """Put fitted parts in their stored form, from which a `Simulator` is built.

    A model that learned from the test rows comes with a checked model, of the same class and
    settings, that did not. `without_test_rows` uses that one.
    """
    about, parts = catalogue.stored()
    about |= {
        "name": name,
        "model": model_name(type(model)),
        "model_settings": model.settings.model_dump(),
        "preset": model.preset,
        "fit": _fit_report(report, leave_model, position_model, repeat_model),
    }
    if isinstance(model, ScoredModel):
        about["exclusions"] = model.link.exclusions
    plugins = plugins_in(about["model"]).values()
    if plugins:
        about["plugin_sources"] = {plugin: source_digest(plugin) for plugin in plugins}
    parts |= {
        "model": model.state_dict(),
        "similarity": {"vectors": content_vectors(catalogue.item_attributes)},
        "histories": histories.tensors(),
    }
    if returns is not None:
        parts["returns"] = returns.state_dict()
    if exposure is not None:
        parts["exposure"] = exposure.state_dict()
    if correction is not None:
        tensors = vars(correction).items()
        parts["correction"] = {name: value for name, value in tensors if value is not None}
    if amount_model is not None:
        parts["amounts"] = vars(amount_model)
    if item_layout is not None:
        about["item_layout"] = asdict(item_layout)
    if projection is not None:
        parts["projection"] = vars(projection)
    if log is not None:
        parts |= log.stored()
    if checked_model is not None:
        parts[CHECKED + "model"] = differing(checked_model.state_dict(), model.state_dict())
        if isinstance(checked_model, ScoredModel):
            about[CHECKED + "exclusions"] = checked_model.link.exclusions
    if checked_amount_model is not None:
        parts[CHECKED + "amounts"] = differing(vars(checked_amount_model), vars(amount_model))
    return FORMAT.pack(about, parts)


def without_test_rows(bundle: Bundle, whole: StoredLog, catalogue: Catalogue) -> Bundle:
    """Return the stored form of `Simulator.before_test`."""
    log = whole.before_test()
    about, rows = bundle.about, log.dataset.rows
    if CHECKED + "exclusions" in about:
        about["exclusions"] = about.pop(CHECKED + "exclusions")
    parts: dict[str, Part] = {}
    for name in bundle.parts:
        if CHECKED + name in bundle.parts:
            parts[name] = bundle.tensors(name) | bundle.tensors(CHECKED + name)
        elif not name.startswith(CHECKED):
            parts[name] = bundle.encoded(name)
    parts |= log.stored() | {"histories": rows.tensors()}
    exposure = read_exposure(bundle, moved(catalogue, CPU))
    if exposure is not None:
        exposure.tabulate(rows, log.block)
        parts["exposure"] = exposure.state_dict()
    if log.dataset.positives_only and log.times is not None:
        # There, an item's having a recent row is itself a response.
        ages = item_ages(rows.items, log.times // DAY_MS, catalogue.n_items)
        parts["statistics"] = bundle.tensors("statistics") | {"item_ages": ages}
    return FORMAT.pack(about, parts)


def read_response_model(bundle: Bundle, catalogue: Catalogue) -> ResponseModel:
    about = bundle.about
    kind = stored_model(about["model"])
    settings = kind.settings_type.neutral_values() | about["model_settings"]
    model = kind(catalogue, kind.settings_type.parse(settings), about["preset"])
    try:
        model.load_state_dict(bundle.tensors("model"))
    except RuntimeError:
        raise InputError(
            f"the layers of {about['model']} have changed since this simulator was fitted. "
            "Restore that version of its source, or fit again."
        ) from None
    if isinstance(model, ScoredModel):
        model.link.exclusions = [Exclusion(*values) for values in about.get("exclusions", [])]
    return model.requires_grad_(False).eval()


def _fit_report(
    report: FitReport | None,
    leaving: LeaveModel | None,
    positions: PositionModel | None,
    repeats: RepeatModel | None,
) -> dict[str, Any]:
    """Return `Simulator.fit_report`. These models are a few numbers each, and are stored in it."""
    models = {"leaving": leaving, "positions": positions, "repeats": repeats}
    fitted = {key: asdict(model) for key, model in models.items() if model is not None}
    if report is None:
        return fitted
    if report.choices is not None:
        del models["positions"]  # The report of a log of positives has no such key.
    return report.as_dict() | dict.fromkeys(models) | fitted


def read_small_model(kind: type[T], stored: Mapping[str, Any] | None) -> T | None:
    return None if stored is None else TypeAdapter(kind).validate_python(stored)


def read_exposure(bundle: Bundle, catalogue: Catalogue) -> ExposureModel | None:
    if "exposure" not in bundle.parts:
        return None
    attributes = catalogue.user_attributes, catalogue.item_attributes
    exposure = ExposureModel(TwoTowers(*attributes, catalogue.behaviours.primary_index))
    exposure.load_state_dict(bundle.tensors("exposure"))
    return exposure.requires_grad_(False)
