"""Boredom, after SARDINE (Deffayet et al., 2024)."""

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.envs.scenarios.base import Interaction, Plan, TopicScenario
from kuaisim.simulator.response import State


class Boredom(TopicScenario):
    """A user who has recently clicked one topic too often loses interest in everything for a while.

    The cost comes after the clicks that cause it, so a greedy policy never sees it coming.

    Example:
        ```python
        from kuaisim.extend import Boredom

        env = kuaisim.make("session", "sims/kuairand", scenario=Boredom(threshold=2))
        ```
    """

    class Options(TopicScenario.Options):
        decay: float = Field(0.7, ge=0, le=1)
        """The share of a topic's load that remains after a request. Each click adds 1."""
        threshold: float = Field(3, gt=0)
        """A load above this bores the user."""
        penalty: float = Field(3, ge=0)
        """How far a bored user's click logits fall."""
        duration: int = Field(4, ge=1)
        """For how many requests a user stays bored."""

    options: Options

    def start(self, users: Tensor) -> State:
        return {"load": torch.zeros(len(users), self.n_topics), "bored": torch.zeros(len(users))}

    def step(self, state: State, interaction: Interaction) -> State:
        load = self.by_topic(interaction.slate, interaction.clicks)
        load += self.options.decay * state["load"]
        remaining = (state["bored"] - 1).clamp_min(0)
        bored = remaining.masked_fill(load.amax(1) > self.options.threshold, self.options.duration)
        return {"load": load, "bored": bored}

    def next_session(self, state: State, days: Tensor) -> State:
        return self.start(days)

    def logit_shifts(self, state: State, users: Tensor, items: Tensor) -> Tensor:
        return -self.options.penalty * (state["bored"][:, None] > 0)

    def metrics(self, state: State) -> dict[str, Tensor]:
        return {"bored": state["bored"] > 0}

    def planner(self, state: State, plan: Plan) -> Tensor:
        """Avoid any item that could take its topic over the threshold, if all were clicked."""
        load = self.by_topic(plan.chosen, torch.ones(plan.chosen.shape))
        full = load + self.options.decay * state["load"] + 1 > self.options.threshold
        penalty = 100 * plan.values.amax(1, keepdim=True).clamp_min(1)
        return plan.values - (penalty * full).index_select(1, self.topics)
