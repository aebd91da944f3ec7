"""Scores by which a policy, or the simulator, ranks given rows of each user."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kuaisim.data.history import Histories
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.rng import Purpose
from kuaisim.evaluation.evaluate import Resolved, actor, evaluation_env
from kuaisim.policies.oracles import expected_rewards
from kuaisim.policies.resolve import ExternalRanker
from kuaisim.ranking.candidates import Candidates
from kuaisim.simulator.observation import USER
from kuaisim.simulator.response import select
from kuaisim.simulator.simulator import Simulator

_CHUNK_ROWS = 8192


def policy_scores(
    policy: Resolved, simulator: Simulator, task: str, settings: dict[str, Any], rows: Histories
) -> Tensor:
    """Return (R,) scores at the start of an episode. An item that is never listed gets -inf.

    Most policies give slates and no scores. Such a policy is held to each user's items, and asked
    again with those that it has not yet listed, until it lists no more.
    """
    users = rows.users.unique()
    settings = settings | {"candidates": None}
    env = evaluation_env(policy, simulator, task, users=len(users), **settings).env
    env.cohort.pool = users
    observation = env.reset()
    places = observation[:, USER].argsort()[torch.searchsorted(users, rows.users)]
    if isinstance(policy, ExternalRanker):
        return policy.scores(observation, places, rows.items, env.settings.slate_size)

    act, noise = actor(policy, env), partial(env.cohort.noise, Purpose.POOL)
    scores, listed = torch.full((len(rows),), -torch.inf, dtype=torch.float64), 0
    while (left := scores.isinf()).any():
        sizes = (rows.n_users, simulator.n_items)
        env.restrict(Candidates.of_pairs(rows.users[left], rows.items[left], *sizes))
        action = act(observation)
        if env.actions.kind == "slate":  # The env would fill in the items that it did not list.
            slates = torch.tensor(np.asarray(action))
        else:
            checked = env.actions.checked(action, env.users, env.device)
            slates = env.actions.slates(checked, env.for_ranking(observation), noise)
        found, position = (slates[places] == rows.items[:, None]).max(1)
        if not (found := found & left).any():
            break
        scores[found] = -(listed + position[found]).double()
        listed += slates.shape[1]
    return scores


def simulator_scores(env: TaskEnv, rows: Histories) -> tuple[Tensor, Tensor]:
    """Return the rows' (R,) expected rewards and primary probabilities, as an episode starts."""
    found = []
    for users, items in zip(
        rows.users.split(_CHUNK_ROWS), rows.items.split(_CHUNK_ROWS), strict=True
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
