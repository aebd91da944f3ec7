"""The simulator that an experiment asks for."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import kuaisim
from kuaisim.algorithms.rankers import is_score_table
from kuaisim.algorithms.score_table import table_content
from kuaisim.bundle import MANIFEST
from kuaisim.data.dataset import Dataset
from kuaisim.determinism import digest, tensor_digest
from kuaisim.errors import InputError
from kuaisim.location import Location
from kuaisim.platform.experiment import Experiment
from kuaisim.platform.plan import TrialSpec
from kuaisim.platform.storage import Storage
from kuaisim.simulator.fit import Recipe
from kuaisim.simulator.simulator import FORMAT, Simulator, load_simulator

Fitter = Callable[[Dataset, Recipe, Location], object]
"""Fits a simulator, and saves it there."""


class Source(NamedTuple):
    folder: Location
    simulator: Simulator


def source_of(experiment: Experiment, storage: Storage, fit: Fitter) -> Source:
    """For `data`, fit unless this version has already fitted the same content."""
    if experiment.simulator:
        folder = Location.of(experiment.simulator).resolve()
    else:
        dataset = experiment.fit.dataset(str(experiment.data))
        folder = storage.simulator(fit_key(fingerprint(dataset), experiment.fit))
        if not (folder / MANIFEST).is_file():
            fit(dataset, experiment.fit, folder)
    return Source(folder, load_simulator(folder))


def fit_key(dataset_fingerprint: str, recipe: Recipe) -> str:
    return digest([kuaisim.__version__, dataset_fingerprint, recipe.identity])[:16]


def copy_for_workers(simulator: Simulator, storage: Storage) -> Location:
    """In storage, which every node reads, and where a refit cannot change it under a trial."""
    folder = storage.simulator(simulator.checksum[:16])
    try:
        FORMAT.read(folder)
    except InputError:
        simulator.save(folder)
    return folder


def table_for_workers(spec: TrialSpec, storage: Storage) -> str | None:
    """Likewise for a trial's table of scores, if it has one."""
    if not is_score_table(spec.algorithm):
        return None
    name = Path(Location.of(spec.algorithm).path).name
    copy = storage.root / "tables" / spec.plugin_sources["algorithm"] / name
    if not copy.is_file():
        copy.write(table_content(spec.algorithm))
    return str(copy)


def fingerprint(dataset: Dataset) -> str:
    """Of all that a fit learns from, or is judged on."""
    rows, features = dataset.rows, (dataset.user_attributes, dataset.item_attributes)
    tensors = [rows.users, rows.items, rows.feedback, dataset.times, dataset.days]
    tensors.append(dataset.session_keys)
    tensors += [attributes.codes for attributes in features]
    names = [dataset.user_ids.tolist(), dataset.item_ids.tolist(), *(it.names for it in features)]
    about = [dataset.name, dataset.split, dataset.behaviours.model_dump()]
    unbiased = dataset.unbiased and fingerprint(dataset.unbiased)
    return digest([about, names, tensor_digest(*tensors), unbiased])
