"""Scores by which a policy, or the simulator, ranks given rows of each user."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from kuaisim.data.history import Histories
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.rewards import expected_rewards
from kuaisim.evaluation.evaluate import evaluation_env
from kuaisim.policies.base import Policy, Situation
from kuaisim.simulator.response import select
from kuaisim.simulator.simulator import Simulator

_CHUNK_ROWS = 8192


class Pairs(NamedTuple):
    """R users and R items, by index."""

    users: Tensor
    items: Tensor

    @classmethod
    def of(cls, *parts: "Pairs | Histories") -> Self:
        """Put the parts' pairs end to end."""
        users, items = [part.users for part in parts], [part.items for part in parts]
        return cls(torch.cat(users).long(), torch.cat(items).long())


def policy_scores(
    policy: Policy, simulator: Simulator, task: str, settings: dict[str, Any], pairs: Pairs
) -> Tensor:
    """Return (R,) scores at the start of an episode. An item that is never listed gets -inf."""
    users, places = pairs.users.unique(return_inverse=True)
    settings = settings | {"candidates": None}
    env = evaluation_env(policy, simulator, task, "evaluation", users, **settings).env
    return policy.order(Situation.in_env(env, env.reset()), places, pairs.items)


def first_slates(policy: Policy, env: TaskEnv) -> Tensor:
    """Start the env's episodes, and return the (B, K) slates that the policy shows first."""
    return env.step(policy.acting_in(env)(env.reset())).slate


def simulator_scores(env: TaskEnv, pairs: Pairs) -> tuple[Tensor, Tensor]:
    """Return the (R,) expected rewards and primary probabilities, as an episode starts."""
    found = []
    for users, items in zip(
        pairs.users.split(_CHUNK_ROWS), pairs.items.split(_CHUNK_ROWS), strict=True
    ):
        states = select(env.simulator.start_states, users), env.scenarios.initial_states(users)
        found.append(torch.cat(expected_rewards(env, users, *states, items[:, None]), 1))
    rewards, probabilities = torch.cat(found).double().T
    return rewards, probabilities


def row_rewards(rows: Histories, env: TaskEnv) -> Tensor | None:
    """Return the rows' (R,) rewards, or None if they lack an amount that the reward has."""
    rewards = (rows.feedback.float() @ env.reward_weights).double()
    if not env.amount_weights.any():
        return rewards
    return None if rows.amounts is None else rewards + rows.amounts @ env.amount_weights
