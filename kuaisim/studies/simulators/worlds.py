"""The logs that the models are fitted to, with the truth where it is known."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch

from kuaisim.core.temporary import temporary_folder
from kuaisim.data.behaviours import Behaviours
from kuaisim.data.dataset import Dataset, RawLog, Rows
from kuaisim.data.load import LoadSettings
from kuaisim.data.prepare import prepare
from kuaisim.data.readers.kuairec_labels import Labels
from kuaisim.data.synthetic import SyntheticLog
from kuaisim.simulator.fit import true_simulator
from kuaisim.simulator.models.ground_truth import GroundTruthModel
from kuaisim.simulator.models.label_matrix import LabelMatrixModel
from kuaisim.simulator.simulator import Simulator
from kuaisim.studies.kuairec.exposure import draw_cells, item_weights


@dataclass(frozen=True)
class StudyWorld:
    dataset: Dataset
    truth: Simulator | None = None


def synthetic_world(log: SyntheticLog) -> StudyWorld:
    with temporary_folder() as scratch:
        folder = scratch / "synthetic"
        log.write(folder)
        dataset = LoadSettings().dataset(folder)
    return StudyWorld(dataset, true_simulator(dataset, partial(GroundTruthModel.of, log.world())))


def kuairec_world(labels: Labels, density: float) -> StudyWorld:
    """The log is a part of the small matrix, drawn by positivity. The truth is all of it."""
    n_users, n_items = labels.positives.shape
    drawn = draw_cells(item_weights(labels, "positivity"), n_users, density, seed=0)
    table = pd.DataFrame(drawn.nonzero().numpy(), columns=["user", "item"])
    feedback, ids = labels.positives[drawn][:, None].numpy(), map(pd.RangeIndex, drawn.shape)
    read = {"rows": len(table), "users": n_users, "items": n_items}
    tags = [np.flatnonzero(has).tolist() for has in labels.tags.numpy()]
    log = RawLog(
        name="KuaiRec, a biased part",
        files=(),
        behaviours=Behaviours(names=("like",), primary="like"),
        rows=Rows(next(ids), next(ids), table, feedback, read, dropped={}, duplicates=0),
        user_features=pd.DataFrame(),
        item_features=pd.DataFrame({"tag": tags}),
        session_rule="none",
    )
    dataset = prepare(log)
    users, items = (torch.tensor(it.to_numpy()) for it in (dataset.user_ids, dataset.item_ids))
    truth = partial(LabelMatrixModel.of, labels.positives[users][:, items, None])
    return StudyWorld(dataset, true_simulator(dataset, truth))
