"""The batched env. A task adds its reward and its endings; the dynamics are all here."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.core.devices import on
from kuaisim.core.errors import InputError, unknown
from kuaisim.core.settings import RewardWeights, Seed, Settings
from kuaisim.envs import paper
from kuaisim.envs.actions import ACTIONS, FusionActions
from kuaisim.envs.dynamics.rng import Use
from kuaisim.envs.dynamics.users import Cohort, CohortSettings, repeat_rule_notes
from kuaisim.envs.observation import GAP, REQUEST, SESSION, USER
from kuaisim.envs.plugins import Plugin, build_plugins
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.response import State, replace
from kuaisim.simulator.simulator import Simulator

MAX_USERS = 100_000
MAX_REQUESTS = 100
"""A safety limit on a session. In the session task it truncates, and nothing else ever does."""

_REWARD_SCALE_RATIO = 2
"""Reward weights get a warning once their scale is this many times off the default's."""

Tier = Literal["request", "session", "retention"]


class TaskSettings(CohortSettings):
    reward_weights: RewardWeights = None
    """Each behaviour's weight in an item's reward; zero if not named. The task has a default."""


class CohortSize(Settings):
    users: int = Field(ge=1, le=MAX_USERS)
    seed: Seed


@dataclass(frozen=True)
class Step:
    """One request of B users. A user who had already left has zeros in all but the observations."""

    observation: Tensor
    """(B, WIDTH) to act on next: a new user's, where one has been replaced."""
    reward: Tensor
    """(B,) the task's reward."""
    terminated: Tensor
    truncated: Tensor
    final_observation: Tensor
    """(B, WIDTH) of the users who were shown this slate, after it."""
    active: Tensor
    """(B,) who is left for the next step."""
    slate: Tensor
    """(B, K)"""
    feedback: Tensor
    """(B, K, F) float zeros and ones."""
    immediate_reward: Tensor
    """(B,) the L-reward: the mean of the items' rewards."""
    session_end: Tensor
    return_day: Tensor
    """(B,) days until the next session, where one ended and the task has returns; else zero."""


class Outcome(NamedTuple):
    """What a task makes of a request. Each is (B,)."""

    reward: Tensor
    session_end: Tensor
    terminated: Tensor
    return_day: Tensor


