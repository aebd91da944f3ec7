"""Weighing collected requests by a target policy."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.functional import pad

from kuaisim.algorithms.training.collected import LoggedRequests
from kuaisim.core.errors import InputError
from kuaisim.core.seeding import generator
from kuaisim.envs.registry import task_named
from kuaisim.evaluation.evaluate import Resolved, policy_env
from kuaisim.evaluation.off_policy.stochastic_policy import Randomness, StochasticPolicy
from kuaisim.evaluation.off_policy.weighted_log import WeightedLog
from kuaisim.simulator.observation import USER
from kuaisim.simulator.simulator import Simulator

_GROUP = 2048
_SHAPING_SLATES = ("slate_size", "candidates", "preset", "retrieval", "reward_weights", "context")
"""The env settings that a policy or the reward depends on. The others only affect the users."""


class CollectedTarget:
    """A target policy that is asked about logged observations. Its env never takes a step."""

    def __init__(
        self,
        policy: Resolved,
        simulator: Simulator,
        task: str,
        env: Mapping[str, Any],
        randomness: Randomness,
    ) -> None:
        if isinstance(policy, str) and policy in ("myopic_oracle", "planner"):
            raise InputError(
                f"{policy} reads the simulator's hidden state, which a log does not hold. "
                "Measure it with `kuaisim evaluate`."
            )
        plays_episodes = isinstance(policy, str) and policy == "best_fixed"
        keys = task_named(task).settings_type.model_fields if plays_episodes else _SHAPING_SLATES
        settings = {key: env[key] for key in keys if key in env}
        self._env = policy_env(
            policy, simulator, task, "collection", {"users": _GROUP}, settings
        ).env
        if self._env.actions.kind == "fusion":
            raise InputError(FUSION_REFUSAL)
        self._env.reset()
        self._policy = StochasticPolicy(policy, self._env, randomness)
        self._independent, self._generator = randomness.independent, generator(0, "target")

    def weigh(self, requests: LoggedRequests) -> WeightedLog:
        env, slates = self._env, requests.slate
        assert requests.propensities is not None
        target, drawn = torch.zeros_like(requests.propensities), torch.zeros_like(slates)
        for start in range(0, len(requests), _GROUP):
            observation = requests.observation[start : start + _GROUP]
            wanted = torch.arange(_GROUP) < len(observation)
            filled = observation[
                pad(torch.arange(len(observation)), (0, _GROUP - len(observation)))
            ]
            for rows, distribution in self._policy.distributions(filled, wanted):
                target[start + rows] = distribution.propensities(slates[start + rows])
                drawn[start + rows] = distribution.draw(slates.shape[1], self._generator)
        rewards = requests.feedback @ env.reward_weights + requests.amounts @ env.amount_weights
        return WeightedLog(
            items=slates.int().numpy(),
            positions=torch.arange(slates.shape[1], dtype=torch.int8).expand_as(slates).numpy(),
            rewards=rewards.double().numpy(),
            ratios=(target / requests.propensities).numpy(),
            target_items=drawn.int().numpy(),
            users=requests.observation[:, USER].clone().numpy(),
            first=requests.first.numpy(),
            n_items=env.simulator.n_items,
            slots="independent" if self._independent else "sequential",
        )


FUSION_REFUSAL = (
    "this policy gives fusion weights, and the slate that they choose depends on a pool that a log "
    "does not hold. Estimate a policy that ranks items."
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
