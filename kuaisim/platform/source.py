"""The simulator that an experiment asks for."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import kuaisim
from kuaisim.algorithms.rankers import is_score_table
from kuaisim.algorithms.score_table import table_content
from kuaisim.bundle import MANIFEST
from kuaisim.data.dataset import Dataset
from kuaisim.data.prepare import prepare
from kuaisim.data.readers.registry import read_log
from kuaisim.determinism import digest
from kuaisim.errors import InputError
from kuaisim.location import Location
from kuaisim.platform.experiment import Experiment
from kuaisim.platform.plan import TrialSpec
from kuaisim.platform.storage import Storage
from kuaisim.simulator.simulator import FORMAT, Simulator

Fitter = Callable[[Dataset, int], Simulator]


def simulator_folder(experiment: Experiment, storage: Storage, fit: Fitter) -> Location:
    """For `data`, fit unless this version has already fitted the same content."""
    if experiment.simulator:
        return Location.of(experiment.simulator).resolve()
    settings = experiment.fit
    log = read_log(str(experiment.data), settings)
    dataset = prepare(log, settings.min_interactions, settings.split)
    folder = storage.simulator(_fingerprint(dataset, settings.seed))
    if not (folder / MANIFEST).is_file():
        fit(dataset, settings.seed).save(folder)
    return folder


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


def _fingerprint(dataset: Dataset, seed: int) -> str:
    """Of all that a fit learns from."""
    rows, features = dataset.rows, (dataset.user_attributes, dataset.item_attributes)
    tensors = [rows.users, rows.items, rows.feedback, dataset.times, dataset.days]
    tensors += [attributes.codes for attributes in features]
    sums = [hashlib.sha256(tensor.contiguous().numpy().data).hexdigest() for tensor in tensors]
    names = [dataset.user_ids.tolist(), dataset.item_ids.tolist(), *(it.names for it in features)]
    how = [kuaisim.__version__, seed, dataset.split, dataset.behaviours.model_dump()]
    return digest([how, names, sums])[:16]
