"""A custom state encoder: attention over the history, in which recent items can count for more.

Train DDPG with it:  kuaisim run examples/encoder.yaml
"""

import torch
from torch import nn

from kuaisim.extend import FEEDBACK, HISTORY, ITEMS, PADDING, STATE, Encoder, Features, mlp


class Attention(Encoder):
    class Options(Encoder.Options):
        hidden: int = 64

    def setup(self):
        catalogue = self.problem.catalogue
        self.features = Features(catalogue, self.problem.slate_size)
        self.register_buffer("vectors", catalogue.item_vectors, persistent=False)
        self.position_logits = nn.Parameter(torch.zeros(HISTORY))
        self.head = mlp(self.features.width + self.vectors.shape[1], self.options.hidden, STATE)

    def forward(self, observation):
        items = observation[:, ITEMS]
        clicked = observation[:, FEEDBACK] >> self.problem.catalogue.behaviours.primary_index & 1
        weights = self.position_logits.softmax(0) * clicked * (items != PADDING)
        taste = (weights[..., None] * self.vectors[items]).sum(1)
        return self.head(torch.cat([self.features(observation), taste], 1))
