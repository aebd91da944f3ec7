"""Boredom, after SARDINE (Deffayet et al., 2024)."""

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.envs.scenarios.base import Interaction, Plan, TopicScenario
from kuaisim.simulator.response import Noise, State

_COST = 0.5
"""A bored request loses about this share of what a slate of the best item would earn."""
_LONGEST_RUN = 5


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
        spread: float = Field(0, ge=0)
        """Each user's own threshold is drawn uniformly from within this distance of that one."""
        penalty: float = Field(3, ge=0)
        """How far a bored user's click logits fall."""
        duration: int = Field(4, ge=1)
        """For how many requests a user stays bored."""

    options: Options

    def start(self, users: Tensor) -> State:
        zeros, options = torch.zeros(len(users)), self.options
        return {
            "load": torch.zeros(len(users), self.n_topics),
            "bored": zeros,
            "threshold": zeros + options.threshold,
            "spread": zeros + options.spread,  # It is zero once the threshold has been drawn.
        }

    def draw(self, state: State, noise: Noise) -> State:
        threshold = state["threshold"] + state["spread"] * (2 * noise(1)[:, 0] - 1)
        return state | {"threshold": threshold.clamp_min(0), "spread": 0 * state["spread"]}

    def step(self, state: State, interaction: Interaction) -> State:
        load = self.by_topic(interaction.slate, interaction.clicks)
        load += self.options.decay * state["load"]
        remaining = (state["bored"] - 1).clamp_min(0)
        bored = remaining.masked_fill(load.amax(1) > state["threshold"], self.options.duration)
        return state | {"load": load, "bored": bored}

    def next_session(self, state: State, days: Tensor) -> State:
        return state | {"load": 0 * state["load"], "bored": 0 * state["bored"]}

    def logit_shifts(self, state: State, users: Tensor, items: Tensor) -> Tensor:
        return -self.options.penalty * (state["bored"][:, None] > 0)

    def metrics(self, state: State) -> dict[str, Tensor]:
        return {"bored": state["bored"] > 0}

    def planner(self, state: State, plan: Plan) -> Tensor:
        """Charge each item for the chance that a click on it is the one that bores the user."""
        size, slots = self.settings.slate_size, plan.chosen.shape[1]
        # This is the distribution of each topic's clicks on the items chosen so far.
        chances = torch.zeros(len(plan.users), self.n_topics, slots + 1)
        chances[..., 0] = 1
        for item in plan.chosen.split(1, 1) if slots else ():
            click = self.by_topic(item, plan.clicks.gather(1, item))[..., None]
            chances = chances.lerp(chances.roll(1, 2), click)
        loads = self.options.decay * state["load"][..., None] + torch.arange(slots + 2)
        threshold, spread = (state[name][:, None, None] for name in ("threshold", "spread"))
        is_over = ((loads - threshold + spread) / (2 * spread + 1e-6)).clamp(0, 1)
        # Once the user would be bored anyway, more load still makes that last longer.
        risk = (chances * is_over[..., 1:]).sum(2)
        cost: Tensor = (
            _COST * size * self.options.duration * plan.values.amax(1, keepdim=True).abs()
        )
        return plan.values - plan.clicks * (cost * risk).index_select(1, self.topics)

    def why_idle(self, requests: int) -> str | None:
        options, load = self.options, 0.0
        # Boredom must begin before the last request, and longer runs of clicks hardly happen.
        longest = min(requests - 1, _LONGEST_RUN)
        for _ in range(longest):
            load = options.decay * load + self.settings.slate_size
        if load > options.threshold - options.spread:
            return None
        return (
            f"Clicks on every item of {longest} requests in a row, all of one topic, would bore "
            "nobody. Lower its threshold, or show longer slates or sessions."
        )
