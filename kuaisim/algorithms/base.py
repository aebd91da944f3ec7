"""What an algorithm is: plain torch that acts and updates, and knows nothing of Ray."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from kuaisim.algorithms.common.batch import Batch
from kuaisim.core.seeding import generator, seeded
from kuaisim.core.settings import RewardWeights, Settings
from kuaisim.envs.base import MAX_USERS
from kuaisim.envs.registry import TASKS, task_named
from kuaisim.simulator.catalogue import VECTOR_WIDTH, Catalogue

Experience = Literal["replay", "steps", "sessions", "episodes"]


class AlgorithmSettings(Settings):
    """How experience is gathered and served. An algorithm's own settings extend these."""

    gamma: float = Field(0.9, ge=0, le=1)
    """The discount, as the task applies it. The listwise task has none."""
    reward: RewardWeights = None
    """Behaviours' weights to train on in place of the env's. Users and metrics do not change."""
    users: int = Field(256, ge=1, le=MAX_USERS)
    """Stepped together on each runner."""
    steps_per_sync: int = Field(8, ge=1, le=1000)
    """Steps that a runner takes before it gets new weights."""
    batch_size: int = Field(256, ge=1, le=1_000_000)
    """Rows of an update, over all learners. Without replay, the least that is worth one."""
    weight_averaging: float = Field(0.1, ge=0, le=1)
    """The policy's weights are averaged over about this last share of training. 0 turns it off."""


class NetworkSettings(AlgorithmSettings):
    """For an algorithm that encodes its observations with `make_encoder`."""

    encoder: Literal["pooled", "transformer"] = "pooled"


class ReplaySettings(NetworkSettings):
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
    action: str
    """slate, hyper or fusion."""
    reward_weights: Tensor
    """(F,) each behaviour's weight in the item rewards that it trains on."""
    skips_history: bool = True
    """Whether the env leaves out the user's history when it makes a slate from a vector action."""

    @property
    def action_width(self) -> int:
        fusion = len(self.catalogue.behaviours)
        return {"slate": self.slate_size, "hyper": VECTOR_WIDTH, "fusion": fusion}[self.action]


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
    """slate, hyper or fusion; or vector, for whichever of the last two is the task's own."""
    learns_from: ClassVar[Experience]
    """Replayed requests, fresh steps of the present policy, or whole sessions or episodes."""
    tasks: ClassVar[tuple[str, ...]] = tuple(TASKS)
    """Of these, it fits the ones that take its kind of action."""
    settings_type: ClassVar[type[AlgorithmSettings]] = NetworkSettings
    task_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """By task, the defaults that differ from those of `settings_type`."""
    reads_feedback: ClassVar[bool] = True
    """False if it learns from `Batch.reward` alone, which in retention no weights change."""
    one_discount: ClassVar[bool] = False
    """True to have `gamma` at every request, in place of the task's own discounts."""
    needs_whole_batch: ClassVar[bool] = False
    """True to give every learner the whole batch, for an update that is not a mean over rows."""
    learning_only: ClassVar[tuple[str, ...]] = ()
    """The submodules that acting does without. Runners and exported policies leave them out."""
    revision: ClassVar[int] = 1
    """Raise it when a change to the code alters the results. Finished trials are then run again."""

    _scaled_weights: Tensor

    def __init__(self, settings: AlgorithmSettings, problem: Problem) -> None:
        super().__init__()
        self.settings, self.problem = settings, problem
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        self.generator = torch.Generator()
        """For whatever `update` draws."""
        weights = problem.reward_weights / problem.reward_weights.abs().sum()
        self.register_buffer("_scaled_weights", weights, persistent=False)

    @classmethod
    def fits(cls, task: str) -> bool:
        return task in cls.tasks and cls.action_kind in ("vector", *task_named(task).action_kinds)

    @classmethod
    def least_settings(cls) -> type[AlgorithmSettings]:
        return ReplaySettings if cls.learns_from == "replay" else AlgorithmSettings

    @classmethod
    def settings_for(
        cls, task: str, given: Mapping[str, Any], where: str = ""
    ) -> AlgorithmSettings:
        return cls.settings_type.parse({**cls.task_defaults.get(task, {}), **given}, where)

    @classmethod
    def problem_for(
        cls, settings: AlgorithmSettings, catalogue: Catalogue, task: str, env: Mapping[str, Any]
    ) -> Problem:
        kind = task_named(task)
        parsed = kind.settings_type.parse(env)
        action = kind.vector_action if cls.action_kind == "vector" else cls.action_kind
        weights = kind.weights(catalogue, settings.reward or parsed.reward_weights)
        return Problem(catalogue, parsed.slate_size, action, weights, parsed.preset != "paper")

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

    def noise(self, like: Tensor) -> Tensor:
        """Standard Gaussian numbers for `update`, of this tensor's shape and on its device."""
        return torch.randn(like.shape, generator=self.generator).to(like.device)

    def scaled_rewards(self, feedback: Tensor) -> Tensor:
        """(R, K, F) feedback -> (R, K) item rewards: 0 is the least possible, and 1 the most."""
        return feedback @ self._scaled_weights - self._scaled_weights.clamp_max(0).sum()

    @abstractmethod
    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """They become `self.optimizers`. With several learners, `step` averages the gradients."""

    @abstractmethod
    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        """For (B, WIDTH) observations, under `no_grad`. Without `exploration`, deterministic."""

    @abstractmethod
    def update(self, batch: Batch) -> dict[str, float]:
        """Learn from one batch. The numbers are averaged, and logged as `train/<name>`."""
