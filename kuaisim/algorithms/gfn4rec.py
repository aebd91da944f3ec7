"""GFN4Rec (Liu et al., 2023): a generative flow network that fills a slate slot by slot."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import pad

from kuaisim.algorithms.base import Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.common.layers import mlp
from kuaisim.algorithms.common.myopic import MyopicLearner
from kuaisim.algorithms.common.networks import adam, optimizer_step
from kuaisim.algorithms.common.softmax import ItemSoftmax
from kuaisim.algorithms.encoders import STATE, make_encoder
from kuaisim.algorithms.settings import ReplaySettings
from kuaisim.envs import rng
from kuaisim.simulator.catalogue import VECTOR_WIDTH


class GFN4RecSettings(ReplaySettings):
    batch_size: int = Field(128, ge=1, le=1_000_000)
    replay_size: int = Field(20_000, ge=1, le=10_000_000)
    lr: float = Field(2e-3, gt=0)
    """The networks' learning rate."""
    forward_bias: float = Field(1, ge=0)
    """The paper's b_f, which is added to each item's probability."""
    reward_bias: float = Field(0.1, gt=0)
    """The paper's b_r, which is added to the slate's reward."""
    flow_bias: float = 0.5
    """The paper's b_z, which is added to the log-flow."""
    acting: Literal["greedy", "sampled"] = "greedy"
    """How the trained policy fills a slot. Training always samples."""


class GFN4Rec(MyopicLearner):
    settings_type = GFN4RecSettings
    learning_only = ("log_flow",)

    settings: GFN4RecSettings

    def __init__(self, settings: GFN4RecSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder = make_encoder(settings, problem)
        self.scorer = ItemScorer(problem.catalogue, problem.indexed)
        self.with_slate = nn.Sequential(
            mlp(STATE + VECTOR_WIDTH + 1, 64, STATE), nn.LayerNorm(STATE)
        )
        self.log_flow = mlp(STATE, 64, 1)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {"all": adam([self], self.settings.lr)}

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        size = self.problem.slate_size
        noise = None
        if exploration is not None:
            noise = torch.rand(len(observation), 2 * size, generator=exploration.generator)
        elif self.settings.acting == "sampled":
            noise = rng.from_observation(observation, 2 * size)
        state = self.encoder(observation)
        chosen = observation[:, :0].long()
        queries = self._queries(state, chosen)
        softmax = ItemSoftmax.of(self.scorer, queries, observation, self.problem)
        for slot in range(size):
            if slot > 0:
                queries = self._queries(state, chosen)
            if noise is None:
                item = softmax.top(queries, 1, chosen)
            else:
                item = softmax.draw(queries, noise[:, slot::size, None], 1, chosen).items
            chosen = torch.cat([chosen, item], 1)
        return Decision(chosen, softmax.extras)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        settings = self.settings
        state = self.encoder(batch.observation)
        slates = batch.slate
        softmax = ItemSoftmax(self.scorer, batch.observation, self.problem, batch.extras)
        forward = torch.zeros_like(batch.reward)
        for slot in range(slates.shape[1]):
            queries = self._queries(state, slates[:, :slot])
            shown = (queries * self.scorer.items(slates[:, slot])).sum(1)
            rest = softmax.log_normaliser(queries, slates[:, : slot + 1])
            forward = forward + ((shown - rest).sigmoid() + settings.forward_bias + 1e-30).log()
        reward = (
            self.scaled_rewards(batch.feedback).mean(1) * self.problem.reward_weights.abs().sum()
        )
        log_flow = settings.flow_bias + self.log_flow(state)[:, 0]
        balance = log_flow + forward - (reward + settings.reward_bias).log()
        return {"loss": optimizer_step(self.optimizers["all"], balance.square().mean())}

    def _queries(self, state: Tensor, chosen: Tensor) -> Tensor:
        """Encode the state with the (B, t) items that the slates hold so far, and their number."""
        vectors = self.scorer.vectors[chosen].sum(1)
        slate = pad(vectors, (0, 1), value=chosen.shape[1]) / self.problem.slate_size
        return self.scorer.queries(self.with_slate(torch.cat([state, slate], 1)))
