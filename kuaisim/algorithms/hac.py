"""HAC (Liu et al., 2023): DDPG whose critic judges the slate that was shown."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import (
    binary_cross_entropy_with_logits,
    embedding,
    embedding_bag,
    mse_loss,
    normalize,
)

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.layers import mlp
from kuaisim.algorithms.common.networks import (
    Actor,
    Critic,
    TargetNetworks,
    adam,
    explore,
    optimizer_step,
)
from kuaisim.algorithms.ddpg import DDPGSettings
from kuaisim.algorithms.encoders import STATE, make_encoder
from kuaisim.envs.paper import without_history
from kuaisim.ranking.index import catalogue_ranker
from kuaisim.simulator.catalogue import VECTOR_WIDTH


class HACSettings(DDPGSettings):
    alignment: float = Field(0.1, ge=0)
    """The weight of the distance from a hyper-action to what is inferred from its slate."""
    supervision: float = Field(55.4, ge=0)
    """The weight of the cross-entropy between the shown items' scores and their rewards."""


class Inverse(nn.Module):
    """The paper's g, which maps each (B, K) slate to the hyper-action that would have chosen it."""

    vectors: Tensor

    def __init__(self, item_vectors: Tensor) -> None:
        super().__init__()
        self.layers = mlp(VECTOR_WIDTH, 64, VECTOR_WIDTH)
        self.register_buffer("vectors", item_vectors, persistent=False)

    def forward(self, slates: Tensor) -> Tensor:
        pooled = embedding_bag(slates, self.vectors, mode="mean")
        return normalize(pooled + self.layers(pooled))


class HAC(Algorithm):
    action_kind = "hyper"
    learns_from = "replay"
    tasks = ("session",)
    settings_type = HACSettings
    task_defaults: ClassVar = {
        "session": {"gamma": 0, "actor_lr": 2.94e-3, "critic_lr": 1.19e-3, "noise": 0.206}
    }
    learning_only = ("critic", "targets", "inverse", "calibration", "ranker")
    revision = 2

    settings: HACSettings

    def __init__(self, settings: HACSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        vectors = problem.catalogue.item_vectors
        self.encoder = make_encoder(settings, problem)
        self.actor = Actor(VECTOR_WIDTH)
        self.critic = Critic(VECTOR_WIDTH)
        self.inverse = Inverse(vectors)
        # A unit action's scores need a scale and a bias before they can be logits.
        self.calibration = nn.Linear(STATE, 2)
        self.ranker = catalogue_ranker(
            problem.catalogue, problem.indexed and problem.candidates is None
        )
        self.targets = TargetNetworks(
            settings.tau, encoder=self.encoder, actor=self.actor, critic=self.critic
        )

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {
            "actor": adam([self.actor, self.inverse, self.calibration], self.settings.actor_lr),
            "critic": adam([self.encoder, self.critic], self.settings.critic_lr),
        }

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        action = self.actor(self.encoder(observation))
        return Decision(explore(action, self.settings.noise, exploration))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        settings = self.settings
        targets = self.targets
        y = batch.reward
        if settings.gamma:
            next_state = targets["encoder"](batch.next_observation)
            y = y + batch.discount * targets["critic"](next_state, targets["actor"](next_state))

        state = self.encoder(batch.observation)
        value = self.critic(state, self.inverse(batch.slate).detach())
        critic_loss = optimizer_step(self.optimizers["critic"], mse_loss(value, y))

        state = state.detach()
        action = self.actor(state)
        actor_loss = -self.critic(state, action).mean()

        noisy = normalize(action + settings.noise * self.noise(action))
        # The inverse map must invert the ranking that the env uses.
        seen = batch.observation
        if not self.problem.skips_history:
            seen = without_history(seen)
        slates = self.ranker(
            noisy.detach(), seen, self.problem.slate_size, candidates=self.problem.candidates
        )
        alignment = (self.inverse(slates) - noisy).square().sum(1).mean()

        scores = (embedding(batch.slate, self.inverse.vectors) * action[:, None]).sum(2)
        log_scale, bias = self.calibration(state).chunk(2, 1)
        supervision = binary_cross_entropy_with_logits(
            scores * log_scale.exp() + bias, self.scaled_rewards(batch.feedback)
        )
        auxiliary = settings.alignment * alignment + settings.supervision * supervision
        optimizer_step(self.optimizers["actor"], actor_loss + auxiliary)

        if settings.gamma:
            targets.polyak_update()
        return {
            "critic_loss": critic_loss,
            "actor_loss": actor_loss,
            "alignment_loss": alignment,
            "supervision_loss": supervision,
        }
