"""The state encoders, which map (B, WIDTH) observations to (B, STATE) states."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from kuaisim.algorithms.common.layers import AttentionBlock, mlp, transformer
from kuaisim.algorithms.problem import Problem
from kuaisim.core.plugins.loading import Choice, Configurable, PluginKind
from kuaisim.envs.features import Features, TopicFeatures
from kuaisim.envs.plugins import checked
from kuaisim.simulator.catalogue import VECTOR_WIDTH
from kuaisim.simulator.observation import FEEDBACK, GAP, HISTORY, ITEMS, PADDING, WIDTH

STATE = 64
"""The width of an encoded observation."""


class Encoder(Configurable, nn.Module, ABC):
    """Turns observations into the states that an algorithm's networks take. It is a torch module.

    Give a subclass as an algorithm's setting `encoder`, which in a file is `package.module:Class`.
    Build its layers in `setup`, and define no `__init__`.

    Args:
        problem: The `Problem`, which it keeps as `self.problem`. The algorithm passes it.
        **options: The fields of its nested `Options` class, which it keeps as `self.options`.

    Example:
        ```python
        from kuaisim.extend import FEEDBACK, ITEMS, PADDING, STATE, Encoder, Problem, mlp


        class ClickedTags(Encoder):
            def setup(self):
                tags = self.problem.catalogue.item_attribute("tag").multi_hot.float()  # (N, V)
                self.register_buffer("tags", tags, persistent=False)
                self.layers = mlp(tags.shape[1], 128, STATE)

            def forward(self, observation):
                items = observation[:, ITEMS]  # (B, H)
                click = self.problem.catalogue.behaviours.primary_index
                clicked = (observation[:, FEEDBACK] >> click & 1) * (items != PADDING)
                return self.layers((self.tags[items] * clicked[..., None]).sum(1))


        env = kuaisim.make("session", "sims/kuairand", users=4)
        encoder = ClickedTags(Problem(env.simulator.catalogue, 6, "slate", env.reward_weights))
        assert encoder(env.reset()).shape == (4, STATE)
        ```
    """

    def __init__(self, problem: Problem | None = None, **options: Any) -> None:
        super().__init__()
        self.options = self.Options.parse(options, type(self).__name__)
        if problem is not None:
            self.problem = problem
            self.setup()

    def __call__(self, observation: Tensor) -> Tensor:
        """Leave out any columns of the session's earlier items, which only rankings read."""
        state: Tensor = super().__call__(observation[..., :WIDTH].contiguous())
        return state

    @abstractmethod
    def setup(self) -> None:
        """Build the layers. Keep any table in a buffer, so that it moves to a GPU with them."""

    @abstractmethod
    def forward(self, observation: Tensor) -> Tensor:
        """Map (B, WIDTH) observations to (B, STATE) floats."""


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
        catalogue = self.problem.catalogue
        size = self.problem.slate_size
        self.features = Features(catalogue, size)
        self.topics = TopicFeatures(catalogue, size, self.options.attribute)
        width = self.features.width + self.topics.width + 2 * self.topics.count + 2
        self.layers = nn.Sequential(mlp(width, 128, STATE), nn.LayerNorm(STATE))

    def forward(self, observation: Tensor) -> Tensor:
        topics = self.topics(observation)
        # A gap of 0 means a first session, and 1 a return on the next day. Each gets a flag.
        gap = observation[:, GAP, None] == torch.arange(2, device=observation.device)
        clicks = topics[..., TopicFeatures.SESSION_CLICKS]
        last_shown = topics[..., TopicFeatures.LAST_SHOWN]
        parts = [self.features(observation), topics.amax(1), clicks, last_shown, gap]
        state: Tensor = self.layers(torch.cat(parts, 1))
        return state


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
        tokens = pad(rows, (0, 0, 1, 0)) + self.positions
        empty = pad(empty, (1, 0))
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


