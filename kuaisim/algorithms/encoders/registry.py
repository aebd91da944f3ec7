"""The built-in encoders by name, and how an algorithm gets the chosen one."""

from typing import Protocol

import torch

from kuaisim.algorithms.encoders.base import STATE, Encoder
from kuaisim.algorithms.encoders.pooled import PooledEncoder, TopicEncoder
from kuaisim.algorithms.encoders.sequence import GRUEncoder, TransformerEncoder
from kuaisim.algorithms.problem import Problem
from kuaisim.core.plugin_choices import Choice, PluginKind
from kuaisim.envs.observation import FEEDBACK, HISTORY, ITEMS, PADDING, WIDTH
from kuaisim.envs.plugins import checked

ENCODERS = PluginKind(
    "encoder",
    Encoder,
    {
        "pooled": PooledEncoder,
        "topics": TopicEncoder,
        "gru": GRUEncoder,
        "transformer": TransformerEncoder,
    },
)


class HasEncoder(Protocol):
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
    observation[0, ITEMS] = observation[1, ITEMS.start : ITEMS.stop - 1] = PADDING
    observation[2, FEEDBACK] = 1
    with torch.random.fork_rng([]):
        encoder = make_encoder(settings, problem)
        checked(encoder, "forward", encoder(observation), (len(observation), STATE))
