"""The cross-entropy method: one Gaussian over the fusion weights, the same for every user."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import normalize

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.networks import optimizer_step
from kuaisim.algorithms.settings import AlgorithmSettings
from kuaisim.envs import rng


class CEMSettings(AlgorithmSettings):
    gamma: float = Field(1, ge=0, le=1)
    """The discount between sessions, in the return by which a draw is ranked."""
    batch_size: int = Field(30_000, ge=1, le=1_000_000)
    """The user-steps of whole episodes that make a generation."""
    population: int = Field(20, ge=2, le=10_000)
    """The number of draws in a generation."""
    elite: float = Field(0.2, gt=0, le=1)
    """The share of the draws that is kept."""
    step_size: float = Field(0.289, gt=0, le=1)
    """How far the mean and the variance move towards those of the kept draws."""
    least_spread: float = Field(0.184, ge=0)
    """The floor of each weight's standard deviation, which starts at 1."""


class CEM(Algorithm):
    action_kind = "fusion"
    learns_from = "episodes"
    tasks = ("retention",)
    settings_type = CEMSettings
    reads_feedback = False
    needs_whole_batch = True  # The elites of each shard are not those of the generation.
    revision = 2

    settings: CEMSettings
    generation: Tensor

    def __init__(self, settings: CEMSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.mean = nn.Parameter(torch.zeros(problem.action_width))
        self.variance = nn.Parameter(torch.ones(problem.action_width))
        # The counter starts at a random value, so that each seed has different draws.
        self.register_buffer("generation", torch.randint(2**30, ()))

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {"all": torch.optim.SGD(self.parameters(), self.settings.step_size)}

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        if exploration is None:
            return Decision(_direction(self.mean.expand(len(observation), -1)))
        population = self.settings.population
        state = exploration.state
        members = torch.randint(population, (len(observation),), generator=exploration.generator)
        # The draws depend only on the generation, so that all runners try the same ones.
        keys = rng.episode_keys(0, self.generation * population + members)
        noise = torch.special.ndtri(rng.uniform(keys, rng.Purpose.POLICY, len(self.mean)))
        new = self.mean + self.variance.clamp_min(self.settings.least_spread**2).sqrt() * noise
        state["draw"] = new.where(exploration.starting[:, None], state.get("draw", new))
        return Decision(_direction(state["draw"]), {"draw": state["draw"]})

    def update(self, batch: Batch) -> dict[str, Tensor]:
        totals = batch.sums_ahead(batch.reward, batch.discount)[batch.first]
        draws, members = batch.extras["draw"][batch.first].unique(dim=0, return_inverse=True)
        # Scores are shrunk towards the mean. Otherwise a draw left over from the last generation,
        # which has few episodes, would often win through noise.
        scores = torch.zeros_like(draws[:, 0]).index_add_(0, members, totals - totals.mean())
        scores /= members.bincount() + len(totals) / self.settings.population
        kept = max(1, round(self.settings.elite * min(self.settings.population, len(draws))))
        elite = draws[scores.topk(kept).indices]

        # A plain gradient step on this moves both towards the elite, equally on every learner.
        mean_gap = self.mean - elite.mean(0)
        variance_gap = self.variance - elite.var(0, correction=1 if kept > 1 else 0)
        loss = (mean_gap.square() + variance_gap.square()).sum() / 2
        optimizer_step(self.optimizers["all"], loss)
        self.generation += 1
        return {
            "episode_reward": batch.sums_ahead(batch.reward, 1)[batch.first].mean(),
            "spread": self.variance.mean().sqrt(),
        }


def _direction(weights: Tensor) -> Tensor:
    """Scale the weights into [-1, 1], which changes no ranking."""
    return normalize(weights, p=torch.inf).clamp(-1, 1)
