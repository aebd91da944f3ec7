"""PPO (Schulman et al., 2017) with the clipped objective, and no KL penalty."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn.functional import normalize

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.layers import mlp
from kuaisim.algorithms.common.networks import Actor, adam, optimizer_step
from kuaisim.algorithms.encoders import STATE, make_encoder
from kuaisim.algorithms.settings import NetworkSettings


class ClippedSettings(NetworkSettings):
    # `slot_ppo` has these settings too.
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


class PPOSettings(ClippedSettings):
    """`gamma` applies at each request, in every task."""

    lr: float = Field(1.29e-3, gt=0)
    """The networks' learning rate."""
    noise: float = Field(0.243, gt=0)
    """The policy's standard deviation at the start, in each of the unit action's dimensions."""


class PPO(Algorithm):
    action_kind = "vector"
    learns_from = "steps"
    tasks = ("session", "retention")
    settings_type = PPOSettings
    task_defaults: ClassVar = {
        "session": {"gamma": 0},
        "retention": {
            "gamma": 0.7,
            "gae_lambda": 0.9,
            "steps_per_sync": 10,
            "lr": 2.91e-3,
            "noise": 0.366,
        },
    }
    reads_feedback = False
    one_discount = True
    learning_only = ("value",)

    settings: PPOSettings

    def __init__(self, settings: PPOSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder = make_encoder(settings, problem)
        self.actor = Actor(problem.action_width)
        log_std = torch.full((problem.action_width,), math.log(settings.noise))
        self.log_spread = nn.Parameter(log_std)  # Stored policies have it under this name.
        self.value = mlp(STATE, 64, 1)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {"all": adam([self], self.settings.lr)}

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        mean = self.actor(self.encoder(observation))
        draw = mean
        log_std = self.log_spread.expand_as(mean)
        if exploration is not None:
            draw = mean + log_std.exp() * torch.randn(mean.shape, generator=exploration.generator)
        extras = {"draw": draw, "mean": mean, "log_std": log_std}
        return Decision(normalize(draw).clamp(-1, 1), extras)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        """Take a step on each minibatch of each epoch, and report the last one's losses."""
        settings = self.settings
        draws = batch.extras["draw"]
        old_policy = _gaussian(batch.extras["mean"], batch.extras["log_std"])
        old_log_probs = old_policy.log_prob(draws).sum(1)
        with torch.no_grad():
            values = self.value(self.encoder(batch.observation))[:, 0]
            next_values = self.value(self.encoder(batch.next_observation))[:, 0]
        advantages = batch.advantages(values, next_values, settings.gae_lambda)
        returns = values + advantages
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)

        for rows in minibatches(settings, len(batch), self.generator):
            state = self.encoder(batch.observation[rows])
            policy = _gaussian(self.actor(state), self.log_spread)
            log_ratio = policy.log_prob(draws[rows]).sum(1) - old_log_probs[rows]
            policy_loss = clipped_loss(log_ratio, advantages[rows], settings.clip)
            value_loss = (self.value(state)[:, 0] - returns[rows]).square()
            entropy = policy.entropy().sum(1)
            loss = policy_loss + value_loss - settings.entropy * entropy
            optimizer_step(self.optimizers["all"], loss.mean())
        return {
            "policy_loss": policy_loss.mean(),
            "vf_loss": value_loss.mean(),
            "entropy": entropy.mean(),
        }


def clipped_loss(log_ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Return each row's loss under PPO's clipped objective."""
    ratios = log_ratios.exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


def minibatches(
    settings: ClippedSettings, size: int, generator: torch.Generator
) -> Iterator[Tensor]:
    """Yield row indices. Every learner takes as many steps, however few rows it has."""
    for _ in range(settings.epochs):
        order = torch.randperm(max(size, settings.minibatches), generator=generator)
        yield from (order % size).tensor_split(settings.minibatches)


def _gaussian(mean: Tensor, log_std: Tensor) -> Any:
    return Normal(mean, log_std.expand_as(mean).exp(), validate_args=False)
