"""DDPG (Lillicrap et al., 2016) on hyper-actions."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import mse_loss, normalize

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem, ReplaySettings
from kuaisim.algorithms.batch import Batch
from kuaisim.algorithms.networks import PooledEncoder, Targets, adam, descend, mlp
from kuaisim.simulator.catalogue import VECTOR_WIDTH


class DDPGSettings(ReplaySettings):
    actor_lr: float = Field(3e-4, gt=0)
    critic_lr: float = Field(1e-3, gt=0)
    """Also of the state encoder, which only the critic trains."""
    tau: float = Field(0.01, gt=0, le=1)
    """How far the targets move towards the networks in an update."""
    noise: float = Field(0.2, ge=0)
    """The standard deviation of exploration, in each of the unit action's dimensions."""


class Actor(nn.Module):
    """Only a hyper-action's direction decides the slate, so this gives unit vectors."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = mlp(width, 64, VECTOR_WIDTH)

    def forward(self, state: Tensor) -> Tensor:
        return normalize(self.layers(state))


class Critic(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = mlp(width + VECTOR_WIDTH, 128, 64, 1)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        # Scaled so that the action's entries are as large as the state's.
        value: Tensor = self.layers(torch.cat([state, action * VECTOR_WIDTH**0.5], 1))
        return value[:, 0]


class DDPG(Algorithm):
    action_kind = "hyper"
    learns_from = "replay"
    tasks = ("session",)
    settings_type = DDPGSettings
    learning_only = ("critic", "targets")

    settings: DDPGSettings

    def __init__(self, settings: DDPGSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder = PooledEncoder(problem.catalogue)
        self.actor, self.critic = Actor(self.encoder.width), Critic(self.encoder.width)
        self.targets = Targets(
            settings.tau, encoder=self.encoder, actor=self.actor, critic=self.critic
        )

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {
            "actor": adam([self.actor], self.settings.actor_lr),
            "critic": adam([self.encoder, self.critic], self.settings.critic_lr),
        }

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        action = self.actor(self.encoder(observation))
        if exploration is not None:
            noise = torch.randn(action.shape, generator=exploration.generator)
            action = normalize(action + self.settings.noise * noise)
        return Decision(action.clamp(-1, 1))  # Rounding can put a unit vector's entry past 1.

    def update(self, batch: Batch) -> dict[str, float]:
        targets = self.targets
        next_state = targets["encoder"](batch.next_observation)
        next_value = targets["critic"](next_state, targets["actor"](next_state))
        y = batch.reward + batch.discount * next_value

        state = self.encoder(batch.observation)
        critic_loss = descend(
            self.optimizers["critic"], mse_loss(self.critic(state, batch.action), y)
        )

        state = state.detach()  # The actor must not move the critic's view of the state.
        actor_loss = descend(
            self.optimizers["actor"], -self.critic(state, self.actor(state)).mean()
        )

        targets.follow()
        return {"critic_loss": critic_loss, "actor_loss": actor_loss}
