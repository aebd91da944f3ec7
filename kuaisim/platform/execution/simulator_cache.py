"""Loading an experiment's simulator, and caching fitted simulators in storage."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import NamedTuple

import pandas as pd
import torch

from kuaisim.core.errors import InputError
from kuaisim.core.paths import Location
from kuaisim.core.plugins.data_files import changed_files
from kuaisim.core.plugins.sources import plugins_to_send
from kuaisim.core.seeding import digest, tensor_digest
from kuaisim.core.serialization import MANIFEST
from kuaisim.data.dataset import Dataset
from kuaisim.evaluation.evaluate import HELD_OUT
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.reuse import changed_file_notes, other_code_notes
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.storage.provenance import origin_tags
from kuaisim.simulator.fit import REVISION, FitConfig
from kuaisim.simulator.simulator import Simulator, load_simulator
from kuaisim.simulator.stored_form import FORMAT
from kuaisim.simulator.subsets import mismatches, replay_simulator

Fitter = Callable[[Dataset, FitConfig, Location], object]
"""Fits a simulator, and saves it at the location."""


class SimulatorSource(NamedTuple):
    folder: Location
    simulator: Simulator
    notes: list[str]
    scored_in: Simulator | None = None
    """The simulator that `evaluation.simulator` names."""
    mismatches: Sequence[str] = ()
    """How they differ from the benchmark's, in a sentence each, if `fit` names a `subset`."""


def source_of(experiment: Experiment, storage: Storage, fit: Fitter) -> SimulatorSource:
    """Load the simulators. Fit `data` first, unless storage has a fit of the same content."""
    name, settings = experiment.evaluation.simulator, experiment.fit_settings
    scored_in = replay = None
    if name and name != HELD_OUT:
        try:
            scored_in = load_simulator(name)
        except InputError as error:
            raise InputError(f"evaluation.simulator: {error}") from None
    if experiment.simulator:
        folder = Location.of(experiment.simulator).resolve()
        source = SimulatorSource(folder, load_simulator(folder), [])
    else:
        log, dataset = settings.load(str(experiment.data))
        labels = log.held_out
        del log  # The fit needs the memory.
        source = _fitted(dataset, experiment, storage, fit)
        if name == HELD_OUT:
            assert labels is not None
            scored_in = replay = replay_simulator(source.simulator, labels)
    source.notes.extend(settings.mismatch_note(source.simulator, replay))
    found = mismatches(settings.subset, source.simulator, replay)
    return source._replace(scored_in=scored_in, mismatches=found)


def _fitted(
    dataset: Dataset, experiment: Experiment, storage: Storage, fit: Fitter
) -> SimulatorSource:
    key = fit_key(fingerprint(dataset), experiment.fit_settings)
    folder = storage.simulator(key)
    origin = storage.fit_origin(key)
    changed = list(changed_files((origin.read(files={}) or {}).get("files", {})))
    if changed or not (folder / MANIFEST).is_file():
        fit(dataset, experiment.fit_settings, folder)
        files = plugins_to_send(experiment.fit_settings.model).files_read()
        origin.write(tags=origin_tags(experiment.user), files=files)
    tags = (origin.read("tags") or {}).get("tags", {})
    notes = changed_file_notes(changed) + other_code_notes("fits", [tags], f"delete {folder}")
    return SimulatorSource(folder, load_simulator(folder), notes)


def fit_key(dataset_fingerprint: str, config: FitConfig) -> str:
    return digest([REVISION, dataset_fingerprint, config.identity])[:16]


def copy_for_workers(simulator: Simulator, storage: Storage) -> Location:
    """Copy a simulator into storage, where every node can read it and no refit can change it."""
    folder = storage.simulator(simulator.checksum[:16])
    try:
        FORMAT.read(folder)
    except InputError:
        simulator.save(folder)
    return folder


def fingerprint(dataset: Dataset) -> str:
    """A digest of everything that a fit learns from, is validated on or stores."""
    features = (dataset.user_attributes, dataset.item_attributes)
    optional = (dataset.request_keys, dataset.propensities)
    tensors = [*dataset.rows.tensors().values(), dataset.times, dataset.days, dataset.session_keys]
    tensors += [attributes.codes for attributes in features]
    tensors += [tensor for tensor in optional if tensor is not None]
    names: list[object] = [dataset.user_ids.tolist(), dataset.item_ids.tolist()]
    names += [attributes.names for attributes in features]
    if dataset.item_titles is not None:
        names.append(dataset.item_titles.tolist())
    names.append(asdict(dataset.item_layout))
    tables = [dataset.item_content]
    if dataset.new_items is not None:
        new = dataset.new_items
        tables += [new.features.astype(str), new.titles, new.content]
    for table in tables:
        if table is not None:
            tensors.append(torch.tensor(pd.util.hash_pandas_object(table).to_numpy("int64")))
    about: list[object] = [dataset.name, dataset.split, dataset.behaviours.identifying_values()]
    about += [dataset.contexts.values, dataset.randomised, dataset.random_rates, dataset.partial]
    about += [dataset.empty_days, dataset.amounts, dataset.whole_sessions, dataset.positives_only]
    unbiased = dataset.unbiased and fingerprint(dataset.unbiased)
    return digest([about, names, tensor_digest(*tensors), unbiased])
