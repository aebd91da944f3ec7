"""The built-in scenarios, by name."""

from kuaisim.core.plugins.loading import PluginKind
from kuaisim.envs.scenarios.base import Scenario
from kuaisim.envs.scenarios.boredom import Boredom
from kuaisim.envs.scenarios.clickbait import Clickbait
from kuaisim.envs.scenarios.filter_bubble import FilterBubble
from kuaisim.envs.scenarios.habit import Habit
from kuaisim.envs.scenarios.hidden_interests import HiddenInterests
from kuaisim.envs.scenarios.interest_growth import InterestGrowth

SCENARIOS = PluginKind(
    "scenario",
    Scenario,
    {
        "hidden_interests": HiddenInterests,
        "boredom": Boredom,
        "clickbait": Clickbait,
        "filter_bubble": FilterBubble,
        "interest_growth": InterestGrowth,
        "habit": Habit,
    },
)
