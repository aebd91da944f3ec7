"""The public names for writing a plug-in. docs/how-to/other-plugins.md lists the kinds."""

from kuaisim.algorithms.base import Algorithm, Decision, Exploration
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.common.layers import mlp
from kuaisim.algorithms.common.networks import TargetNetworks
from kuaisim.algorithms.encoders.base import STATE, Encoder
from kuaisim.algorithms.encoders.registry import make_encoder
from kuaisim.algorithms.problem import Problem
from kuaisim.algorithms.settings import (
    AlgorithmSettings,
    NetworkSettings,
    OfflineSettings,
    ReplaySettings,
)
from kuaisim.data.attributes import Attribute
from kuaisim.data.history import Histories
from kuaisim.data.readers.kuairec_labels import Training
from kuaisim.envs.candidates import Candidates
from kuaisim.envs.dynamics.leave_rules import FixedLength, LeaveRule, Probabilistic, Temper
from kuaisim.envs.dynamics.return_rules import FittedReturn, ReturnRule
from kuaisim.envs.features import Features
from kuaisim.envs.observation import FEEDBACK, GAP, HISTORY, ITEMS, PADDING, REQUEST, SESSION, USER
from kuaisim.envs.scenarios.base import Interaction, Plan, Scenario
from kuaisim.envs.scenarios.boredom import Boredom
from kuaisim.envs.scenarios.clickbait import Clickbait
from kuaisim.envs.scenarios.filter_bubble import FilterBubble
from kuaisim.envs.scenarios.habit import Habit
from kuaisim.envs.scenarios.interest_growth import InterestGrowth
from kuaisim.envs.scenarios.topics import TopicScenario
from kuaisim.envs.topic_features import TopicFeatures
from kuaisim.envs.topk import top_unseen
from kuaisim.envs.trajectories import Trajectories
from kuaisim.evaluation.function_ranker import Requests
from kuaisim.evaluation.metrics.base import Metric
from kuaisim.simulator.models.base import QueryModel
from kuaisim.simulator.models.settings import FittedSettings
from kuaisim.simulator.response import State
from kuaisim.simulator.return_model import draw_day
from kuaisim.studies.kuairec.dialogue import Dialogues, Method

__all__ = [
    "FEEDBACK",
    "GAP",
    "HISTORY",
    "ITEMS",
    "PADDING",
    "REQUEST",
    "SESSION",
    "STATE",
    "USER",
    "Algorithm",
    "AlgorithmSettings",
    "Attribute",
    "Batch",
    "Boredom",
    "Candidates",
    "Clickbait",
    "Decision",
    "Dialogues",
    "Encoder",
    "Exploration",
    "Features",
    "FilterBubble",
    "FittedReturn",
    "FittedSettings",
    "FixedLength",
    "Habit",
    "Histories",
    "Interaction",
    "InterestGrowth",
    "ItemScorer",
    "LeaveRule",
    "Method",
    "Metric",
    "NetworkSettings",
    "OfflineSettings",
    "Plan",
    "Probabilistic",
    "Problem",
    "QueryModel",
    "ReplaySettings",
    "Requests",
    "ReturnRule",
    "Scenario",
    "State",
    "TargetNetworks",
    "Temper",
    "TopicFeatures",
    "TopicScenario",
    "Training",
    "Trajectories",
    "draw_day",
    "make_encoder",
    "mlp",
    "top_unseen",
]
