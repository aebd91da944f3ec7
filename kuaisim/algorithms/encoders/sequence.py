"""The encoders that read the history in order."""

from abc import abstractmethod

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from kuaisim.algorithms.common.layers import mlp, transformer
from kuaisim.algorithms.encoders.base import STATE, Encoder
from kuaisim.envs.features import Features
from kuaisim.envs.observation import FEEDBACK, HISTORY, ITEMS
from kuaisim.simulator.catalogue import VECTOR_WIDTH


class SequenceEncoder(Encoder):
    """Embeds each row of the history, and joins a summary of them with the context features."""

    def setup(self) -> None:
        catalogue = self.problem.catalogue
        self.features = Features(catalogue, self.problem.slate_size)
        self.row = nn.Linear(VECTOR_WIDTH + len(catalogue.behaviours), STATE)
        self.setup_summary()
        context = self.features.width - self.features.context.start
        self.head = nn.Sequential(mlp(STATE + context, 128, STATE), nn.LayerNorm(STATE))

    def forward(self, observation: Tensor) -> Tensor:
        items = observation[:, ITEMS]
        feedback = embedding(observation[:, FEEDBACK], self.features.patterns)
        vectors = embedding(items + 1, self.features.items)[..., :VECTOR_WIDTH]
        rows = self.row(torch.cat([vectors, feedback], 2))
        context = self.features(observation)[:, self.features.context]
        state: Tensor = self.head(torch.cat([self.summary(rows, items < 0), context], 1))
        return state

    @abstractmethod
    def setup_summary(self) -> None: ...

    @abstractmethod
    def summary(self, rows: Tensor, empty: Tensor) -> Tensor:
        """Map (B, H, STATE) rows to (B, STATE). The (B, H) `empty` marks the padding."""


class TransformerEncoder(SequenceEncoder):
    """KuaiSim's encoder: a causal transformer on the history."""

    later: Tensor

    def setup_summary(self) -> None:
        self.positions = nn.Parameter(0.1 * torch.randn(1 + HISTORY, STATE))
        self.layers = transformer(STATE)
        later = torch.ones(1 + HISTORY, 1 + HISTORY, dtype=torch.bool).triu(1)
        self.register_buffer("later", later, persistent=False)

    def summary(self, rows: Tensor, empty: Tensor) -> Tensor:
        # One token comes before the history, so that an empty one has something to attend to.
        tokens, empty = pad(rows, (0, 0, 1, 0)) + self.positions, pad(empty, (1, 0))
        # Without `is_causal`, torch reads the mask to find out, and the host waits for a GPU.
        outputs: Tensor = self.layers(tokens, self.later, empty, is_causal=True)
        return outputs[:, -1]


class GRUEncoder(SequenceEncoder):
    """A GRU on the history, as in GRU4Rec (Hidasi et al., 2016). Padding is a row of zeros."""

    class Options(Encoder.Options):
        length: int = Field(HISTORY, ge=1, le=HISTORY)
        """How many of the last items it reads. Its time is proportional to this."""

    options: Options

    def setup_summary(self) -> None:
        self.gru = nn.GRU(STATE, STATE, batch_first=True)

    def summary(self, rows: Tensor, empty: Tensor) -> Tensor:
        last: Tensor = self.gru((rows * ~empty[..., None])[:, -self.options.length :])[1]
        return last[0]
