"""The simulator that an experiment asks for."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

import kuaisim
from kuaisim.bundle import MANIFEST, local_path
from kuaisim.data.dataset import Dataset, RawLog
from kuaisim.data.kuairand import read_kuairand
from kuaisim.data.prepare import prepare
from kuaisim.determinism import digest
from kuaisim.platform.experiment import Experiment
from kuaisim.platform.storage import Storage
from kuaisim.simulator.simulator import Simulator


def simulator_folder(experiment: Experiment, fit: Callable[[Dataset], Simulator]) -> Path:
    """For `data`, fit unless this version has already fitted the same content."""
    if experiment.simulator:
        return local_path(experiment.simulator).resolve()
    log = read_kuairand(local_path(str(experiment.data)))
    folder = Storage(experiment.storage).fitted(_fingerprint(log))
    if not (folder / MANIFEST).exists():
        fit(prepare(log)).save(folder)
    return folder


def _fingerprint(log: RawLog) -> str:
    features = [table.astype(str).reset_index() for table in (log.user_features, log.item_features)]
    sums = [int(pd.util.hash_pandas_object(t, index=False).sum()) for t in (log.rows, *features)]
    return digest([kuaisim.__version__, *sums])[:16]
