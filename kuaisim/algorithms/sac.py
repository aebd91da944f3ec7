"""SAC (Haarnoja et al., 2018) with twin critics and a learned temperature, alpha."""

import math
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import huber_loss, normalize, softplus

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.layers import mlp
from kuaisim.algorithms.common.networks import Critic, TargetNetworks, adam, optimizer_step
from kuaisim.algorithms.common.optimizers import FusedAdam
from kuaisim.algorithms.encoders import STATE, make_encoder
from kuaisim.algorithms.settings import ReplaySettings


class SACSettings(ReplaySettings):
    """`gamma` applies at each request, in every task."""

    updates_per_step: float = Field(0.5, gt=0, le=100)
    actor_lr: float = Field(2.35e-4, gt=0)
    """The actor's learning rate."""
    critic_lr: float = Field(2.02e-3, gt=0)
    """The learning rate of the critics and of the state encoder, which only the critics train."""
    alpha_lr: float = Field(3e-3, gt=0)
    """The temperature's learning rate."""
    initial_alpha: float = Field(1e-3, gt=0)
    """The initial temperature, which is the weight of the entropy."""
    target_entropy: float = -0.62
    """The temperature is tuned to reach this entropy in each of the action's dimensions."""
    tau: float = Field(0.02, gt=0, le=1)
    """How far the targets move towards the networks in an update."""


class SAC(Algorithm):
    action_kind = "vector"
    learns_from = "replay"
    tasks = ("session", "retention")
    settings_type = SACSettings
    task_defaults: ClassVar = {
        "session": {"gamma": 0},
        "retention": {
            "gamma": 0.5,
            "batch_size": 1024,
            "updates_per_step": 0.25,
            "tau": 0.05,
            "initial_alpha": 3e-3,
            "target_entropy": 0.63,
            "replay_size": 300_000,
        },
    }
    reads_feedback = False
    one_discount = True
    learning_only = ("critics", "targets", "log_alpha")
    revision = 3

    settings: SACSettings

    def __init__(self, settings: SACSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        width = problem.action_width
        self.encoder = make_encoder(settings, problem)
        self.actor = mlp(STATE, 64, 2 * width)
        self.critics = nn.ModuleList(Critic(width) for _ in range(2))
        self.targets = TargetNetworks(settings.tau, encoder=self.encoder, critics=self.critics)
        self.log_alpha = nn.Parameter(torch.tensor([math.log(settings.initial_alpha)]))

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        settings = self.settings
        return {
            "critic": adam([self.encoder, self.critics], settings.critic_lr),
            "policy": adam([self.actor], settings.actor_lr),
            "alpha": FusedAdam([self.log_alpha], settings.alpha_lr),
        }

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        noise = torch.zeros(len(observation), self.problem.action_width)
        if exploration is not None:
            noise.normal_(generator=exploration.generator)
        return Decision(self.draw(self.encoder(observation), noise)[0])

    def draw(self, state: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return an action from the squashed Gaussian, and its log-probability."""
        mean, log_std = self.actor(state).chunk(2, 1)
        log_std = (log_std - 1).clamp(-5, 1)
        raw = mean + log_std.exp() * noise
        log_jacobian = 2 * (math.log(2) - raw - softplus(-2 * raw))
        log_prob = -(noise.square() + math.log(2 * math.pi)) / 2 - log_std - log_jacobian
        return raw.tanh(), log_prob.sum(1)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        alpha = self.log_alpha.detach().exp()
        y = batch.reward + batch.discount * self.next_value(batch, alpha)
        state = self.encoder(batch.observation)
        first, second = (huber_loss(q, y) for q in _values(self.critics, state, batch.action))

        # The actor steps first, so that the critics judge it before they change.
        action, log_prob = self.draw(state.detach(), self.noise(batch.action))
        q = torch.minimum(*_values(self.critics, state.detach(), action))
        policy_loss = optimizer_step(self.optimizers["policy"], (alpha * log_prob - q).mean())

        target_entropy = self.settings.target_entropy * self.problem.action_width
        alpha_loss = -(self.log_alpha * (log_prob.detach() + target_entropy)).mean()
        optimizer_step(self.optimizers["alpha"], alpha_loss)

        optimizer_step(self.optimizers["critic"], first + second)
        self.targets.polyak_update()
        return {"policy_loss": policy_loss, "qf_loss": first, "alpha_value": alpha}

    @torch.no_grad()
    def next_value(self, batch: Batch, alpha: Tensor) -> Tensor:
        """Return the next state's (R,) value: the target critics judge the current policy."""
        action, log_prob = self.draw(self.encoder(batch.next_observation), self.noise(batch.action))
        state = self.targets["encoder"](batch.next_observation)
        return torch.minimum(*_values(self.targets["critics"], state, action)) - alpha * log_prob


def _values(critics: nn.Module, state: Tensor, action: Tensor) -> list[Tensor]:
    """Only an action's direction decides the slate, so the critics see only that."""
    direction = normalize(action)
    return [critic(state, direction) for critic in critics.children()]
