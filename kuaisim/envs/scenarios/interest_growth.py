"""Interest growth: a user can acquire a taste."""

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.envs.scenarios.base import Interaction, Plan, TopicScenario
from kuaisim.simulator.response import Noise, State


class InterestGrowth(TopicScenario):
    """A user is wary of topics outside their habits, until enough clicks turn one into an interest.

    A user's habits are the topics that they clicked in the log, and the most clicked ones overall.

    Example:
        ```python
        from kuaisim.extend import InterestGrowth

        env = kuaisim.make("session", "sims/kuairand", scenario=InterestGrowth(clicks=2))
        ```
    """

    class Options(TopicScenario.Options):
        common: int = Field(5, ge=0)
        """How many of the log's most clicked topics are among every user's habits."""
        wariness: float = Field(1, ge=0)
        """How far the click logits of a new topic start below the simulator's."""
        gain: float = Field(1.5, ge=0)
        """How far they end above the simulator's."""
        clicks: float = Field(4, gt=0)
        """After this many clicks on a new topic, the interest has fully grown."""
        share: float = Field(1, ge=0, le=1)
        """The chance that a new topic can become an interest at all. As an episode begins, that is
        drawn for each of the user's new topics separately."""

    options: Options

    def setup(self) -> None:
        super().setup()
        rows = self.simulator.histories
        catalogue = self.simulator.catalogue
        clicked = rows.select(rows.feedback[:, catalogue.behaviours.primary_index].bool())
        topics = self.topics[clicked.items]
        self._is_new = torch.ones(catalogue.n_users, self.n_topics)
        self._is_new[clicked.users, topics] = 0
        by_clicks = topics.bincount(minlength=self.n_topics).argsort(descending=True, stable=True)
        self._is_new[:, by_clicks[: self.options.common]] = 0

    def start(self, users: Tensor) -> State:
        is_new = self._is_new[users]
        return {"is_new": is_new, "can_grow": self.options.share * is_new, "growth": 0 * is_new}

    def draw(self, state: State, noise: Noise) -> State:
        return state | {"can_grow": (noise(self.n_topics) < state["can_grow"]).float()}

    def step(self, state: State, interaction: Interaction) -> State:
        clicks = self.by_topic(interaction.slate, interaction.clicks) * state["is_new"]
        return state | {"growth": (state["growth"] + clicks / self.options.clicks).clamp_max(1)}

    def logit_shifts(self, state: State, users: Tensor, items: Tensor) -> Tensor:
        return self.of_items(self._shifts(state["growth"], state), items)

    def metrics(self, state: State) -> dict[str, Tensor]:
        return {"new_interests": (state["growth"] * state["can_grow"] >= 1).sum(1)}

    def planner(self, state: State, plan: Plan) -> Tensor:
        """Value each item as if the interest in its topic had mostly grown already."""
        growth = state["growth"]
        rise = self._shifts(growth.lerp(torch.ones(()), 0.75), state) - self._shifts(growth, state)
        rise = self.options.strength * rise.index_select(1, self.topics)
        grown_clicks = (plan.clicks.logit(1e-6) + rise).sigmoid()
        return plan.values * grown_clicks / plan.clicks.clamp_min(1e-6)

    def _shifts(self, growth: Tensor, state: State) -> Tensor:
        options = self.options
        grown = (options.wariness + options.gain) * growth * state["can_grow"]
        return grown - options.wariness * state["is_new"]

    def why_idle(self, requests: int) -> str | None:
        if not self._is_new.any():
            return "Every topic is among every user's habits. Lower its option `common`."
        return None
