"""Playing a stochastic policy, and keeping each item's propensity."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.seeding import generator, one_thread
from kuaisim.envs.actions import SlateActions
from kuaisim.envs.trajectories import Trajectories
from kuaisim.evaluation.evaluate import EvaluationEnv, Resolved, policy_env
from kuaisim.evaluation.off_policy.stochastic_policy import Randomness, StochasticPolicy
from kuaisim.simulator.simulator import Simulator

_ID_COLUMNS = 6
"""In `Trajectories.to_frame`, the behaviours and the amounts follow this many columns."""


@dataclass(frozen=True)
class LoggingRun:
    """A logging policy in a task."""

    policy: Resolved
    simulator: Simulator
    task: str
    env: Mapping[str, Any]
    randomness: Randomness

    def built_env(self, episodes: int, seed: int) -> EvaluationEnv:
        cohort = {"users": episodes, "seed": seed}
        return policy_env(
            self.policy, self.simulator, self.task, "collection", cohort, {**self.env}
        )

    @one_thread()
    @torch.no_grad()
    def play(self, episodes: int, seed: int) -> pd.DataFrame:
        """Return a row for each item shown, with its `propensity`."""
        env, randomness = self.built_env(episodes, seed).env, generator(seed, "slates")
        policy, size = StochasticPolicy(self.policy, env, self.randomness), env.settings.slate_size
        # The policy keeps its own kind of action, and the env gets the slate that was drawn.
        candidates, env.actions = env.candidates, SlateActions(self.simulator.catalogue, size)
        env.actions.candidates, drawn = candidates, []

        def act(observation: Tensor) -> Tensor:
            slates = torch.zeros(episodes, size, dtype=torch.int64)
            drawn.append(torch.ones(episodes, size, dtype=torch.float64))
            for rows, distribution in policy.distributions(observation, env.active):
                slates[rows] = distribution.draw(size, randomness)
                drawn[-1][rows] = distribution.propensities(slates[rows])
            return slates

        played = Trajectories.play(env, act)
        ends = {"terminated": played.terminated, "truncated": played.truncated}
        return played.to_frame(propensity=torch.stack(drawn), reward=played.rewards, **ends)

    def outcomes(self, frame: pd.DataFrame) -> list[str]:
        """Return the names that the behaviours and the amounts have in a played frame."""
        count = len(self.simulator.behaviours) + len(self.simulator.amounts)
        return list(frame.columns[_ID_COLUMNS : _ID_COLUMNS + count])
