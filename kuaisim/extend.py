"""All that one's own algorithm, ranker, leave rule or return rule needs. These names are public."""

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
from kuaisim.envs.comeback import ReturnRule
from kuaisim.envs.leave import LeaveRule
from kuaisim.simulator.returns import draw_day

__all__ = [
    "STATE",
    "Algorithm",
    "AlgorithmSettings",
    "Batch",
    "Decision",
    "Exploration",
    "LeaveRule",
    "NetworkSettings",
    "Problem",
    "ReplaySettings",
    "Requests",
    "ReturnRule",
    "draw_day",
    "make_encoder",
]
