"""The interface of an algorithm: a torch module that acts and updates, without Ray."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.optimizers import count_steps_on_host
from kuaisim.algorithms.problem import Problem as Problem
from kuaisim.algorithms.settings import AlgorithmSettings, NetworkSettings
from kuaisim.core.devices import CPU
from kuaisim.core.seeding import generator, seeded
from kuaisim.envs.registry import TASKS, task_named
from kuaisim.ranking.candidate_table import read_candidates
from kuaisim.simulator.catalogue import Catalogue

Experience = Literal["replay", "steps", "sessions", "episodes", "groups"]


@dataclass
class Exploration:
    """Holds the random generator for exploring, and any `state` that `act` keeps about its B users.

    `Algorithm.act` is given one in training, and None in evaluation.

    Example:
        ```python
        from kuaisim.extend import Decision


        def act(self, observation, exploration=None):
            action = self.actor(self.encoder(observation))
            if exploration is not None:
                action = action + 0.1 * torch.randn(action.shape, generator=exploration.generator)
            return Decision(action.clamp(-1, 1))
        ```
    """

    generator: torch.Generator
    """Draw all of the exploration noise from it, so that a seed repeats exactly."""
    starting: Tensor
    """(B,) true for the users whose episode begins with this observation."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """Any tensors that `act` keeps from one step to the next, such as correlated noise. With
    `groups`, each must have a row for each user."""


@dataclass(frozen=True)
class Decision:
    """What `Algorithm.act` returns.

    Example:
        ```python
        from kuaisim.extend import Decision

        draw = torch.randn(4, 32)
        decision = Decision(draw.clamp(-1, 1), extras={"draw": draw})
        ```
    """

    action: Tensor
    """(B, K) item indices, or (B, `problem.action_width`) floats between -1 and 1."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """Tensors with a row for each user. They are stored, and reach `update` as `Batch.extras`."""


class Algorithm(nn.Module, ABC):
    """The base class of every algorithm. It is a torch module.

    A subclass sets `action_kind` and `learns_from`, builds its networks in `__init__`, and
    defines `make_optimizers`, `act` and `update`. To train it, give it as `algorithm` under a label
    in an experiment's `algorithms`. In a file, write it as `package.module:Class`.

    Args:
        settings: An instance of `settings_type`, which it keeps as `self.settings`.
        problem: The `Problem`, which it keeps as `self.problem`.

    Example:
        ```python
        from kuaisim.extend import Algorithm, Decision, ItemScorer, make_encoder, top_unseen


        class Regression(Algorithm):
            action_kind = "slate"
            learns_from = "steps"

            def __init__(self, settings, problem):
                super().__init__(settings, problem)
                self.encoder = make_encoder(settings, problem)
                self.scorer = ItemScorer(problem.catalogue, problem.indexed)

            def make_optimizers(self):
                return {"all": torch.optim.Adam(self.parameters(), 1e-3)}

            def act(self, observation, exploration=None):
                scores = self.scorer.of_all_items(self.encoder(observation))
                if exploration is not None:
                    scores += 0.1 * torch.randn(scores.shape, generator=exploration.generator)
                size = self.problem.slate_size
                candidates = self.problem.candidates
                return Decision(top_unseen(scores, observation, size, candidates))

            def update(self, batch):
                scores = self.scorer(self.encoder(batch.observation), batch.slate)
                loss = (scores - self.scaled_rewards(batch.feedback)).square().mean()
                self.optimizers["all"].zero_grad()
                loss.backward()
                self.optimizers["all"].step()
                return {"loss": loss.detach()}


        results = kuaisim.run(
            name="regression",
            simulator="sims/kuairand",
            task="listwise",
            algorithms={"mine": {"algorithm": Regression}},
            user_steps=5_000,
            evaluation={"users": 128},
        )
        ```
    """

    action_kind: ClassVar[str]
    """`slate`, `hyper` or `fusion`, or `vector` for whichever of the last two the task prefers."""
    learns_from: ClassVar[Experience]
    """What a batch holds: `replay` for replayed steps, `steps` for on-policy steps, `sessions` for
    whole sessions, `episodes` for whole episodes, or `groups` for several rollouts of each user."""
    tasks: ClassVar[tuple[str, ...]] = tuple(TASKS)
    """The algorithm runs on those of these tasks that accept its kind of action."""
    settings_type: ClassVar[type[AlgorithmSettings]] = NetworkSettings
    """The class of its settings. The default is `NetworkSettings`, and replay needs
    `ReplaySettings` or a subclass."""
    task_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Maps a task to the defaults that differ from those of `settings_type`."""
    reads_feedback: ClassVar[bool] = True
    """False if it learns from `Batch.reward` alone, which ignores reward weights in retention."""
    one_discount: ClassVar[bool] = False
    """True to discount by `gamma` at every request, in place of the task's discounts."""
    needs_whole_batch: ClassVar[bool] = False
    """True to give every learner the whole batch, for an update that is not a mean over rows."""
    reads_session: ClassVar[bool] = False
    """True to get further columns in every observation, those of a `Batch` included. They hold the
    session's items before the last 50, which `update` needs in order to rank as `act` did."""
    learning_only: ClassVar[tuple[str, ...]] = ()
    """The submodules that `act` does not use. Runners and exported policies leave them out."""
    network_settings: ClassVar[tuple[str, ...]] = ("encoder",)
    """The settings that shape its networks. With `init`, they default to that policy's values."""
    revision: ClassVar[int] = 1
    """Raise it when a change to the code alters the results. Finished trials are then run again."""

    _scaled_weights: Tensor

    def __init__(self, settings: AlgorithmSettings, problem: Problem) -> None:
        super().__init__()
        self.settings = settings
        self.problem = problem
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        """What `make_optimizers` returned."""
        self.generator = torch.Generator()
        """`update` draws all its random numbers from this generator."""
        weights = problem.reward_weights / problem.reward_weights.abs().sum()
        self.register_buffer("_scaled_weights", weights, persistent=False)

    @classmethod
    def fits(cls, task: str) -> bool:
        """Return whether the algorithm can run on this task."""
        return task in cls.tasks and cls.action_kind in ("vector", *task_named(task).action_kinds)

    @classmethod
    def settings_for(
        cls, task: str, given: Mapping[str, Any], where: str = ""
    ) -> AlgorithmSettings:
        """Parse the given settings, with this task's defaults for the others."""
        return cls.settings_type.parse({**cls.task_defaults.get(task, {}), **given}, where)

    @classmethod
    def problem_for(
        cls, settings: AlgorithmSettings, catalogue: Catalogue, task: str, env: Mapping[str, Any]
    ) -> Problem:
        """Return what the algorithm may know of this task, under these settings of the env."""
        env_type = task_named(task)
        env_settings = env_type.settings_type.parse(env)
        given_weights = settings.reward or env_settings.reward_weights
        weights = env_type.weights(catalogue, given_weights)
        _, amount_weights = catalogue.reward_weights(given_weights or {})
        if amount_weights.any():  # `Problem.reward_weights` explains the scaling.
            scales = torch.tensor([*catalogue.amounts.values()])
            weights = torch.cat([weights, amount_weights * scales])
            weights /= weights.abs().sum()
        slate_size = env_settings.slate_size
        return Problem(
            catalogue,
            slate_size,
            action=env_type.vector_action if cls.action_kind == "vector" else cls.action_kind,
            reward_weights=weights,
            skips_history=env_settings.skips_history,
            candidates=read_candidates(env_settings.candidates, catalogue, slate_size).candidates,
            indexed=env_settings.is_indexed(catalogue.n_items),
        )

    @classmethod
    def build(cls, settings: AlgorithmSettings, problem: Problem, seed: int) -> Self:
        """Initialise the weights from the seed. Next, call `for_acting` or `for_learning`."""
        with seeded(seed, "weights"):
            return cls(settings, problem)

    def for_acting(self) -> Self:
        """Drop the `learning_only` submodules, and freeze the others."""
        for name in self.learning_only:
            delattr(self, name)
        return self.requires_grad_(False).eval()

    def acting_weights(self, weights: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Return its weights, or the given ones, without those of `learning_only`."""
        if weights is None:
            weights = self.state_dict()
        return {
            name: tensor
            for name, tensor in weights.items()
            if name.split(".")[0] not in self.learning_only
        }

    def for_learning(self, seed: int, learner: int = 0, device: torch.device = CPU) -> Self:
        """Move to `device` with the problem, and make the optimizers and the generator there.

        `learner` numbers the processes of one trial, so that each draws other random numbers.
        Afterwards, call `act` and `update` inside `on(device)`.
        """
        self.to(device)
        problem = self.problem
        moved_problem = problem.to(device)
        for module in self.modules():  # Each encoder keeps the problem too.
            if vars(module).get("problem") is problem:
                vars(module)["problem"] = moved_problem
        self.optimizers = self.make_optimizers()
        if device != CPU:
            for optimizer in self.optimizers.values():
                optimizer.register_step_post_hook(count_steps_on_host)
        self.generator = generator(seed, "updates", learner, device=device)
        return self.train()

    def noise(self, like: Tensor) -> Tensor:
        """Draw standard Gaussian noise for `update`, with the shape and device of `like`."""
        return torch.randn(like.shape, generator=self.generator, device=like.device)

    def scaled_rewards(self, feedback: Tensor) -> Tensor:
        """Turn (R, K, F) feedback into (R, K) item rewards, scaled to the range from 0 to 1."""
        return feedback @ self._scaled_weights - self._scaled_weights.clamp_max(0).sum()

    def item_scores(self, observation: Tensor) -> Tensor | None:
        """Return the (B, N) scores whose top K `act` shows, or None if it has no such scores.

        Overriding it is optional. `collect --temperature` needs the scores, to sample from them.
        """
        return None

    @abstractmethod
    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """Return the optimizers by name. With several learners, their `step` averages gradients."""

    @abstractmethod
    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        """Act on (B, WIDTH) observations, under `no_grad`. Only `exploration` may add noise."""

    @abstractmethod
    def update(self, batch: Batch) -> Mapping[str, Tensor | float]:
        """Learn from one batch. The returned numbers are averaged, and logged as `train/<name>`.

        Return them as tensors: on a GPU, `.item()` would make every update wait.
        """
