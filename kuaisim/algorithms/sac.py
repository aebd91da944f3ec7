"""The networks and the columns for RLlib's SAC learner (Haarnoja et al., 2018)."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

from kuaisim.algorithms.base import Decision, Exploration, Problem, ReplaySettings, StockAlgorithm
from kuaisim.algorithms.common.batch import Batch, Columns
from kuaisim.algorithms.common.encoders import make_encoder
from kuaisim.algorithms.common.networks import STATE, Critic, TargetNetworks, adam, mlp


class SACSettings(ReplaySettings):
    """`gamma` is for each request, in every task."""

    updates_per_step: float = Field(0.5, gt=0, le=100)
    actor_lr: float = Field(3.44e-4, gt=0)
    critic_lr: float = Field(6.69e-4, gt=0)
    """Also of the state encoder, which only the critics train."""
    alpha_lr: float = Field(3e-3, gt=0)
    initial_alpha: float = Field(1e-3, gt=0)
    """The weight of the entropy at the start."""
    target_entropy: float = -2.46
    """For each of the action's dimensions. The weight is steered towards it."""
    tau: float = Field(0.02, gt=0, le=1)


class SAC(StockAlgorithm):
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
            "actor_lr": 2.35e-4,
            "critic_lr": 2.02e-3,
            "initial_alpha": 3e-3,
            "target_entropy": 0.63,
            "replay_size": 300_000,
        },
    }
    learning_only = ("critics", "targets", "log_alpha")
    revision = 2

    settings: SACSettings

    def __init__(self, settings: SACSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        width = problem.action_width
        self.encoder, self.actor = make_encoder(settings, problem), mlp(STATE, 64, 2 * width)
        self.critics = nn.ModuleList(Critic(width) for _ in range(2))
        self.targets = TargetNetworks(settings.tau, encoder=self.encoder, critics=self.critics)
        self.log_alpha = nn.Parameter(torch.tensor([math.log(settings.initial_alpha)]))

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """RLlib finds each loss by its optimizer's name. Both critics' reach the encoder."""
        settings = self.settings
        return {
            "qf": adam([self.encoder, self.critics[0]], settings.critic_lr),
            "qf_twin": adam([self.critics[1]], settings.critic_lr),
            "policy": adam([self.actor], settings.actor_lr),
            "alpha": torch.optim.Adam([self.log_alpha], settings.alpha_lr, fused=True),
        }

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        noise = torch.zeros(len(observation), self.problem.action_width)
        if exploration is not None:
            noise.normal_(generator=exploration.generator)
        return Decision(self.draw(self.encoder(observation), noise)[0])

    def draw(self, state: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A squashed Gaussian's action, and its log-density."""
        mean, log_spread = self.actor(state).chunk(2, 1)
        log_spread = (log_spread - 1).clamp(-5, 1)
        raw = mean + log_spread.exp() * noise
        log_slope = 2 * (math.log(2) - raw - softplus(-2 * raw))
        log_density = -(noise.square() + math.log(2 * math.pi)) / 2 - log_spread - log_slope
        return raw.tanh(), log_density.sum(1)

    @classmethod
    def learner_config(cls, settings: SACSettings, problem: Problem) -> dict[str, Any]:
        return {
            "twin_q": True,
            "initial_alpha": settings.initial_alpha,
            "target_entropy": float(settings.target_entropy * problem.action_width),
            "target_network_update_freq": 0,
        }

    def minibatches(self, batch: Batch) -> Iterator[Columns]:
        yield {
            "obs": batch.observation,
            "new_obs": batch.next_observation,
            "actions": batch.action,
            "rewards": batch.reward,
            "terminateds": batch.terminated,
            "n_step": torch.ones_like(batch.reward),
            "weights": torch.ones_like(batch.reward),
        }
        self.targets.polyak_update()

    def outputs(self, columns: Columns) -> Columns:
        taken, targets = columns["actions"], self.targets
        state, target_state = self.encoder(columns["obs"]), targets["encoder"](columns["new_obs"])
        first, second = _values(self.critics, state, taken)
        with torch.no_grad():  # The next action is the present policy's, so it uses that encoder.
            next_state = self.encoder(columns["new_obs"])
            next_action, next_log_density = self.draw(next_state, self.noise(taken))

        action, log_density = self.draw(state.detach(), self.noise(taken))
        self.critics.requires_grad_(False)  # RLlib runs every loss backward before any step.
        value = torch.minimum(*_values(self.critics, state.detach(), action))
        self.critics.requires_grad_(True)
        return {
            "qf_preds": first,
            "qf_twin_preds": second,
            "q_curr": value,
            "logp_resampled": log_density,
            "q_target_next": torch.minimum(*_values(targets["critics"], target_state, next_action)),
            "logp_next_resampled": next_log_density,
        }


def _values(critics: nn.Module, state: Tensor, action: Tensor) -> list[Tensor]:
    """Only an action's direction decides the slate, so the critics see only that."""
    direction = normalize(action)
    return [critic(state, direction) for critic in critics.children()]
