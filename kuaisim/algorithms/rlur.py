"""RLUR (Cai et al., 2023): fusion weights for retention, helped by the immediate feedback."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    embedding_bag,
    mse_loss,
    normalize,
    pad,
)

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.layers import mlp
from kuaisim.algorithms.common.networks import (
    Actor,
    Counter,
    Critic,
    TargetNetworks,
    adam,
    optimizer_step,
)
from kuaisim.algorithms.encoders import make_encoder
from kuaisim.algorithms.td3 import TD3Settings
from kuaisim.envs.features import Features
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.observation import USER
from kuaisim.simulator.returns import CHURN


class RLURSettings(TD3Settings):
    gamma: float = Field(0.95, ge=0, le=1)
    """The discount from one session to the next."""
    updates_per_step: float = Field(0.5, gt=0, le=100)
    noise: float = Field(0.511, gt=0)
    immediate_gamma: float = Field(0.5, ge=0, le=1)
    """The immediate critic's discount, from one request of a session to the next."""
    retention_weight: float = Field(1, ge=0)
    """The paper's lambda_T: the weight of the retention critic in the actors' loss."""
    immediate_weight: float = Field(1, ge=0)
    """The paper's lambda_I: the weight of the immediate critic."""
    novelty: float = Field(0.1, ge=0)
    """The weight of the random-network-distillation bonus in the immediate reward."""
    beta: float = Field(0.6, gt=0, lt=1)
    """T_beta is the first day that this share of the return days come before."""
    alpha: float = Field(3, gt=0)
    """The largest normalised return time."""
    regulariser: float = Field(1, ge=0)
    """A sample weighs (its density now / its density when drawn) to this power, and at most 1."""


class Actors(nn.Module):
    """One actor serves the users with more active days than the median, and one the others."""

    active: Tensor

    def __init__(self, catalogue: Catalogue, action_width: int) -> None:
        super().__init__()
        self.high = Actor(action_width)
        self.low = Actor(action_width)
        sessions = catalogue.user_sessions
        # The last row is for a user who is not in the catalogue.
        self.register_buffer("active", pad(sessions > sessions.median(), (0, 1)), persistent=False)

    def forward(self, state: Tensor, observation: Tensor) -> Tensor:
        active = self.active[observation[:, USER], None]
        return torch.where(active, self.high(state), self.low(state))


class ReturnTimes(nn.Module):
    """Judges a return day against what is usual for its user.

    T' sees only the profile and the logged activity. If it saw what the policy had done, it would
    expect an early return after a good session, and cancel the reward for it.
    """

    codes: Tensor
    sessions: Tensor

    def __init__(self, catalogue: Catalogue, beta: float, alpha: float) -> None:
        super().__init__()
        self._beta = beta
        self._alpha = alpha
        self.day_logits = nn.Parameter(torch.zeros(CHURN))
        self.profile = nn.Parameter(torch.zeros(len(catalogue.user_attributes.names) + 1, 1))
        self.activity = nn.Parameter(torch.zeros(2))
        self.register_buffer("codes", catalogue.user_attributes.codes, persistent=False)
        self.register_buffer("sessions", catalogue.user_sessions.log1p(), persistent=False)

    def forward(self, users: Tensor, days: Tensor) -> tuple[Tensor, Tensor]:
        """Return (R,) rewards in [0, 1] and the loss for T_beta and T'. Day 0 means no return."""
        threshold = 2 + (self.day_logits.softmax(0).cumsum(0) < self._beta).sum()
        logits = embedding_bag(self.codes[users], self.profile, mode="mean")[:, 0]
        logits = logits + self.activity[0] + self.activity[1] * self.sessions[users]
        ended = (days > 0).float()
        early = (days < threshold).float()
        losses = binary_cross_entropy_with_logits(logits, early, reduction="none")
        losses += cross_entropy(
            self.day_logits.expand(len(days), -1), (days - 1).clamp_min(0), reduction="none"
        )
        normalised = days / ((-logits.detach()).sigmoid() * threshold)
        rewards = 1 - normalised.clamp_max(self._alpha) / self._alpha
        return rewards * ended * (days < CHURN), (losses * ended).mean()


