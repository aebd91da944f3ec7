"""The session task."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.core.plugins.loading import Choice
from kuaisim.envs.base import MAX_REQUESTS, TaskEnv
from kuaisim.envs.native_step import NativeStep
from kuaisim.envs.rng import Purpose
from kuaisim.envs.rules import INITIAL_TEMPER, LEAVE_RULES, Temper
from kuaisim.envs.settings import TaskSettings
from kuaisim.envs.step import Outcome
from kuaisim.simulator.catalogue import Catalogue


class SessionSettings(TaskSettings):
    initial_temper: float = Field(INITIAL_TEMPER, ge=1)
    """A user's patience at the start, under the `temper` leave rule. Poor slates use it up."""
    leave: Choice | None = None
    """The leave rule: a built-in name or `package.module:Class`. By default it is `temper`."""

    _leave_rule = LEAVE_RULES.one("leave")


class SessionEnv(TaskEnv):
    """Keep a user engaged for one session.

    Action: a slate of K item indices, or a hyper-action of 32 floats in [-1, 1].
    Observation: the user, their progress and their last 50 items with feedback.
    Reward: the L-reward, by default the share of the slate that got the primary behaviour.
    Start: a logged user's profile and whole history.
    End: termination when the user's temper runs out; truncation at 100 requests.
    Arguments: those of `SessionSettings`.
    """

    name = "session"
    env_id = "KuaiSim/Session-v0"
    settings_type = SessionSettings
    tier = "session"
    primary_metric = "session/total_reward"

    settings: SessionSettings

    @classmethod
    def weights(cls, catalogue: Catalogue, given: Mapping[str, float] | None) -> Tensor:
        return super().weights(catalogue, given or {catalogue.behaviours.primary: 1})

    def notes(self) -> list[str]:
        if self.settings.leave not in (None, "temper"):
            return super().notes()
        premise = "The leave rule assumes rewards between 0 and 1, so"
        return super().notes() + self._reward_scale_notes(
            too_large=f"{premise} users stay much longer, or never leave.",
            too_small=f"{premise} leaving hardly depends on what users are shown.",
        )

    def _build_rules(self) -> dict[str, Any]:
        choice = self.settings.leave or "temper"
        return {"leave": LEAVE_RULES.build(choice, self.simulator, self.settings)}

    def _native_step(self) -> NativeStep | None:
        if type(self) is not SessionEnv or type(self.leave_rule) is not Temper:
            return None
        weights, temper = self._dynamics_weights, self.settings.initial_temper
        return NativeStep(self.cohort, self._repeat_rule, weights, MAX_REQUESTS, temper)

    def _outcome(self, l_reward: Tensor, feedback: Tensor) -> Outcome:
        noise = self.cohort.noise(Purpose.ENDINGS, 1)[:, 0]
        state, leaves = self._leaves(l_reward, feedback, noise)
        self._task_state = {"leave": state}
        no_return = torch.zeros(self.users, dtype=torch.int64)
        return Outcome(l_reward, leaves, leaves, no_return)
