"""The listwise task."""

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.envs.base import MAX_REQUESTS, TaskEnv
from kuaisim.envs.native_step import NativeStep
from kuaisim.envs.settings import TaskSettings
from kuaisim.envs.step import Outcome, Step
from kuaisim.simulator.observation import REQUEST


class ListwiseSettings(TaskSettings):
    requests: int = Field(5, ge=1, le=MAX_REQUESTS)
    """The number of requests in an episode."""


class ListwiseEnv(TaskEnv):
    """Show the best slate now. Each request is judged alone: the discount is zero.

    Action: a slate of K item indices, or a hyper-action of 32 floats in [-1, 1].
    Observation: the user, their progress and their last 50 items with feedback.
    Reward: the L-reward, by default the mean number of positive behaviours of an item.
    Start: a logged user's profile and whole history.
    End: termination after 5 requests.
    Arguments: those of `ListwiseSettings`.
    """

    name = "listwise"
    env_id = "KuaiSim/Listwise-v0"
    settings_type = ListwiseSettings
    tier = "request"
    primary_metric = "request/avg_l_reward"

    settings: ListwiseSettings

    def discount(self, step: Step, gamma: float) -> Tensor:
        return torch.zeros_like(step.reward)

    def _request_limit(self) -> int:
        return self.settings.requests

    def _native_step(self) -> NativeStep | None:
        if type(self) is not ListwiseEnv:
            return None
        weights = self._dynamics_weights
        return NativeStep(self.cohort, self._repeat_rule, weights, self.settings.requests)

    def _outcome(self, l_reward: Tensor, feedback: Tensor) -> Outcome:
        last = self.cohort.observation[:, REQUEST] + 1 >= self.settings.requests
        last = self.scenarios.with_exits(last)
        no_return = torch.zeros(self.users, dtype=torch.int64)
        return Outcome(l_reward, last, last, no_return)
