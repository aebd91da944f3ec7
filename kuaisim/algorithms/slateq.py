"""SlateQ (Ie et al., 2019), adapted to users who may click several of a slate's items."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import mse_loss

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem, ReplaySettings
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.common.networks import TargetNetworks, adam, optimizer_step
from kuaisim.algorithms.encoders.registry import make_encoder


class SlateQSettings(ReplaySettings):
    lr: float = Field(1e-3, gt=0)
    tau: float = Field(0.02, gt=0, le=1)
    """How far the targets move towards the networks in an update."""
    noise: float = Field(0.05, ge=0)
    """The standard deviation of exploration, on each item's value."""


class SlateQ(Algorithm):
    """The value of a slate is the mean of its items' values q(s, i), so the best is the top K."""

    action_kind = "slate"
    learns_from = "replay"
    tasks = ("session",)
    settings_type = SlateQSettings
    task_defaults: ClassVar = {"session": {"gamma": 0}}
    learning_only = ("targets",)

    settings: SlateQSettings

    def __init__(self, settings: SlateQSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder, self.q = (
            make_encoder(settings, problem),
            ItemScorer(problem.catalogue, problem.indexed),
        )
        self.targets = TargetNetworks(settings.tau, encoder=self.encoder, q=self.q)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {"all": adam([self.encoder, self.q], self.settings.lr)}

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        generator = exploration.generator if exploration else None
        return Decision(self._best(observation, generator))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        y = batch.feedback @ self.problem.reward_weights.to(batch.reward.device)
        # The slate's reward is its items' mean, unless a task adds to it.
        y += (batch.reward - y.mean(1))[:, None]
        if self.settings.gamma:
            with torch.no_grad():  # As in double DQN, the targets value what the networks choose.
                best = self._best(batch.next_observation)
                next_state = self.targets["encoder"](batch.next_observation)
                y += (batch.discount * self.targets["q"](next_state, best).mean(1))[:, None]
        values = self.q(self.encoder(batch.observation), batch.slate)
        loss = optimizer_step(self.optimizers["all"], mse_loss(values, y))
        if self.settings.gamma:
            self.targets.polyak_update()
        return {"loss": loss, "value": values.mean()}

    def _best(self, observation: Tensor, generator: torch.Generator | None = None) -> Tensor:
        queries = self.q.queries(self.encoder(observation))
        size, candidates = self.problem.slate_size, self.problem.candidates
        return self.q.best(queries, observation, size, candidates, self.settings.noise, generator)[
            0
        ]
