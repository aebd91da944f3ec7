"""The interface of a state encoder."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from kuaisim.algorithms.problem import Problem
from kuaisim.core.plugin_choices import Configurable

STATE = 64
"""The width of an encoded observation."""


class Encoder(Configurable, nn.Module, ABC):
    """Turns observations into the states that an algorithm's networks take.

    Name a subclass in an algorithm's setting `encoder`. It can read `self.problem` and its own
    `self.options`. See examples/encoder.py.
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
