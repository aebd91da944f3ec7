"""The filter bubble, after CIRS (Gao et al., 2023)."""

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.envs.scenarios.base import Interaction, Plan, TopicScenario
from kuaisim.simulator.response import Noise, State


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
        spread: int = Field(0, ge=0)
        """Each user's own limit is drawn uniformly from within this distance of that one."""

    options: Options

    def start(self, users: Tensor) -> State:
        """A guess that is too high ends the session, so a user is taken to be the strictest."""
        options = self.options
        return {
            "shown": torch.zeros(len(users), options.window, self.n_topics),
            "limit": torch.full((len(users),), float(self._strictest)),
        }

    def draw(self, state: State, noise: Noise) -> State:
        limits = self.options.limit + self.options.spread + 1 - self._strictest
        return state | {"limit": state["limit"] + (limits * noise(1)[:, 0]).floor()}

    @property
    def _strictest(self) -> int:
        return max(1, self.options.limit - self.options.spread)

    def step(self, state: State, interaction: Interaction) -> State:
        newest = self.by_topic(interaction.slate, torch.ones(interaction.slate.shape))
        return state | {"shown": torch.cat([state["shown"][:, 1:], newest[:, None]], 1)}

    def next_session(self, state: State, days: Tensor) -> State:
        return state | {"shown": 0 * state["shown"]}

    def exit_probability(self, state: State) -> Tensor:
        return state["shown"].sum(1).amax(1) > state["limit"]

    def metrics(self, state: State) -> dict[str, Tensor]:
        return {"over_limit": self.exit_probability(state)}

    def planner(self, state: State, plan: Plan) -> Tensor:
        """Avoid any item whose topic is at the limit."""
        chosen = self.by_topic(plan.chosen, torch.ones(plan.chosen.shape))
        full = state["shown"][:, 1:].sum(1) + chosen >= state["limit"][:, None]
        penalty = 100 * plan.values.amax(1, keepdim=True).clamp_min(1)
        return plan.values - (penalty * full).index_select(1, self.topics)

    def why_idle(self, requests: int) -> str | None:
        counted = min(self.options.window, requests - 1) * self.settings.slate_size
        if counted > self._strictest:
            return None
        return (
            f"It counts at most {counted} items before a session's last request, and every user "
            f"accepts {self._strictest} of one topic. Lower its limit, or raise its window."
        )
