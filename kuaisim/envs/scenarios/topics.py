"""The base class of the scenarios that are about topics."""

import torch
from torch import Tensor

from kuaisim.envs.scenarios.base import Scenario


class TopicScenario(Scenario):
    """An item's topic is its first value of an attribute. The items with none share one topic."""

    class Options(Scenario.Options):
        attribute: str = "tag"

    options: Options

    def setup(self) -> None:
        attribute = self.simulator.catalogue.item_attribute(self.options.attribute)
        self.topics, self.n_topics = attribute.first, len(attribute.values) + 1

    def by_topic(self, items: Tensor, weights: Tensor) -> Tensor:
        """Sum the weights of (B, K) items into (B, topics)."""
        totals = torch.zeros(len(items), self.n_topics)
        return totals.scatter_add_(1, self.topics.take(items), weights)
