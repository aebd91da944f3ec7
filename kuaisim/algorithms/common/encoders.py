"""The state encoders, which map (B, WIDTH) observations to (B, STATE) states."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from kuaisim.algorithms.base import NetworkSettings, Problem
from kuaisim.algorithms.common.networks import STATE, mlp, transformer
from kuaisim.envs.features import Features
from kuaisim.envs.observation import FEEDBACK, HISTORY, ITEMS
from kuaisim.simulator.catalogue import VECTOR_WIDTH


class PooledEncoder(nn.Sequential):
    """An MLP on means over the history."""

    def __init__(self, problem: Problem) -> None:
        features = Features(problem.catalogue, problem.slate_size)
        super().__init__(features, mlp(features.width, 128, STATE), nn.LayerNorm(STATE))


class TransformerEncoder(nn.Module):
    """KuaiSim's encoder: a causal transformer on the history, joined with the context features."""

    vectors: Tensor
    later: Tensor

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        catalogue = problem.catalogue
        self.features = Features(catalogue, problem.slate_size)
        self.row = nn.Linear(VECTOR_WIDTH + len(catalogue.behaviours), STATE)
        self.positions = nn.Parameter(0.1 * torch.randn(1 + HISTORY, STATE))
        self.layers = transformer(STATE)
        context = self.features.width - self.features.context.start
        self.head = nn.Sequential(mlp(STATE + context, 128, STATE), nn.LayerNorm(STATE))
        self.register_buffer("vectors", pad(catalogue.item_vectors, (0, 0, 1, 0)), persistent=False)
        later = torch.ones(1 + HISTORY, 1 + HISTORY, dtype=torch.bool).triu(1)
        self.register_buffer("later", later, persistent=False)

    def forward(self, observation: Tensor) -> Tensor:
        items = observation[:, ITEMS]
        feedback = embedding(observation[:, FEEDBACK], self.features.patterns)
        rows = self.row(torch.cat([embedding(items + 1, self.vectors), feedback], 2))
        # One token comes before the history, so that an empty one has something to attend to.
        tokens, empty = pad(rows, (0, 0, 1, 0)) + self.positions, pad(items < 0, (1, 0))
        last = self.layers(tokens, mask=self.later, src_key_padding_mask=empty)[:, -1]
        context = self.features(observation)[:, self.features.context]
        state: Tensor = self.head(torch.cat([last, context], 1))
        return state


def make_encoder(settings: NetworkSettings, problem: Problem) -> nn.Module:
    """Build the encoder that `settings.encoder` names. It returns (B, STATE) states."""
    return {"pooled": PooledEncoder, "transformer": TransformerEncoder}[settings.encoder](problem)
