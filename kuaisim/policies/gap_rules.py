"""The search for the best fusion weights that depend only on a user's last return gap."""

from itertools import product

import torch
from torch import Tensor

from kuaisim.envs.base import TaskEnv
from kuaisim.policies.rehearsal import rehearsal_env, restart
from kuaisim.simulator.observation import GAP

_LONGEST_GAP = 3
"""The rule has a row for a first session, and for gaps of 1 day, 2 days, and this many or more."""
_USERS, _COMMON = 2048, 3
_STEP = 0.5


def weights_by_gap(rule: Tensor, observation: Tensor) -> Tensor:
    return rule[observation[:, GAP].clamp_max(_LONGEST_GAP)]


@torch.no_grad()
def best_gap_rule(env: TaskEnv) -> Tensor:
    """Return the (4, F) weights. Only a row's direction matters.

    The search tries every sign of the commonest behaviours, and each other one alone, and then
    changes one weight at a time. Each gap keeps the row after which its users came back soonest.
    """
    rehearsal = rehearsal_env(env, _USERS, action="fusion")
    axes = torch.eye(len(env.simulator.behaviours))
    axes = axes[env.simulator.catalogue.base_rates.argsort(descending=True)]
    common, rare = axes[:_COMMON], axes[_COMMON:]
    signs = [row for row in product((-1.0, 0.0, 1.0), repeat=len(common)) if any(row)]
    starts = torch.cat([torch.tensor(signs) @ common, rare, -rare])
    played: dict[tuple[float, ...], Tensor] = {}

    def days_under(rule: Tensor) -> Tensor:
        key = tuple(rule.flatten().tolist())
        if key not in played:
            played[key] = _return_days(rehearsal, rule)
        return played[key]

    def best_of(rules: Tensor) -> Tensor:
        """A row also decides which gap comes next, so rows that won apart may lose together."""
        winners = torch.stack([days_under(rule) for rule in rules]).argmin(0)
        whole, by_gap = rules[winners[-1]], rules[winners[:-1], torch.arange(1 + _LONGEST_GAP)]
        return min(whole, by_gap, key=lambda rule: float(days_under(rule)[-1]))

    best = best_of(starts[:, None].expand(-1, 1 + _LONGEST_GAP, -1))
    for axis in axes:
        best = best_of(torch.stack([_scaled(best + step * axis) for step in (0, _STEP, -_STEP)]))
    return best


def _scaled(rule: Tensor) -> Tensor:
    return rule / rule.abs().amax(1, keepdim=True).clamp_min(1e-6)


def _return_days(env: TaskEnv, rule: Tensor) -> Tensor:
    """Return the mean return day of the sessions under each row, and then that of all."""
    observation = restart(env)
    days, sessions = torch.zeros(2, len(rule))
    while env.active.any():
        rows = observation[:, GAP].clamp_max(_LONGEST_GAP)
        step = env.step(rule[rows])
        days.index_add_(0, rows, step.return_day.float())
        sessions.index_add_(0, rows, step.session_end.float())
        observation = step.observation
    return torch.cat([days / sessions.clamp_min(1), (days.sum() / sessions.sum())[None]])
