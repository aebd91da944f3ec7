"""What an algorithm is: plain torch that acts and updates, and knows nothing of Ray."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from kuaisim.algorithms.batch import Batch
from kuaisim.determinism import generator, seeded
from kuaisim.envs.task import MAX_USERS
from kuaisim.settings import Settings
from kuaisim.simulator.catalogue import Catalogue

Experience = Literal["replay", "steps", "sessions", "episodes"]


class AlgorithmSettings(Settings):
    """How experience is gathered and served. An algorithm's own settings extend these."""

    gamma: float = Field(0.9, ge=0, le=1)
    """The discount."""
    users: int = Field(256, ge=1, le=MAX_USERS)
    """Stepped together on each runner."""
    steps_per_sync: int = Field(8, ge=1, le=1000)
    """Steps that a runner takes before it gets new weights."""
    batch_size: int = Field(256, ge=1, le=1_000_000)
    """Rows of an update, over all learners. Without replay, the least that is worth one."""
    weight_averaging: float = Field(0.1, ge=0, le=1)
    """The policy's weights are averaged over about this last share of training. 0 turns it off."""


class ReplaySettings(AlgorithmSettings):
    """For an algorithm that learns from replay."""

    updates_per_step: float = Field(1, gt=0, le=100)
    """Updates for each step of one runner's users."""
    replay_size: int = Field(100_000, ge=1, le=10_000_000)
    """The latest rows that are kept."""
    warmup: int = Field(2048, ge=0)
    """User-steps before the first update."""


@dataclass(frozen=True)
class Problem:
    """All that an algorithm may know beyond its observations."""

    catalogue: Catalogue
    slate_size: int


@dataclass
class Exploration:
    """A runner's source of randomness, and whatever an algorithm keeps there about its B users."""

    generator: torch.Generator
    starting: Tensor
    """(B,) whose episode begins with this observation."""
    state: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Decision:
    action: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict)
    """Columns, a row for each user, to be stored with the step and served in `Batch.extras`."""


class Algorithm(nn.Module, ABC):
    """Networks, how they act, and how they learn."""

    action_kind: ClassVar[str]
    learns_from: ClassVar[Experience]
    """Replayed requests, fresh steps of the present policy, or whole sessions or episodes."""
    tasks: ClassVar[tuple[str, ...]]
    settings_type: ClassVar[type[AlgorithmSettings]]
    learning_only: ClassVar[tuple[str, ...]] = ()
    """The submodules that acting does without. Runners and exported policies leave them out."""

    def __init__(self, settings: AlgorithmSettings, problem: Problem) -> None:
        super().__init__()
        self.settings, self.problem = settings, problem
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        self.generator = torch.Generator()
        """For whatever `update` draws."""

    @classmethod
    def build(cls, settings: AlgorithmSettings, problem: Problem, seed: int) -> Self:
        """With the seed's initial weights. Follow it with `for_acting` or `for_learning`."""
        with seeded(seed, "weights"):
            return cls(settings, problem)

    def for_acting(self) -> Self:
        for name in self.learning_only:
            delattr(self, name)
        return self.requires_grad_(False).eval()

    def for_learning(self, seed: int, learner: int = 0) -> Self:
        self.optimizers = self.make_optimizers()
        self.generator = generator(seed, "updates", learner)
        return self.train()

    @abstractmethod
    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """They become `self.optimizers`. With several learners, `step` averages the gradients."""

    @abstractmethod
    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        """For (B, WIDTH) observations, under `no_grad`. Without `exploration`, deterministic."""

    @abstractmethod
    def update(self, batch: Batch) -> dict[str, float]:
        """Learn from one batch. The numbers are averaged, and logged as `train/<name>`."""
