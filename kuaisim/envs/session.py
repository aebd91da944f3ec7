"""The session task."""

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.envs.leave import LeaveRule, Temper
from kuaisim.envs.task import Outcome, TaskEnv, TaskSettings
from kuaisim.simulator.catalogue import Catalogue


class SessionSettings(TaskSettings):
    initial_temper: float = Field(20, ge=1)
    """How much disappointment a user puts up with."""


class SessionEnv(TaskEnv):
    """Keep a user engaged for one session.

    Action: a slate of K item indices, or a hyper-action of 32 floats in [-1, 1].
    Observation: the user, their progress and their last 50 items with feedback.
    Reward: the L-reward, by default the share of the slate that got the primary behaviour.
    Start: a real user's profile and whole logged history.
    End: termination when the user's temper runs out; truncation at 100 requests.
    Arguments: those of `SessionSettings`.
    """

    name = "session"
    env_id = "KuaiSim/Session-v0"
    settings_type = SessionSettings
    headline = "session/total_reward"

    settings: SessionSettings

    @property
    def _leave(self) -> LeaveRule:
        return Temper(self.settings.initial_temper)

    def _default_weights(self, catalogue: Catalogue) -> dict[str, float]:
        return {catalogue.behaviours.primary: 1}

    def _start(self, users: int) -> Tensor:
        return self._leave.start(users)

    def _settle(self, l_reward: Tensor, feedback: Tensor) -> Outcome:
        self._memory, leaves = self._leave.step(self._memory, l_reward, feedback)
        no_return = torch.zeros(self.users, dtype=torch.int64)
        return Outcome(l_reward.clone(), leaves, leaves.clone(), no_return)
