"""The encoders that are an MLP on sums over the history."""

import torch
from torch import Tensor, nn

from kuaisim.algorithms.common.layers import mlp
from kuaisim.algorithms.encoders.base import STATE, Encoder
from kuaisim.envs.features import Features
from kuaisim.envs.observation import GAP
from kuaisim.envs.topic_features import TopicFeatures


class PooledEncoder(Encoder):
    """An MLP on means over the history."""

    def setup(self) -> None:
        features = Features(self.problem.catalogue, self.problem.slate_size)
        # Stored policies have the layers under these numbers.
        for number, layer in enumerate([features, mlp(features.width, 128, STATE)]):
            self.add_module(str(number), layer)
        self.add_module("2", nn.LayerNorm(STATE))

    def forward(self, observation: Tensor) -> Tensor:
        for layer in self.children():
            observation = layer(observation)
        return observation


class TopicEncoder(Encoder):
    """An MLP on the pooled features, and on what was recently shown and clicked in each topic."""

    class Options(Encoder.Options):
        attribute: str = "tag"
        """The item attribute whose first value is an item's topic."""

    options: Options

    def setup(self) -> None:
        catalogue, size = self.problem.catalogue, self.problem.slate_size
        self.features = Features(catalogue, size)
        self.topics = TopicFeatures(catalogue, size, self.options.attribute)
        width = self.features.width + self.topics.width + 2 * self.topics.count + 2
        self.layers = nn.Sequential(mlp(width, 128, STATE), nn.LayerNorm(STATE))

    def forward(self, observation: Tensor) -> Tensor:
        topics = self.topics(observation)
        # A stated gap of 1 day differs in kind from none, which a first session has.
        gap = observation[:, GAP, None] == torch.arange(2, device=observation.device)
        recent = [
            topics[..., it] for it in (TopicFeatures.SESSION_CLICKS, TopicFeatures.LAST_SHOWN)
        ]
        parts = [self.features(observation), topics.amax(1), *recent, gap]
        state: Tensor = self.layers(torch.cat(parts, 1))
        return state
