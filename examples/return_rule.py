"""A custom return rule: users remember, so a poor session also delays the later returns.

Score two baselines under it:  python examples/return_rule.py sims/kuairand
Train against it:               kuaisim run examples/return_rule.yaml
"""

import sys

import torch

import kuaisim
from kuaisim.extend import ReturnRule, draw_day


class Goodwill(ReturnRule):
    """The state is an exponential moving average of the sessions' L-rewards."""

    def start(self, users):
        return torch.full((len(users),), 0.75)

    def step(self, state, users, l_reward, noise):
        goodwill = 0.7 * state + 0.3 * l_reward
        hazard = torch.sigmoid(2 * self.settings.lambda_ * (goodwill - 0.75))
        return goodwill, draw_day(hazard[:, None].expand(-1, 10), noise)  # One hazard a day.


if __name__ == "__main__":
    for policy in ("random", "click_only"):
        result = kuaisim.evaluate(policy, sys.argv[1], "retention", returns="__main__:Goodwill")
        print(f"{policy}: back in {result.metrics['retention/return_day']['mean']:.2f} days")
