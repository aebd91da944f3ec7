"""The interface of an algorithm: a torch module that acts and updates, without Ray."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.encoders.registry import ENCODERS
from kuaisim.algorithms.problem import Problem as Problem
from kuaisim.core.devices import CPU
from kuaisim.core.plugin_choices import Choice
from kuaisim.core.seeding import generator, seeded
from kuaisim.core.settings import Neutral, RewardWeights, Settings
from kuaisim.envs.candidate_table import read_candidates
from kuaisim.envs.registry import TASKS, task_named
from kuaisim.envs.settings import MAX_USERS
from kuaisim.simulator.catalogue import Catalogue

Experience = Literal["replay", "steps", "sessions", "episodes"]


class AlgorithmSettings(Settings):
    """Settings for collecting and batching experience. Every algorithm's settings extend these."""

    gamma: float = Field(0.9, ge=0, le=1)
    """The discount, as the task applies it. The listwise task has none."""
    reward: RewardWeights = None
    """The weights to train on in place of the env's. Users and metrics do not change."""
    users: int = Field(256, ge=1, le=MAX_USERS)
    """The number of users that each runner or worker steps together."""
    steps_per_sync: int = Field(8, ge=1, le=1000)
    """The number of steps that a runner takes before it gets new weights."""
    batch_size: int = Field(256, ge=1, le=1_000_000)
    """The rows in an update: of each worker, or of all learners. Without replay, a minimum."""
    weight_averaging: float = Field(0.1, ge=0, le=1)
    """The policy's weights are averaged over about this last share of training. 0 turns it off."""


class NetworkSettings(AlgorithmSettings):
    """Settings for an algorithm that encodes its observations with `make_encoder`."""

    encoder: Choice = "pooled"
    """The name of a built-in `Encoder`, or a plug-in."""

    _encoder = ENCODERS.one("encoder")


class ReplaySettings(NetworkSettings):
    """Settings for an algorithm that learns from replay."""

    updates_per_step: float = Field(1, gt=0, le=100)
    """The number of updates for each step of one runner's users."""
    replay_size: int = Field(100_000, ge=1, le=10_000_000)
    """The replay buffer's capacity in rows."""
    warmup: int = Field(2048, ge=0)
    """The number of user-steps before the first update."""


LOG = "log"
"""As `data`, this names the training rows of the simulator's own log."""


class DataSettings(NetworkSettings):
    """Settings for an algorithm that can learn from stored requests, and take no step."""

    data: Annotated[str | None, Neutral(None), Field(min_length=1)] = None
    """A folder from `kuaisim collect`, or `log`. With none, it learns in the simulator."""


class OfflineSettings(ReplaySettings, DataSettings):
    """Settings for an algorithm that always learns offline. Replay shuffles the stored requests."""

    data: str = Field(LOG, min_length=1)
    """A folder from `kuaisim collect`, or `log` for the training rows of the simulator's log."""


def data_of(settings: Settings) -> str | None:
    """Return what an offline learner trains on, or None for any other policy."""
    return settings.data if isinstance(settings, DataSettings) else None


@dataclass
class Exploration:
    """Holds a runner's random generator, and any `state` that `act` keeps about its B users."""

    generator: torch.Generator
    starting: Tensor
    """(B,) true for the users whose episode begins with this observation."""
    state: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Decision:
    action: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict)
    """Tensors with a row for each user. They are stored, and reach `update` as `Batch.extras`."""


