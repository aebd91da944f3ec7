"""The interface of a state encoder."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from kuaisim.algorithms.problem import Problem
from kuaisim.core.plugin_choices import Configurable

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

    @abstractmethod
    def setup(self) -> None:
        """Build the layers. Keep any table in a buffer, so that it moves to a GPU with them."""

    @abstractmethod
    def forward(self, observation: Tensor) -> Tensor:
        """Map (B, WIDTH) observations to (B, STATE) floats."""