class SASRecEncoder(Encoder):
    """SASRec's causal self-attention, with learned item embeddings, on items and their feedback.

    A last token holds the user's profile and progress, and its output is the state.
    """

    class Options(Encoder.Options):
        length: int = Field(HISTORY, ge=1, le=HISTORY)
        """How many of the last items it reads."""
        blocks: int = Field(2, ge=1, le=16)
        """The number of self-attention blocks."""
        width: int = Field(32, ge=1, le=1024)
        """The width of a token."""

    options: Options

    def setup(self) -> None:
        catalogue, width = self.problem.catalogue, self.options.width
        self.features = Features(catalogue, self.problem.slate_size)
        self.offsets = None
        if not self.problem.indexed:  # Otherwise the weights would grow with a huge catalogue.
            self.offsets = nn.Parameter(torch.zeros(1 + catalogue.n_items, VECTOR_WIDTH))
        self.row = nn.Linear(2 * VECTOR_WIDTH + len(catalogue.behaviours), width)
        self.context = nn.Linear(self.features.width - self.features.context.start, width)
        self.positions = nn.Parameter(0.02 * torch.randn(self.options.length, width))
        self.blocks = nn.ModuleList(AttentionBlock(width) for _ in range(self.options.blocks))
        self.head = nn.Sequential(nn.Linear(width, STATE), nn.LayerNorm(STATE))

    def forward(self, observation: Tensor) -> Tensor:
        features, recent = self.features, slice(-self.options.length, None)
        rows = observation[:, ITEMS][:, recent] + 1  # The history's padding becomes 0.
        feedback = embedding(observation[:, FEEDBACK][:, recent], features.patterns)
        vectors = embedding(rows, features.items)[..., :VECTOR_WIDTH]
        if self.offsets is not None:
            vectors = vectors + embedding(rows, self.offsets)
        # An item that was passed over says the opposite of one that was liked.
        primary = feedback[..., self.problem.catalogue.behaviours.primary_index, None]
        signed = vectors * (2 * (primary - embedding(rows, features.primary_rates)))
        history = self.row(torch.cat([vectors, signed, feedback], 2)) + self.positions
        context = self.context(features(observation)[:, features.context])
        tokens = torch.cat([history, context[:, None]], 1)
        is_present = pad(rows > 0, (0, 1), value=True)
        for number, block in enumerate(self.blocks, 1):
            tokens = block(tokens, is_present, only_last=number == len(self.blocks))
        state: Tensor = self.head(tokens[:, 0])
        return state


ENCODERS = PluginKind(
    "encoder",
    Encoder,
    {
        "pooled": PooledEncoder,
        "topics": TopicEncoder,
        "gru": GRUEncoder,
        "transformer": TransformerEncoder,
        "sasrec": SASRecEncoder,
    },
)


class HasEncoder(Protocol):
    """Stands for `NetworkSettings`, whose module imports this one."""

    @property
    def encoder(self) -> Choice: ...


def make_encoder(settings: HasEncoder, problem: Problem) -> Encoder:
    """Build the encoder that an algorithm's settings name.

    Args:
        settings: A `NetworkSettings`, whose `encoder` is the choice.
        problem: The algorithm's `Problem`.

    Returns:
        An `Encoder`, which maps (B, WIDTH) observations to (B, STATE) states.

    Example:
        ```python
        from kuaisim.extend import STATE, NetworkSettings, Problem, make_encoder

        env = kuaisim.make("session", "sims/kuairand", users=4)
        problem = Problem(env.simulator.catalogue, 6, "slate", env.reward_weights)
        encoder = make_encoder(NetworkSettings(encoder="gru"), problem)
        assert encoder(env.reset()).shape == (4, STATE)
        ```
    """
    encoder: Encoder = ENCODERS.build(settings.encoder, problem)
    return encoder


@torch.no_grad()
def check_encoder(settings: HasEncoder, problem: Problem) -> None:
    """Try the encoder on an empty history, a short one and a full one."""
    observation = torch.zeros(3, WIDTH, dtype=torch.int32)
    observation[:, ITEMS] = torch.arange(HISTORY) % problem.catalogue.n_items
    observation[0, ITEMS] = PADDING
    observation[1, ITEMS.start : ITEMS.stop - 1] = PADDING
    observation[2, FEEDBACK] = 1
    with torch.random.fork_rng([]):
        encoder = make_encoder(settings, problem)
        checked(encoder, "forward", encoder(observation), (len(observation), STATE))