class Algorithm(nn.Module, ABC):
    """The base class of every algorithm. See examples/reinforce.py for a complete one.

    A subclass sets `action_kind` and `learns_from`, builds its networks in `__init__`, and
    defines `make_optimizers`, `act` and `update`.
    """

    action_kind: ClassVar[str]
    """It is slate, hyper or fusion, or vector for whichever of the last two the task prefers."""
    learns_from: ClassVar[Experience]
    """A batch holds replayed steps, on-policy steps, whole sessions or whole episodes."""
    tasks: ClassVar[tuple[str, ...]] = tuple(TASKS)
    """The algorithm runs on those of these tasks that accept its kind of action."""
    settings_type: ClassVar[type[AlgorithmSettings]] = NetworkSettings
    task_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Maps a task to the defaults that differ from those of `settings_type`."""
    reads_feedback: ClassVar[bool] = True
    """False if it learns from `Batch.reward` alone, which ignores reward weights in retention."""
    one_discount: ClassVar[bool] = False
    """True to discount by `gamma` at every request, in place of the task's discounts."""
    needs_whole_batch: ClassVar[bool] = False
    """True to give every learner the whole batch, for an update that is not a mean over rows."""
    learning_only: ClassVar[tuple[str, ...]] = ()
    """The submodules that `act` does not use. Runners and exported policies leave them out."""
    revision: ClassVar[int] = 1
    """Raise it when a change to the code alters the results. Finished trials are then run again."""

    _scaled_weights: Tensor

    def __init__(self, settings: AlgorithmSettings, problem: Problem) -> None:
        super().__init__()
        self.settings, self.problem = settings, problem
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        self.generator = torch.Generator()
        """`update` draws all its random numbers from this generator."""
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
        given = settings.reward or parsed.reward_weights
        weights, of_amounts = (
            kind.weights(catalogue, given),
            catalogue.reward_weights(given or {})[1],
        )
        if of_amounts.any():
            weights = torch.cat([weights, of_amounts * torch.tensor([*catalogue.amounts.values()])])
            weights /= weights.abs().sum()
        size, skips_history = parsed.slate_size, parsed.preset != "paper"
        candidates = read_candidates(parsed.candidates, catalogue, size).candidates
        indexed = parsed.is_indexed(catalogue.n_items)
        return Problem(catalogue, size, action, weights, skips_history, candidates, indexed)

    @classmethod
    def build(cls, settings: AlgorithmSettings, problem: Problem, seed: int) -> Self:
        """Initialise the weights from the seed. Next, call `for_acting` or `for_learning`."""
        with seeded(seed, "weights"):
            return cls(settings, problem)

    def for_acting(self) -> Self:
        for name in self.learning_only:
            delattr(self, name)
        return self.requires_grad_(False).eval()

    def acting_weights(self, weights: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Return its weights, or the given ones, without those of `learning_only`."""
        named = (self.state_dict() if weights is None else weights).items()
        return {name: it for name, it in named if name.split(".")[0] not in self.learning_only}

    def for_learning(self, seed: int, learner: int = 0, device: torch.device = CPU) -> Self:
        """Make the optimizers. With a `device`, `update` is later called inside `on(device)`."""
        if device != CPU:
            self.to(device)
            self.problem = replace(
                self.problem, reward_weights=self.problem.reward_weights.to(device)
            )
        self.optimizers = self.make_optimizers()
        self.generator = generator(seed, "updates", learner, device=device)
        return self.train()

    def noise(self, like: Tensor) -> Tensor:
        """Draw standard Gaussian noise for `update`, with the shape and device of `like`."""
        return torch.randn(like.shape, generator=self.generator).to(like.device)

    def scaled_rewards(self, feedback: Tensor) -> Tensor:
        """Turn (R, K, F) feedback into (R, K) item rewards, scaled to the range from 0 to 1."""
        return feedback @ self._scaled_weights - self._scaled_weights.clamp_max(0).sum()

    def item_scores(self, observation: Tensor) -> Tensor | None:
        """Return (B, N) scores, if `act` shows their top K. `collect --temperature` needs them."""
        return None

    @abstractmethod
    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """Create `self.optimizers`. With several learners, their `step` averages the gradients."""

    @abstractmethod
    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        """Act on (B, WIDTH) observations, under `no_grad`. Only `exploration` may add noise."""

    @abstractmethod
    def update(self, batch: Batch) -> Mapping[str, Tensor | float]:
        """Learn from one batch. The returned numbers are averaged, and logged as `train/<name>`.

        Return them as tensors: on a GPU, `.item()` would make every update wait.
        """
