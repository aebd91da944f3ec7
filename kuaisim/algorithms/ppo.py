"""The networks and the columns for RLlib's PPO learner (Schulman et al., 2017)."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn.functional import normalize

from kuaisim.algorithms.base import Decision, Exploration, NetworkSettings, Problem, StockAlgorithm
from kuaisim.algorithms.common.batch import Batch, Columns, take
from kuaisim.algorithms.common.encoders import make_encoder
from kuaisim.algorithms.common.networks import STATE, Actor, adam, mlp


class PPOSettings(NetworkSettings):
    """`gamma` is for each request, in every task."""

    lr: float = Field(3.38e-4, gt=0)
    epochs: int = Field(2, ge=1, le=100)
    minibatches: int = Field(4, ge=1, le=1000)
    """In an epoch."""
    gae_lambda: float = Field(0.5, ge=0, le=1)
    clip: float = Field(0.2, gt=0)
    entropy: float = Field(0, ge=0)
    """The weight of the entropy bonus."""
    noise: float = Field(0.205, gt=0)
    """The policy's standard deviation at the start, in each of the unit action's dimensions."""


class PPO(StockAlgorithm):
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
    learning_only = ("value",)

    settings: PPOSettings

    def __init__(self, settings: PPOSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder, self.actor = make_encoder(settings, problem), Actor(problem.action_width)
        self.log_spread = nn.Parameter(
            torch.full((problem.action_width,), math.log(settings.noise))
        )
        self.value = mlp(STATE, 64, 1)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {"all": adam([self], self.settings.lr)}

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        law = self._law(self.encoder(observation))
        draw = law.chunk(2, 1)[0]
        if exploration is not None:
            noise = torch.randn(draw.shape, generator=exploration.generator)
            draw = draw + self.log_spread.exp() * noise
        return Decision(normalize(draw).clamp(-1, 1), {"draw": draw, "law": law})

    @classmethod
    def learner_config(cls, settings: PPOSettings, problem: Problem) -> dict[str, Any]:
        """Without the KL penalty, whose coefficient RLlib's checkpoints would lose."""
        return {
            "clip_param": settings.clip,
            "entropy_coeff": settings.entropy,
            "lambda_": settings.gae_lambda,
            "use_kl_loss": False,
            "use_critic": True,
            "vf_loss_coeff": 1.0,
            "vf_clip_param": math.inf,
        }

    def minibatches(self, batch: Batch) -> Iterator[Columns]:
        settings, law, draw = self.settings, batch.extras["law"], batch.extras["draw"]
        with torch.no_grad():
            value, next_value = (
                self.value(self.encoder(seen))[:, 0]
                for seen in (batch.observation, batch.next_observation)
            )
        advantages = batch.advantages(value, next_value, settings.gae_lambda)
        mean, log_spread = law.chunk(2, 1)
        columns = {
            "obs": batch.observation,
            "actions": draw,
            "action_logp": Normal(mean, log_spread.exp()).log_prob(draw).sum(1),
            "action_dist_inputs": law,
            "advantages": (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8),
            "value_targets": value + advantages,
        }
        for _ in range(settings.epochs):
            # Every learner takes the same number of steps, however few rows it has.
            order = torch.randperm(max(len(batch), settings.minibatches), generator=self.generator)
            for rows in (order.to(draw.device) % len(batch)).tensor_split(settings.minibatches):
                yield take(columns, rows)

    def outputs(self, columns: Columns) -> Columns:
        state = self.encoder(columns["obs"])
        return {"action_dist_inputs": self._law(state), "embeddings": state}

    def _law(self, state: Tensor) -> Tensor:
        """The Gaussian's means, then the logarithms of its standard deviations."""
        return torch.cat([self.actor(state), self.log_spread.expand(len(state), -1)], 1)
