"""The public names for writing a plug-in. docs/how-to/other-plugins.md lists the kinds."""

from kuaisim.algorithms.base import Algorithm, Decision, Exploration
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.common.layers import mlp
from kuaisim.algorithms.common.networks import TargetNetworks
from kuaisim.algorithms.encoders import STATE, Encoder, make_encoder
from kuaisim.algorithms.grpo import GRPO, GRPOSettings
from kuaisim.algorithms.problem import Problem
from kuaisim.algorithms.settings import (
    AlgorithmSettings,
    GroupSettings,
    NetworkSettings,
    OfflineSettings,
    ReplaySettings,
)
from kuaisim.data.attributes import Attribute
from kuaisim.data.history import Histories
from kuaisim.data.readers.kuairec import Training
from kuaisim.envs.features import Features, TopicFeatures
from kuaisim.envs.rules import (
    FittedReturn,
    FixedLength,
    LeaveRule,
    Probabilistic,
    ReturnRule,
    Temper,
)
from kuaisim.envs.scenarios.base import Interaction, Plan, Scenario, TopicScenario
from kuaisim.envs.scenarios.boredom import Boredom
from kuaisim.envs.scenarios.clickbait import Clickbait
from kuaisim.envs.scenarios.filter_bubble import FilterBubble
from kuaisim.envs.scenarios.habit import Habit
from kuaisim.envs.scenarios.hidden_interests import HiddenInterests
from kuaisim.envs.scenarios.interest_growth import InterestGrowth
from kuaisim.envs.trajectories import Trajectories
from kuaisim.evaluation.added_metrics import Metric
from kuaisim.extras.studies.kuairec.dialogue import Dialogues, Method
from kuaisim.policies.ranker_function import Requests
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.topk import top_unseen
from kuaisim.simulator.models.base import FittedSettings, QueryModel
from kuaisim.simulator.observation import (
    FEEDBACK,
    GAP,
    HISTORY,
    ITEMS,
    PADDING,
    REQUEST,
    SESSION,
    USER,
)
from kuaisim.simulator.response import Noise, State
from kuaisim.simulator.returns import draw_day

__all__ = [
    "FEEDBACK",
    "GAP",
    "GRPO",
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
    "GRPOSettings",
    "GroupSettings",
    "Habit",
    "HiddenInterests",
    "Histories",
    "Interaction",
    "InterestGrowth",
    "ItemScorer",
    "LeaveRule",
    "Method",
    "Metric",
    "NetworkSettings",
    "Noise",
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
