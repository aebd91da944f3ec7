"""The public names for writing a custom algorithm, ranker, rule or conversational method."""

from kuaisim.algorithms.base import (
    Algorithm,
    AlgorithmSettings,
    Decision,
    Exploration,
    NetworkSettings,
    Problem,
    ReplaySettings,
)
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.encoders import make_encoder
from kuaisim.algorithms.common.networks import STATE
from kuaisim.data.readers.kuairec_labels import Training
from kuaisim.envs.candidates import Candidates
from kuaisim.envs.dynamics.leave_rules import LeaveRule
from kuaisim.envs.dynamics.return_rules import ReturnRule
from kuaisim.evaluation.function_ranker import Requests
from kuaisim.simulator.return_model import draw_day
from kuaisim.studies.kuairec.dialogue import Dialogues, Method

__all__ = [
    "STATE",
    "Algorithm",
    "AlgorithmSettings",
    "Batch",
    "Candidates",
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
