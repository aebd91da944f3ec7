"""A custom leave rule: each dull request in a row makes leaving likelier.

Score two baselines under it:  python examples/leave_rule.py sims/kuairand
Train against it:               kuaisim run examples/leave_rule.yaml
"""

import sys

import torch

import kuaisim
from kuaisim.extend import LeaveRule


class Boredom(LeaveRule):
    """The state is how many requests in a row had an L-reward under one half."""

    def start(self, users):
        return torch.zeros(len(users))

    def step(self, state, l_reward, feedback, noise):
        streak = (state + 1) * (l_reward < 0.5)
        # Drawing with `noise`, the env's random numbers, keeps runs repeatable and paired.
        return streak, noise < 0.05 + 0.15 * streak


if __name__ == "__main__":
    for policy in ("random", "best_rate"):
        result = kuaisim.evaluate(policy, sys.argv[1], "session", leave="__main__:Boredom")
        print(f"{policy}: {result.metrics['session/depth']['mean']:.1f} requests a session")
