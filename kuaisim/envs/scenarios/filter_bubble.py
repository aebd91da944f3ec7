"""The filter bubble, after CIRS (Gao et al., 2023)."""

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.envs.scenarios.base import Interaction, Plan, TopicScenario
from kuaisim.simulator.response import State


class FilterBubble(TopicScenario):
    """A user quits when one topic fills too much of what they have just been shown.

    Example:
        ```python
        from kuaisim.extend import FilterBubble

        env = kuaisim.make("session", "sims/kuairand", scenario=FilterBubble(limit=4))
        ```
    """

    class Options(TopicScenario.Options):
        window: int = Field(2, ge=1, le=100)
        """How many of the last slates count, the newest included."""
        limit: int = Field(5, ge=1)
        """The most items of one topic that a user accepts in those slates."""

    options: Options

    def start(self, users: Tensor) -> State:
        return {"shown": torch.zeros(len(users), self.options.window, self.n_topics)}

    def step(self, state: State, interaction: Interaction) -> State:
        newest = self.by_topic(interaction.slate, torch.ones(interaction.slate.shape))
        return {"shown": torch.cat([state["shown"][:, 1:], newest[:, None]], 1)}

    def next_session(self, state: State, days: Tensor) -> State:
        return self.start(days)

    def exit_probability(self, state: State) -> Tensor:
        return state["shown"].sum(1).amax(1) > self.options.limit

    def metrics(self, state: State) -> dict[str, Tensor]:
        return {"over_limit": self.exit_probability(state)}

    def planner(self, state: State, plan: Plan) -> Tensor:
        """Avoid any item whose topic is at the limit."""
        chosen = self.by_topic(plan.chosen, torch.ones(plan.chosen.shape))
        full = state["shown"][:, 1:].sum(1) + chosen >= self.options.limit
        penalty = 100 * plan.values.amax(1, keepdim=True).clamp_min(1)
        return plan.values - (penalty * full).index_select(1, self.topics)
