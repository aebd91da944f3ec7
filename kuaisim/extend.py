"""What one's own algorithm, ranker, rule or conversational method needs. These names are public."""

from kuaisim.algorithms.base import (
    Algorithm,
    AlgorithmSettings,
    Decision,
    Exploration,
    NetworkSettings,
    Problem,
    ReplaySettings,
)
from kuaisim.algorithms.batch import Batch
from kuaisim.algorithms.encoders import make_encoder
from kuaisim.algorithms.networks import STATE
from kuaisim.algorithms.rankers import Requests
from kuaisim.data.readers.kuairec_labels import Training
from kuaisim.envs.comeback import ReturnRule
from kuaisim.envs.leave import LeaveRule
from kuaisim.simulator.returns import draw_day
from kuaisim.studies.kuairec.dialogue import Dialogues, Method

__all__ = [
    "STATE",
    "Algorithm",
    "AlgorithmSettings",
    "Batch",
    "Decision",
    "Dialogues",
    "Exploration",
    "LeaveRule",
    "Method",
    "NetworkSettings",
    "Problem",
    "ReplaySettings",
    "Requests",
    "ReturnRule",
    "Training",
    "draw_day",
    "make_encoder",
]
