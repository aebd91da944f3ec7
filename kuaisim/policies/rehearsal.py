"""Episodes on which a baseline prepares itself. Neither training nor evaluation has them."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from kuaisim.core.seeding import derive_seed
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.rewards import expected_rewards
from kuaisim.envs.settings import TaskSettings
from kuaisim.policies.base import Situation
from kuaisim.ranking.topk import users_at_once
from kuaisim.simulator.observation import USER
from kuaisim.simulator.response import select

_SEED = derive_seed(0, "rehearsal") % 2**31
_SAMPLED_PAIRS, _FEWEST_SAMPLED, _MOST_SAMPLED = 2**24, 64, 8192


def rehearsal_env(
    env: TaskEnv,
    users: int,
    kind: type[TaskEnv] | None = None,
    settings: TaskSettings | None = None,
    action: str = "slate",
) -> TaskEnv:
    """Return an env like this one, but for any other `kind` or `settings`. It has been reset."""
    given = env.simulator, settings or env.settings
    made = (kind or type(env))(*given, users=users, seed=_SEED, action=action, autoreset=False)
    made.draws_amounts = False
    restart(made)
    return made


def restart(env: TaskEnv) -> Tensor:
    """Begin the same episodes again, so that differences between policies are precise."""
    return env.reset(_SEED)


def play(
    env: TaskEnv, observation: Tensor, choose: Callable[[Situation], Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Play on from a reset. Yield each step's (B,) rewards, and the rows that took part in it."""
    while env.active.any():
        situation = Situation.in_env(env, observation)
        slates = torch.zeros(env.users, situation.slate_size, dtype=torch.int64)
        slates[situation.asked] = choose(situation)
        step = env.step(slates)
        observation = step.observation
        yield step.reward, situation.asked


def mean_return(env: TaskEnv, choose: Callable[[Situation], Tensor]) -> float:
    """Play the env's episodes, and return the listwise or the session task's primary metric."""
    total, requests = 0.0, 0
    for rewards, rows in play(env, restart(env), choose):
        total, requests = total + float(rewards.sum()), requests + len(rows)
    return total / (requests if env.tier == "request" else env.users)


def prior_rewards(
    env: TaskEnv, users: Tensor, items: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return `expected_rewards` for these users, before an episode draws what it hides of them."""
    states = select(env.simulator.start_states, users), env.scenarios.initial_states(users)
    return expected_rewards(env, users, *states, items)


def true_rewards(env: TaskEnv, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return `expected_rewards` of all N items, as new ones, for these rows of an env."""
    users = env.cohort.observation[rows, USER].long()
    return expected_rewards(env, users, select(env.cohort.state, rows), env.scenarios.select(rows))


def sampled_rewards(env: TaskEnv) -> tuple[Tensor, Tensor, Tensor]:
    """Draw P episodes. Return their users, and the (P, N) true rewards and clicks at the start."""
    n_items = env.simulator.n_items
    count = min(max(_SAMPLED_PAIRS // n_items, _FEWEST_SAMPLED), _MOST_SAMPLED)
    sample, groups = rehearsal_env(env, count), torch.arange(count).split(users_at_once(n_items))
    rewards, clicks = zip(*(true_rewards(sample, rows) for rows in groups), strict=True)
    return sample.cohort.observation[:, USER].long(), torch.cat(rewards), torch.cat(clicks)
