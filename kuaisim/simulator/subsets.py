"""A subset's simulators: whether a fit is the benchmark's, and the replay of held-out people."""

from dataclasses import replace
from typing import NamedTuple

import pandas as pd
import torch

from kuaisim.core.seeding import digest, tensor_digest
from kuaisim.data.attributes import Attributes
from kuaisim.data.subsets import SubsetName
from kuaisim.simulator.models.known_truth import LabelMatrixModel
from kuaisim.simulator.simulator import Simulator
from kuaisim.simulator.stored_form import bundle_of

TOLERANCE = 0.02
"""How far a term of the correction may be from the pinned one, since CPUs round differently."""


class Pin(NamedTuple):
    """What tells one fit's data and correction from another's."""

    size: str
    rows: str
    """A digest of the rows in their sorted order, and of their split."""
    features: str
    correction_source: str | None
    terms: dict[str, list[float]]
    """Each behaviour's level, and its weights of the match and of popularity."""
    held_out: str | None = None
    """A digest of the held-out people's labels."""

    @staticmethod
    def of(simulator: Simulator, replay: Simulator | None = None) -> "Pin":
        catalogue, log = simulator.catalogue, simulator.log
        tensors = list(simulator.histories.tensors().values())
        if log is not None:
            tensors += [log.split.train, log.split.test, catalogue.user_sessions]
            tensors += [] if log.times is None else [log.times]
        ids = [catalogue.user_ids.tolist(), catalogue.item_ids.tolist()]
        attributes = catalogue.user_attributes, catalogue.item_attributes
        features = [[each.names, tensor_digest(each.codes)] for each in attributes]
        correction = simulator.report.correction if simulator.report else None
        terms = correction.terms if correction else {}
        labels = replay and tensor_digest(*replay.model.state_dict().values())
        return Pin(
            f"{len(simulator.histories):,} rows of {catalogue.n_users:,} users and "
            f"{catalogue.n_items:,} items",
            digest([ids, tensor_digest(*tensors)])[:16],
            digest(features)[:16],
            correction.source if correction else None,
            {name: [round(term, 3) for term in terms[name].values()] for name in terms},
            digest([replay.user_ids.tolist(), labels])[:16] if replay else None,
        )


PINS: dict[SubsetName, Pin] = {
    "kuairand-v1": Pin(
        size="200,825 rows of 15,989 users and 4,151 items",
        rows="e0a2e165c01250d7",
        features="4b31198b2a5ed4ae",
        correction_source="random_rates",
        terms={
            "is_click": [-1.532, 0.25, 0],
            "long_view": [-0.792, 0.25, 0],
            "is_like": [0, 0.25, 0],
            "is_comment": [0, 0.25, 0],
            "is_forward": [0, 0.25, 0],
            "is_follow": [0, 0.25, 0],
            "is_hate": [0, 0, 0],
        },
    ),
    "jester-v1": Pin(
        size="164,503 rows of 2,427 users and 100 items",
        rows="d889416f28b8fc16",
        features="068f01ea30334928",
        correction_source="default",
        terms={"like": [0, 0.25, 0]},
        held_out="e1fa094448c798d6",
    ),
}
"""What `Pin.of` gave for the fits behind the published rows."""


def mismatches(
    subset: SubsetName | None, simulator: Simulator, replay: Simulator | None = None
) -> list[str]:
    """Say, in a sentence each, how a simulator differs from the benchmark's fit of this subset.

    `replay` is the simulator of its held-out people, if they are used.
    """
    if subset is None:
        return []
    found, pinned = Pin.of(simulator, replay), PINS[subset]
    sentences = []
    if found.size != pinned.size:
        sentences.append(f"The simulator has {found.size}, and the benchmark's has {pinned.size}.")
    elif found.rows != pinned.rows:
        sentences.append(
            "The simulator has as many rows as the benchmark's, but their values or their split "
            "differ."
        )
    elif found.features != pinned.features:
        sentences.append("The users' or the items' features differ from the benchmark's.")
    if found.held_out not in (None, pinned.held_out):
        sentences.append("The held-out people's ratings differ from the benchmark's.")
    distances = [
        abs(ours - theirs)
        for name in found.terms.keys() & pinned.terms.keys()
        for ours, theirs in zip(found.terms[name], pinned.terms[name], strict=True)
    ]
    if found.correction_source != pinned.correction_source:
        sentences.append(
            f"The source of the selection correction is {found.correction_source or 'none'}, and "
            f"the benchmark's is {pinned.correction_source}."
        )
    elif max(distances, default=0) > TOLERANCE:
        sentences.append(
            f"A term of the selection correction is {max(distances):.3f} from the benchmark's, "
            f"and rounding explains at most {TOLERANCE}."
        )
    return sentences


def replay_simulator(fitted: Simulator, labels: pd.DataFrame) -> Simulator:
    """Build a simulator in which new users give these (users, items) labels of the one behaviour.

    It has the items of `fitted`, with their indices and statistics, and its users have no history.
    """
    catalogue = replace(
        fitted.catalogue,
        user_ids=labels.index.rename(None),
        user_attributes=Attributes.encode(labels[[]]),
        user_sessions=torch.zeros(len(labels), dtype=torch.int64),
    )
    table = torch.tensor(labels[fitted.catalogue.item_ids].to_numpy(bool))
    histories = replace(fitted.histories.select(slice(0)), n_users=len(labels))
    model = LabelMatrixModel.of(table[..., None], catalogue)
    name = f"{fitted.name}'s held-out people"
    return Simulator(bundle_of(name, catalogue, histories, model, None))
