"""The interface of a scenario."""

from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.envs.plugins import Plugin
from kuaisim.simulator.response import Noise, State


@dataclass(frozen=True)
class Interaction:
    """What happened to B users at one request. `Scenario.step` is given it.

    Example:
        ```python
        def step(self, state, interaction):
            tags = self.simulator.catalogue.item_attribute("tag").multi_hot[interaction.slate]
            clicks_by_tag = (interaction.clicks[..., None] * tags).sum(1)  # (B, V)
            return {"clicks": state["clicks"] + clicks_by_tag}
        ```
    """

    users: Tensor
    """(B,) user indices."""
    slate: Tensor
    """(B, K) item indices."""
    feedback: Tensor
    """(B, K, F) float zeros and ones."""
    clicks: Tensor
    """(B, K) the feedback's primary behaviour."""
    l_reward: Tensor
    """(B,) the mean of the items' rewards."""
    noise: Noise
    """`noise(n)` returns (B, n) new uniform numbers, which are the same for every policy."""


@dataclass(frozen=True)
class Plan:
    """What a planner knows as it chooses the next item of B users' slates.

    `Scenario.planner` is given it, once for each slot.

    Example:
        ```python
        def planner(self, state, plan):
            return plan.values - self.options.cost * plan.clicks  # A click has a later cost.
        ```
    """

    users: Tensor
    """(B,) user indices."""
    clicks: Tensor
    """(B, N) each item's true probability of the primary behaviour."""
    values: Tensor
    """(B, N) each item's expected reward, as any other scenarios' planners have changed it."""
    chosen: Tensor
    """(B, k) the items that the slates hold so far. For the first slot, k is 0."""


class Scenario(Plugin):
    """One assumption about how a slate changes a user. Define only the methods that it needs.

    Give a subclass as the env's setting `scenario`, which in a file is `package.module:Class`. It
    can read `self.simulator`, the env's `self.settings`, and the `self.options` that it declares in
    a nested `Options` class. The items' tags are `self.simulator.catalogue.item_attribute("tag")`.

    The state is a dict of tensors with a row for each user, which the env resets and saves. The
    env also multiplies every effect by the option `strength`, so that 0 gives the plain env.

    An episode begins with `start` and `draw`.
    In each request, the env calls `logit_shifts`, draws the feedback, calls `step` and `metrics`,
    and decides who leaves with `leave_shift` and `exit_probability`. When a session of the
    retention task ends, it then calls `satisfaction` and `next_session`.

    Example:
        ```python
        from kuaisim.extend import Scenario


        class Fatigue(Scenario):
            class Options(Scenario.Options):
                cost: float = 0.1

            def start(self, users):
                return {"clicks": torch.zeros(len(users))}

            def step(self, state, interaction):
                return {"clicks": state["clicks"] + interaction.clicks.sum(1)}

            def logit_shifts(self, state, users, items):
                return -self.options.cost * state["clicks"][:, None]


        tired = Fatigue(cost=0.2)
        result = kuaisim.evaluate("popular", "sims/kuairand", "session", users=64, scenario=tired)
        print(result.metrics["session/total_reward"])
        ```
    """

    class Options(Plugin.Options):
        strength: float = Field(1, ge=0, le=100)
        """The factor on every effect of the scenario. At 0, the env is the plain one."""

    options: Options

    def start(self, users: Tensor) -> State:
        """Return the state of the users with these (B,) indices as they begin an episode."""
        return {}

    def draw(self, state: State, noise: Noise) -> State:
        """Return what `start` gave, with each user's hidden constants drawn into it.

        `noise(n)` returns (B, n) uniform numbers, which are the same for every policy. The baseline
        `adaptive` never sees the draw, and plans with the typical constants that `start` gave.
        """
        return state

    def step(self, state: State, interaction: Interaction) -> State:
        """Return the state after a request, with the same keys and shapes."""
        return state

    def next_session(self, state: State, days: Tensor) -> State:
        """Return the state of users who come back after (B,) days, in the retention task."""
        return state

    def logit_shifts(self, state: State, users: Tensor, items: Tensor) -> Tensor:
        """Return what is added to the logits of the response to (B, K) items.

        A result of shape (B, K), or (B, 1) for all items alike, shifts the primary behaviour. One
        of shape (B, K, F) shifts each behaviour. The oracles pass the whole catalogue as `items`.
        """
        raise NotImplementedError

    def leave_shift(self, state: State) -> Tensor:
        """Return what is added to the (B,) logits of leaving, under a rule that draws at random."""
        raise NotImplementedError

    def exit_probability(self, state: State) -> Tensor:
        """Return the (B,) probabilities of ending the session now, whatever the leave rule says."""
        raise NotImplementedError

    def satisfaction(self, state: State, l_reward: Tensor) -> Tensor:
        """Return what the return rule gets in place of the sessions' (B,) mean L-rewards."""
        raise NotImplementedError

    def metrics(self, state: State) -> dict[str, Tensor]:
        """Return (B,) values by name. An evaluation reports their means over requests."""
        return {}

    def planner(self, state: State, plan: Plan) -> Tensor:
        """Return the items' (B, N) long-term values. The best unseen item fills the next slot."""
        raise NotImplementedError

    def fusion_planner(self, state: State, users: Tensor) -> Tensor:
        """Return the (B, F) fusion weights of the retention task's `planner`."""
        raise NotImplementedError

    def why_idle(self, requests: int) -> str | None:
        """Return a sentence, if it can have no effect in sessions of at most so many requests."""
        return None

    @classmethod
    def defines(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Scenario, method)


class TopicScenario(Scenario):
    """The base class of a scenario about topics.

    An item's topic is its first value of an attribute, and the items with none share one topic.
    `self.topics` holds each item's topic as an (N,) tensor, and `self.n_topics` counts the topics.
    A subclass that defines `setup` must call `super().setup()`.

    Example:
        ```python
        from kuaisim.extend import TopicScenario


        class Satiation(TopicScenario):
            def start(self, users):
                return {"clicks": torch.zeros(len(users), self.n_topics)}

            def step(self, state, interaction):
                clicks = self.by_topic(interaction.slate, interaction.clicks)
                return {"clicks": state["clicks"] + clicks}

            def logit_shifts(self, state, users, items):
                return -0.3 * state["clicks"].gather(1, self.topics[items])


        kuaisim.evaluate("popular", "sims/kuairand", "session", users=64, scenario=Satiation)
        ```
    """

    class Options(Scenario.Options):
        attribute: str = "tag"
        """The item attribute whose first value is an item's topic."""

    options: Options

    def setup(self) -> None:
        attribute = self.simulator.catalogue.item_attribute(self.options.attribute)
        self.topics = attribute.first
        self.n_topics = len(attribute.values) + 1

    def of_items(self, values: Tensor, items: Tensor) -> Tensor:
        """Look up the (B, topics) values of (B, K) items."""
        if len(items) > 1 and items.stride(0) == 0:  # The oracles give everyone the same items.
            return values.index_select(1, self.topics[items[0]])
        return values.gather(1, self.topics.take(items))

    def by_topic(self, items: Tensor, weights: Tensor) -> Tensor:
        """Sum the weights of (B, K) items into (B, topics)."""
        totals = torch.zeros(len(items), self.n_topics)
        return totals.scatter_add_(1, self.topics.take(items), weights)
