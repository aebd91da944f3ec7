"""GFN4Retention (Liu et al., 2024): a generative flow network whose trajectory is a session."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.distributions import Normal
from torch.nn.functional import normalize

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.layers import mlp
from kuaisim.algorithms.common.networks import Actor, adam, optimizer_step
from kuaisim.algorithms.encoders import STATE, make_encoder
from kuaisim.algorithms.settings import ReplaySettings


class GFN4RetentionSettings(ReplaySettings):
    replay_size: int = Field(20_000, ge=1, le=10_000_000)
    actor_lr: float = Field(3e-4, gt=0)
    """The forward policy's learning rate."""
    flow_lr: float = Field(1e-3, gt=0)
    """The learning rate of the flow, the encoder and the backward probability."""
    noise: float = Field(0.4, gt=0)
    """The forward policy's standard deviation, in each of the unit action's dimensions."""
    alpha: float = Field(1, ge=0)
    """The weight of a request's L-reward in the flow."""
    offset: float = 0.1
    """The constant that is added inside each squared loss."""


class GFN4Retention(Algorithm):
    action_kind = "fusion"
    learns_from = "replay"
    tasks = ("retention",)
    settings_type = GFN4RetentionSettings
    learning_only = ("log_flow", "backward_probability")

    settings: GFN4RetentionSettings

    def __init__(self, settings: GFN4RetentionSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder = make_encoder(settings, problem)
        self.actor = Actor(problem.action_width)
        self.log_flow = mlp(STATE, 64, 1)
        self.backward_probability = mlp(STATE, 64, 1)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        flows = [self.encoder, self.log_flow, self.backward_probability]
        optimizer = adam(flows, self.settings.flow_lr)
        optimizer.add_param_group({"params": self.actor.parameters(), "lr": self.settings.actor_lr})
        return {"all": optimizer}

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        draw = self.actor(self.encoder(observation))
        if exploration is not None:
            draw += self.settings.noise * torch.randn(draw.shape, generator=exploration.generator)
        return Decision(normalize(draw).clamp(-1, 1), {"draw": draw})

    def update(self, batch: Batch) -> dict[str, Tensor]:
        settings = self.settings
        state = self.encoder(batch.observation)
        next_state = self.encoder(batch.next_observation)
        flow = self.log_flow(state)[:, 0]
        next_flow = self.log_flow(next_state)[:, 0]
        mean = self.actor(state)
        policy: Any = Normal(mean, torch.full_like(mean, settings.noise), validate_args=False)
        forward = policy.log_prob(batch.extras["draw"]).sum(1).exp()
        backward = self.backward_probability(next_state)[:, 0].sigmoid()

        inner = forward.log1p() - next_flow - backward.log1p()
        inner = inner - settings.alpha * batch.immediate_reward
        last = -(1 / batch.return_day.clamp_min(1)).log1p()
        balance = flow + last.where(batch.session_end, inner) + settings.offset
        return {"loss": optimizer_step(self.optimizers["all"], balance.square().mean())}
