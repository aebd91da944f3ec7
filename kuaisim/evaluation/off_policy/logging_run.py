"""Playing a stochastic policy, and keeping each item's propensity."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.seeding import generator, one_thread
from kuaisim.envs.trajectories import Trajectories
from kuaisim.evaluation.evaluate import EvaluationEnv, evaluation_env
from kuaisim.evaluation.off_policy.distributions import Randomness, distributions
from kuaisim.policies.base import Policy, Situation
from kuaisim.simulator.simulator import Simulator

_ID_COLUMNS = 6
"""In `Trajectories.to_frame`, the behaviours and the amounts follow this many columns."""


@dataclass(frozen=True)
class LoggingRun:
    """A logging policy in a task."""

    policy: Policy
    simulator: Simulator
    task: str
    env: Mapping[str, Any]
    randomness: Randomness

    def built_env(self, episodes: int, seed: int) -> EvaluationEnv:
        return evaluation_env(
            self.policy,
            self.simulator,
            self.task,
            "collection",
            users=episodes,
            seed=seed,
            **self.env,
        )

    @one_thread()
    @torch.no_grad()
    def play(self, episodes: int, seed: int) -> pd.DataFrame:
        """Return a row for each item shown, with its `propensity`."""
        env = self.built_env(episodes, seed).env
        size, draws = env.settings.slate_size, generator(seed, "slates")
        propensities = []

        def act(observation: Tensor) -> Tensor:
            slates = torch.zeros(episodes, size, dtype=torch.int64)
            propensities.append(torch.ones(episodes, size, dtype=torch.float64))
            situation = Situation.in_env(env, observation)
            for places, distribution in distributions(self.policy, situation, self.randomness):
                slates[places] = distribution.draw(size, draws)
                propensities[-1][places] = distribution.propensities(slates[places])
            return slates

        played = Trajectories.play(env, act)
        ends = {"terminated": played.terminated, "truncated": played.truncated}
        return played.to_frame(propensity=torch.stack(propensities), reward=played.rewards, **ends)

    def outcomes(self, frame: pd.DataFrame) -> list[str]:
        """Return the names that the behaviours and the amounts have in a played frame."""
        count = len(self.simulator.behaviours) + len(self.simulator.amounts)
        return list(frame.columns[_ID_COLUMNS : _ID_COLUMNS + count])
