"""The base class of the scenarios that are about topics."""

import torch
from torch import Tensor

from kuaisim.envs.scenarios.base import Scenario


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
        self.topics, self.n_topics = attribute.first, len(attribute.values) + 1

    def by_topic(self, items: Tensor, weights: Tensor) -> Tensor:
        """Sum the weights of (B, K) items into (B, topics)."""
        totals = torch.zeros(len(items), self.n_topics)
        return totals.scatter_add_(1, self.topics.take(items), weights)
