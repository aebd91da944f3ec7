"""DDPG (Lillicrap et al., 2016) on hyper-actions."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import mse_loss

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.networks import (
    Actor,
    Critic,
    TargetNetworks,
    adam,
    explore,
    optimizer_step,
)
from kuaisim.algorithms.encoders import make_encoder
from kuaisim.algorithms.settings import ReplaySettings
from kuaisim.simulator.catalogue import VECTOR_WIDTH


class DDPGSettings(ReplaySettings):
    actor_lr: float = Field(2e-3, gt=0)
    """The actor's learning rate."""
    critic_lr: float = Field(3e-3, gt=0)
    """The learning rate of the critic and of the state encoder, which only the critic trains."""
    tau: float = Field(0.01, gt=0, le=1)
    """How far the targets move towards the networks in an update."""
    noise: float = Field(0.156, ge=0)
    """The standard deviation of exploration, in each of the unit action's dimensions."""


class DDPG(Algorithm):
    action_kind = "hyper"
    learns_from = "replay"
    tasks = ("session",)
    settings_type = DDPGSettings
    task_defaults: ClassVar = {
        "session": {
            "gamma": 0,
            "users": 512,
            "steps_per_sync": 2,
            "batch_size": 512,
            "replay_size": 400_000,
        }
    }
    reads_feedback = False
    learning_only = ("critic", "targets")

    settings: DDPGSettings

    def __init__(self, settings: DDPGSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder = make_encoder(settings, problem)
        self.actor = Actor(VECTOR_WIDTH)
        self.critic = Critic(VECTOR_WIDTH)
        self.targets = TargetNetworks(
            settings.tau, encoder=self.encoder, actor=self.actor, critic=self.critic
        )

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {
            "actor": adam([self.actor], self.settings.actor_lr),
            "critic": adam([self.encoder, self.critic], self.settings.critic_lr),
        }

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        action = self.actor(self.encoder(observation))
        return Decision(explore(action, self.settings.noise, exploration))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        targets = self.targets
        y = batch.reward
        if self.settings.gamma:
            next_state = targets["encoder"](batch.next_observation)
            y = y + batch.discount * targets["critic"](next_state, targets["actor"](next_state))

        state = self.encoder(batch.observation)
        value = self.critic(state, batch.action)
        critic_loss = optimizer_step(self.optimizers["critic"], mse_loss(value, y))

        state = state.detach()  # The actor's loss must not train the encoder.
        value = self.critic(state, self.actor(state))
        actor_loss = optimizer_step(self.optimizers["actor"], -value.mean())

        if self.settings.gamma:
            targets.polyak_update()
        return {"critic_loss": critic_loss, "actor_loss": actor_loss}
