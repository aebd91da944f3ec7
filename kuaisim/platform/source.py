"""The simulator that an experiment asks for."""

from collections.abc import Callable

import pandas as pd

import kuaisim
from kuaisim.bundle import MANIFEST
from kuaisim.data.dataset import Dataset, RawLog
from kuaisim.data.kuairand import read_kuairand
from kuaisim.data.prepare import prepare
from kuaisim.determinism import digest
from kuaisim.errors import InputError
from kuaisim.location import Location, local_path
from kuaisim.platform.experiment import Experiment
from kuaisim.platform.storage import Storage
from kuaisim.simulator.simulator import FORMAT, Simulator

Fitter = Callable[[Dataset], Simulator]


def simulator_folder(experiment: Experiment, storage: Storage, fit: Fitter) -> Location:
    """For `data`, fit unless this version has already fitted the same content."""
    if experiment.simulator:
        return Location.of(experiment.simulator).resolve()
    log = read_kuairand(local_path(str(experiment.data)))
    folder = storage.simulator(_fingerprint(log))
    if not (folder / MANIFEST).is_file():
        fit(prepare(log)).save(folder)
    return folder


def copy_for_workers(simulator: Simulator, storage: Storage) -> Location:
    """In storage, which every node reads, and where a refit cannot change it under a trial."""
    folder = storage.simulator(simulator.checksum[:16])
    try:
        FORMAT.read(folder)
    except InputError:
        simulator.save(folder)
    return folder


def _fingerprint(log: RawLog) -> str:
    features = [table.astype(str).reset_index() for table in (log.user_features, log.item_features)]
    sums = [int(pd.util.hash_pandas_object(t, index=False).sum()) for t in (log.rows, *features)]
    return digest([kuaisim.__version__, *sums])[:16]
