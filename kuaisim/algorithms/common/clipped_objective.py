"""The parts of PPO that do not depend on the kind of policy."""

from collections.abc import Iterator

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.algorithms.settings import NetworkSettings


class ClippedSettings(NetworkSettings):
    epochs: int = Field(2, ge=1, le=100)
    """The number of passes over each batch."""
    minibatches: int = Field(4, ge=1, le=1000)
    """The number of minibatches in an epoch."""
    gae_lambda: float = Field(0.5, ge=0, le=1)
    """The lambda of generalised advantage estimation."""
    clip: float = Field(0.2, gt=0)
    """The probability ratio is clipped to within this distance of 1."""
    entropy: float = Field(0, ge=0)
    """The weight of the entropy bonus."""


def clipped_loss(log_ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    ratios = log_ratios.exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


def minibatches(
    settings: ClippedSettings, size: int, generator: torch.Generator
) -> Iterator[Tensor]:
    """Yield row indices. Every learner takes as many steps, however few rows it has."""
    for _ in range(settings.epochs):
        order = torch.randperm(max(size, settings.minibatches), generator=generator)
        yield from (order % size).tensor_split(settings.minibatches)
