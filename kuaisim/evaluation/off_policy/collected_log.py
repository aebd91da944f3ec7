"""Collected requests: playing the policy that logs them, and weighing them by a target policy."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kuaisim.algorithms.training.collected import LoggedRequests
from kuaisim.core.errors import InputError
from kuaisim.core.seeding import generator, one_thread
from kuaisim.envs.registry import task_named
from kuaisim.envs.trajectories import Trajectories
from kuaisim.evaluation.evaluate import EvaluationEnv, evaluation_env
from kuaisim.evaluation.off_policy.distributions import Randomness, distributions
from kuaisim.evaluation.off_policy.weighted_log import Target, WeightedLog
from kuaisim.policies.base import Policy, Situation
from kuaisim.simulator.observation import USER
from kuaisim.simulator.simulator import Simulator

_GROUP = 2048


class CollectedTarget:
    """A target policy that is asked about logged observations. Its env never takes a step."""

    def __init__(
        self,
        policy: Policy,
        simulator: Simulator,
        task: str,
        env: Mapping[str, Any],
        randomness: Randomness,
    ) -> None:
        check_estimable(policy)
        keys = task_named(task).settings_type.model_fields
        settings = {key: value for key, value in env.items() if key in keys}
        self._env = evaluation_env(policy, simulator, task, "collection", users=2, **settings).env
        self._policy, self._randomness = policy, randomness
        self._generator = generator(0, "target")

    def weigh(self, requests: LoggedRequests, pays_once: bool = True) -> WeightedLog:
        """`pays_once` is that of `Collected`, so that the target follows the log's rule."""
        env, slates = self._env, requests.slate
        observations = (requests.with_sessions(env) if pays_once else requests).observation
        assert requests.propensities is not None
        size = slates.shape[1]
        target, drawn = torch.zeros_like(requests.propensities), torch.zeros_like(slates)
        for start in range(0, len(requests), _GROUP):
            batch = observations[start : start + _GROUP]
            situation = Situation(batch, torch.arange(len(batch)), size, env.candidates, env)
            for places, distribution in distributions(self._policy, situation, self._randomness):
                target[start + places] = distribution.propensities(slates[start + places])
                drawn[start + places] = distribution.draw(size, self._generator)
        rewards = requests.feedback @ env.reward_weights + requests.amounts @ env.amount_weights
        return WeightedLog.of_rows(
            Target(target.flatten().numpy(), drawn.int().view(-1, 1).numpy()),
            items=slates.int().flatten().numpy(),
            rewards=rewards.double().flatten().numpy(),
            propensities=requests.propensities.flatten().numpy(),
            positions=torch.arange(size, dtype=torch.int8).repeat(len(slates)).numpy(),
            users=requests.observation[:, USER].clone().numpy(),
            n_items=env.simulator.n_items,
            slots="independent" if self._randomness.independent else "sequential",
            first=requests.first.numpy(),
        )


def check_estimable(policy: Policy) -> None:
    """Refuse a policy whose slates depend on something that no log holds."""
    if policy.reads_hidden_state:
        raise InputError(
            f"{policy.name} reads the simulator's hidden state, which a log does not hold. "
            "Measure it with `kuaisim evaluate`."
        )
    if policy.action_kind == "fusion":
        raise InputError(
            "this policy gives fusion weights, and the slate that they choose depends on a pool "
            "that a log does not hold. Estimate a policy that ranks items."
        )


def bias_notes(env: Mapping[str, Any]) -> Iterator[str]:
    """Say which estimators' assumptions the env is known to break."""
    if env["slate_size"] == 1:
        return
    if env["rho"]:
        yield (
            f"With rho={env['rho']:g}, an item's reward depends on its whole slate. So iips, rips "
            "and pseudo_inverse are biased."
        )
    elif env["repeats"] != "allowed" or env["scenario"]:
        yield (
            "An item's reward may depend on earlier slots, through a repeat or a scenario. So "
            "iips and pseudo_inverse may be biased."
        )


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