class TaskEnv(ABC):
    """B users stepped together. With `autoreset`, one who finishes is replaced in the same step."""

    name: ClassVar[str]
    env_id: ClassVar[str]
    settings_type: ClassVar[type[TaskSettings]]
    action_kinds: ClassVar[tuple[str, ...]] = ("slate", "hyper")
    """The first is the batched env's default."""
    vector_action: ClassVar[str] = "hyper"
    """The kind that is a vector of floats: the default of the Gymnasium and RLlib faces."""
    tier: ClassVar[Tier]
    """It reports the metrics of this tier, and of the shorter ones."""
    primary_metric: ClassVar[str]
    """The metric by which policies are ranked."""
    lower_is_better: ClassVar[bool] = False
    revision: ClassVar[int] = 1
    """Raise it when a change to the code alters the results. Finished trials are then run again."""

    def __init__(
        self,
        simulator: Simulator,
        settings: TaskSettings,
        *,
        users: int,
        seed: int,
        action: str,
        autoreset: bool,
        evaluating: bool = False,
    ) -> None:
        if action not in self.action_kinds:
            raise unknown("action", action, self.action_kinds)
        size = CohortSize.parse({"users": users, "seed": seed})
        self.simulator, self.settings = simulator, settings
        self.device = simulator.similarity.device
        self.users, self.autoreset = size.users, autoreset
        self.actions = ACTIONS[action](simulator.catalogue, settings.slate_size)
        self.reward_weights = self.weights(simulator.catalogue, settings.reward_weights)
        self.cohort = Cohort(simulator, settings, self.users, evaluating)
        if isinstance(self.actions, FusionActions) and settings.preset == "paper":
            self.actions.truth = self._true_scores
        self._seed, self._lap = size.seed, 0
        self._active: Tensor | None = None
        self._plugins = build_plugins(self._default_plugins(), simulator, settings)
        self._memory = self._start(self.cohort.observation[:, USER].long())

    @classmethod
    def settings_on(cls, simulator: Simulator, given: Mapping[str, Any] | None) -> TaskSettings:
        """Those given, and the defaults of the simulator's preset."""
        settings = cls.settings_type.parse({"preset": simulator.preset, **(given or {})})
        if settings.preset != simulator.preset:
            raise InputError(
                f"preset is {settings.preset}, and the simulator was fitted as {simulator.preset}. "
                f"Fit one with `--preset {settings.preset}`, or remove the key."
            )
        return settings

    @classmethod
    def weights(cls, catalogue: Catalogue, given: Mapping[str, float] | None) -> Tensor:
        """(F,) each behaviour's weight in an item's reward."""
        return catalogue.behaviours.weights(given or catalogue.behaviours.positives)

    def notes(self) -> list[str]:
        """Warnings about settings that put one of the env's assumptions outside its range."""
        ignored = self.settings.repeats == "ignored"
        return repeat_rule_notes(self.simulator.n_items) if ignored else []

    def _reward_scale_notes(self, too_large: str, too_small: str) -> list[str]:
        """For a rule that reads the L-reward, and so assumes the scale of the default weights."""
        catalogue, weights = self.simulator.catalogue, self.reward_weights
        default = self.weights(catalogue, None)
        logged, usual = (float(catalogue.base_rates @ it) for it in (weights, default))
        if abs(logged) >= _REWARD_SCALE_RATIO * usual > 0:
            cause = f"make the log's mean reward {logged:.3g}, against {usual:.3g} by default"
            effect = too_large if logged > 0 else too_small
        elif (largest := float(weights.abs().sum())) <= 1 / _REWARD_SCALE_RATIO:
            cause, effect = f"keep every reward within {largest:.3g} of zero", too_small
        else:
            return []
        return [
            f"env.reward_weights {cause}. {effect} Rescale them, or give them as an algorithm's "
            "`reward`, which changes only what it trains on."
        ]

    def reset(self, seed: int | None = None) -> Tensor:
        """Start B episodes: the seed's first if one is given, and otherwise ones not yet used."""
        if seed is not None:
            self._seed, self._lap = CohortSize.parse({"users": self.users, "seed": seed}).seed, 0
        elif self._active is not None:
            self._lap = int(self.cohort.episodes.max()) // self.users + 1
        with on(self.device):
            self.cohort.begin(self._seed, self._lap)
            self._active = torch.ones(self.users, dtype=torch.bool)
            self._memory = self._start(self.cohort.observation[:, USER].long())
        return self.cohort.observation.clone()

    def step(self, action: object) -> Step:
        """Show each user a slate. A refused action changes nothing."""
        with on(self.device):
            step = self._step(action)
        # Copies, which are the caller's to change, and which autograd accepts.
        return Step(*(values.clone() for values in vars(step).values()))

    @torch.inference_mode()  # The step is many small operations, and this makes each cheaper.
    def _step(self, action: object) -> Step:
        if self._active is None or not (self.autoreset or self._active.any()):
            raise InputError("no episode is under way. Call reset() before step().")
        cohort, present, before = self.cohort, self._active, self.cohort.observation
        slates = self.actions.slates(
            action, self.for_ranking(before), partial(cohort.noise, Use.POOL)
        )
        feedback = cohort.show(slates)
        if not self.autoreset:
            slates, feedback = slates * present[:, None], feedback * present[:, None, None]
        l_reward = feedback.sum(1) @ self.reward_weights / self.settings.slate_size
        outcome = self._settle(l_reward, feedback)
        _progress(cohort.observation, outcome)
        truncated = (cohort.observation[:, REQUEST] >= MAX_REQUESTS) & ~outcome.terminated
        if not self.autoreset:
            outcome = Outcome(*(values * present for values in outcome))
            truncated &= present
            cohort.observation = cohort.observation.where(present[:, None], before)
        final_observation = cohort.observation

        done = outcome.terminated | truncated
        if not self.autoreset:
            self._active = present & ~done
        elif len(rows := done.nonzero()[:, 0]):
            cohort.replace(rows)
            if self._memory:
                users = cohort.observation[:, USER].index_select(0, rows).long()
                self._memory = replace(self._memory, rows, self._start(users))
        return Step(
            observation=cohort.observation,
            reward=outcome.reward,
            terminated=outcome.terminated,
            truncated=truncated,
            final_observation=final_observation,
            active=self._active,
            slate=slates,
            feedback=feedback,
            immediate_reward=l_reward,
            session_end=outcome.session_end,
            return_day=outcome.return_day,
        )

    @property
    def headline(self) -> str:
        """An earlier name for `primary_metric`."""
        return self.primary_metric

    @property
    def active(self) -> Tensor:
        """(B,) who the next step is for."""
        if self._active is None:
            raise InputError("no episode is under way. Call reset() first.")
        return self._active.clone()

    def for_ranking(self, observation: Tensor) -> Tensor:
        """With the history that a ranking should skip: none, under the paper preset."""
        return paper.unseen(observation) if self.settings.preset == "paper" else observation

    def discount(self, step: Step, gamma: float) -> Tensor:
        """(B,) what the value of `final_observation` counts for: zero only after a termination."""
        return gamma * ~step.terminated

    def snapshot(self) -> dict[str, Any]:
        """All that changes as the env runs, for `restore`."""
        own = {name: getattr(self, name) for name in _CHANGING}
        return {**own, "cohort": self.cohort.snapshot(), "actions": self.actions.memory}

    def restore(self, snapshot: dict[str, Any]) -> None:
        for name in _CHANGING:
            setattr(self, name, snapshot[name])
        self.cohort.restore(snapshot["cohort"])
        self.actions.memory = snapshot["actions"]

    def _true_scores(self, items: Tensor) -> Tensor:
        behaviours = len(self.simulator.behaviours)
        return self.simulator.model.probabilities(self.cohort.state, items, behaviours).mT

    def _default_plugins(self) -> dict[str, type[Plugin]]:
        """Map each setting that can name a plug-in to the class that is used if it names none."""
        return {}

    def _start(self, users: Tensor) -> State:
        """The task's own memory of the new users with these indices, a row each."""
        return {key: plugin.start(users) for key, plugin in self._plugins.items()}

    @abstractmethod
    def _settle(self, l_reward: Tensor, feedback: Tensor) -> Outcome:
        """Judge a request, and replace `_memory`."""


_CHANGING = ("_seed", "_lap", "_active", "_memory")


def _progress(observation: Tensor, outcome: Outcome) -> None:
    """Count the request in a new observation, or start the next session of a user who returns."""
    observation[:, REQUEST] += 1
    returning = outcome.session_end & ~outcome.terminated
    if returning.any():
        observation[returning, REQUEST] = 0
        observation[returning, SESSION] += 1
        observation[returning, GAP] = outcome.return_day[returning].int()
