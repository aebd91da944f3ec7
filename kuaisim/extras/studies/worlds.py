"""The logs that the studies run on, each with its ground truth if that is known."""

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
from kuaisim.data.readers.kuairec import Labels
from kuaisim.data.synthetic import SyntheticLog
from kuaisim.extras.studies.kuairec.sparse_data import draw_entries, item_weights
from kuaisim.simulator.fit import true_simulator
from kuaisim.simulator.models.known_truth import GroundTruthModel, LabelMatrixModel
from kuaisim.simulator.simulator import Simulator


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
    """Make a log from a biased part of KuaiRec's small matrix. The whole matrix is the truth."""
    n_users, n_items = labels.positives.shape
    drawn = draw_entries(item_weights(labels, "positivity"), n_users, density, seed=0)
    table = pd.DataFrame(drawn.nonzero().numpy(), columns=["user", "item"])
    feedback = labels.positives[drawn][:, None].numpy()
    read = {"rows": len(table), "users": n_users, "items": n_items}
    tags = [np.flatnonzero(has).tolist() for has in labels.tags.numpy()]
    log = RawLog(
        name="KuaiRec, a biased part",
        files=(),
        behaviours=Behaviours(names=("like",), primary="like"),
        rows=Rows(
            pd.RangeIndex(n_users),
            pd.RangeIndex(n_items),
            table,
            feedback,
            read,
            dropped={},
            duplicates=0,
        ),
        user_features=pd.DataFrame(),
        item_features=pd.DataFrame({"tag": tags}),
        session_rule="none",
    )
    dataset = prepare(log)
    users = torch.tensor(dataset.user_ids.to_numpy())
    items = torch.tensor(dataset.item_ids.to_numpy())
    truth = partial(LabelMatrixModel.of, labels.positives[users][:, items, None])
    return StudyWorld(dataset, true_simulator(dataset, truth))
