"""Each task's baselines by name, and their parts in its leaderboard."""

from collections.abc import Collection
from dataclasses import dataclass

from kuaisim.core.plugins.loading import Choices
from kuaisim.envs.scenarios.registry import SCENARIOS
from kuaisim.policies import baselines


@dataclass(frozen=True)
class TaskBaselines:
    """A task's baselines, and their parts in its leaderboard."""

    policies: dict[str, type[baselines.Baseline]]
    compared_with: tuple[str, ...]
    """The policies against which a leaderboard shows paired differences, if it has them."""
    planning_method: str
    """The method of a scenario that `planner` calls."""
    optional: tuple[str, ...] = ()
    """The policies that a leaderboard has only if its experiment lists them."""

    def has_planner(self, scenarios: Choices | None) -> bool:
        classes = map(SCENARIOS.class_of, (scenarios or {}).values())
        return any(scenario.defines(self.planning_method) for scenario in classes)

    def always_shown(self, scenarios: Choices | None) -> list[str]:
        """List the policies that every leaderboard with these scenarios has."""
        absent = {*self.optional} | (set() if self.has_planner(scenarios) else {"planner"})
        return [name for name in self.policies if name not in absent]

    def baselines_among(self, names: Collection[str]) -> list[str]:
        """Where planning can pay, the difference from the myopic oracle is shown too."""
        wanted = [*self.compared_with]
        if "planner" in names:
            wanted.append("myopic_oracle")
        return [name for name in wanted if name in names]


_FOR_SLATES = TaskBaselines(
    {
        "random": baselines.Random,
        "popular": baselines.Popular,
        "best_rate": baselines.BestRate,
        "best_fixed": baselines.BestFixed,
        "trending": baselines.Trending,
        "ease": baselines.Ease,
        "logging_policy": baselines.LoggingPolicy,
        "playlist": baselines.Playlist,
        "myopic_adaptive": baselines.MyopicAdaptive,
        "adaptive": baselines.Adaptive,
        "myopic_oracle": baselines.MyopicOracle,
        "planner": baselines.Planner,
    },
    compared_with=("best_rate", "best_fixed", "playlist"),
    planning_method="planner",
    optional=(
        "best_fixed",
        "trending",
        "ease",
        "logging_policy",
        "playlist",
        "myopic_adaptive",
        "adaptive",
    ),
)
_FOR_WEIGHTS = TaskBaselines(
    {
        "random": baselines.RandomWeights,
        "uniform": baselines.Uniform,
        "click_only": baselines.ClickOnly,
        "gap_rule": baselines.GapRule,
        "planner": baselines.PlannedWeights,
    },
    compared_with=("uniform", "click_only", "gap_rule"),
    planning_method="fusion_planner",
    optional=("gap_rule",),
)
BASELINES = {"listwise": _FOR_SLATES, "session": _FOR_SLATES, "retention": _FOR_WEIGHTS}
BASELINE_NAMES = frozenset({*_FOR_SLATES.policies, *_FOR_WEIGHTS.policies})
_GAPS = (
    ("playlist", "adaptive"),
    ("gap_rule", "planner"),
    ("random", "planner"),
    ("random", "myopic_oracle"),
)


def gap_ends(names: Collection[str]) -> tuple[str, str] | None:
    """Return the policies at 0% and 100% of "gap closed", on a leaderboard that has these."""
    return next((ends for ends in _GAPS if {*ends} <= {*names}), None)