class Novelty(nn.Module):
    """Random network distillation: the error in predicting a fixed random network's output."""

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.features = Features(problem.catalogue, problem.slate_size)
        width = self.features.context.start
        self.fixed = mlp(width, 32, 16).requires_grad_(False)
        self.predictor = mlp(width, 32, 16)

    def forward(self, observation: Tensor) -> Tensor:
        history = self.features(observation)[:, : self.features.context.start]
        errors: Tensor = (self.predictor(history) - self.fixed(history)).square().mean(1)
        return errors


class RLUR(Algorithm):
    action_kind = "fusion"
    learns_from = "replay"
    tasks = ("retention",)
    settings_type = RLURSettings
    task_defaults: ClassVar = {"retention": {"actor_lr": 2.19e-4, "critic_lr": 5.32e-4}}
    learning_only = ("critics", "targets", "return_times", "novelty", "updates")
    revision = 2

    settings: RLURSettings

    def __init__(self, settings: RLURSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder = make_encoder(settings, problem)
        self.actors = Actors(problem.catalogue, problem.action_width)
        # Two critics estimate retention, as in TD3, and the third the immediate reward.
        self.critics = nn.ModuleList(Critic(problem.action_width) for _ in range(3))
        self.targets = TargetNetworks(
            settings.tau, encoder=self.encoder, actors=self.actors, critics=self.critics
        )
        self.return_times = ReturnTimes(problem.catalogue, settings.beta, settings.alpha)
        self.novelty = Novelty(problem)
        self.updates = Counter()

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        networks = [self.encoder, self.critics, self.novelty.predictor]
        critic = adam(networks, self.settings.critic_lr)
        # These few parameters learn fast, as the retention reward means nothing until they fit.
        critic.add_param_group({"params": list(self.return_times.parameters()), "lr": 0.02})
        return {"actor": adam([self.actors], self.settings.actor_lr), "critic": critic}

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        mean = self.actors(self.encoder(observation), observation)
        if exploration is None:
            return Decision(mean.clamp(-1, 1), {"mean": mean, "draw": mean})
        draw = mean + self.settings.noise * torch.randn(mean.shape, generator=exploration.generator)
        return Decision(normalize(draw).clamp(-1, 1), {"mean": mean, "draw": draw})

    def update(self, batch: Batch) -> dict[str, Tensor]:
        settings = self.settings
        targets = self.targets
        retention, return_loss = self.return_times(batch.observation[:, USER], batch.return_day)
        novelty = self.novelty(batch.next_observation)
        immediate = batch.immediate_reward + settings.novelty * novelty.detach()

        next_state = targets["encoder"](batch.next_observation)
        noise = settings.target_noise * self.noise(batch.action).clamp(-2.5, 2.5)
        next_action = normalize(targets["actors"](next_state, batch.next_observation) + noise)
        next_q = [critic(next_state, next_action) for critic in targets["critics"].children()]
        y_retention = retention + batch.discount * torch.minimum(next_q[0], next_q[1])
        y_immediate = immediate + settings.immediate_gamma * ~batch.session_end * next_q[2]

        state = self.encoder(batch.observation)
        values = [critic(state, batch.action) for critic in self.critics]
        losses = {
            "retention_loss": mse_loss(values[0], y_retention) + mse_loss(values[1], y_retention),
            "immediate_loss": mse_loss(values[2], y_immediate),
            "novelty_loss": novelty.mean(),
            "return_time_loss": return_loss,
        }
        optimizer_step(self.optimizers["critic"], torch.stack(list(losses.values())).sum())

        if self.updates.next() % settings.policy_delay == 0:
            state = state.detach()
            action = self.actors(state, batch.observation)
            value = settings.retention_weight * self.critics[0](state, action)
            value += settings.immediate_weight * self.critics[2](state, action)
            losses["actor_loss"] = -(self.sample_weights(action.detach(), batch) * value).mean()
            optimizer_step(self.optimizers["actor"], losses["actor_loss"])
            targets.polyak_update()
        return losses

    def sample_weights(self, mean: Tensor, batch: Batch) -> Tensor:
        """Return the soft regulariser's (R,) weights, low where the policy has left the action.

        The densities are those of the Gaussian draw. The normalised action is not Gaussian.
        """
        draw = batch.extras["draw"]
        distance_now = (draw - mean).square().sum(1)
        distance_when_drawn = (draw - batch.extras["mean"]).square().sum(1)
        log_ratio = (distance_now - distance_when_drawn) / (2 * self.settings.noise**2)
        return (-self.settings.regulariser * log_ratio.relu()).exp()
