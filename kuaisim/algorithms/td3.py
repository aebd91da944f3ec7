"""TD3 (Fujimoto et al., 2018) on hyper-actions or fusion weights."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import mse_loss, normalize

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.networks import (
    Actor,
    Counter,
    Critic,
    TargetNetworks,
    adam,
    explore,
    optimizer_step,
)
from kuaisim.algorithms.ddpg import DDPGSettings
from kuaisim.algorithms.encoders import make_encoder


class TD3Settings(DDPGSettings):
    target_noise: float = Field(0.05, ge=0)
    """The standard deviation of a target action's noise, which is clipped at 2.5 times this."""
    policy_delay: int = Field(2, ge=1)
    """The actor and the targets move once in this many updates."""


class TD3(Algorithm):
    action_kind = "vector"
    learns_from = "replay"
    tasks = ("session", "retention")
    settings_type = TD3Settings
    task_defaults: ClassVar = {
        "session": {
            "gamma": 0,
            "actor_lr": 9.28e-4,
            "critic_lr": 1.12e-3,
            "noise": 0.236,
            "replay_size": 400_000,
        },
        "retention": {
            "gamma": 0.7,
            "actor_lr": 9.28e-4,
            "critic_lr": 1.12e-3,
            "noise": 0.718,
            "tau": 0.05,
            "policy_delay": 4,
            "replay_size": 300_000,
        },
    }
    reads_feedback = False
    learning_only = ("critics", "targets", "updates")

    settings: TD3Settings

    def __init__(self, settings: TD3Settings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder = make_encoder(settings, problem)
        self.actor = Actor(problem.action_width)
        self.critics = nn.ModuleList(Critic(problem.action_width) for _ in range(2))
        self.targets = TargetNetworks(
            settings.tau, encoder=self.encoder, actor=self.actor, critics=self.critics
        )
        self.updates = Counter()

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {
            "actor": adam([self.actor], self.settings.actor_lr),
            "critic": adam([self.encoder, self.critics], self.settings.critic_lr),
        }

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        action = self.actor(self.encoder(observation))
        return Decision(explore(action, self.settings.noise, exploration))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        settings = self.settings
        targets = self.targets
        y = batch.reward
        # Inside a session of the retention task, the discount is 1 whatever gamma is.
        if settings.gamma or self.problem.action == "fusion":
            next_state = targets["encoder"](batch.next_observation)
            noise = settings.target_noise * self.noise(batch.action).clamp(-2.5, 2.5)
            next_action = normalize(targets["actor"](next_state) + noise)
            values = [critic(next_state, next_action) for critic in targets["critics"].children()]
            y = y + batch.discount * torch.minimum(*values)

        state = self.encoder(batch.observation)
        first, second = (mse_loss(critic(state, batch.action), y) for critic in self.critics)
        losses = {"critic_loss": optimizer_step(self.optimizers["critic"], first + second)}

        if self.updates.next() % settings.policy_delay == 0:
            state = state.detach()
            value = self.critics[0](state, self.actor(state))
            losses["actor_loss"] = optimizer_step(self.optimizers["actor"], -value.mean())
            targets.polyak_update()
        return losses
