"""A custom scenario and a custom metric: users take to one tag once they have clicked it.

Score two policies under it:  python examples/tag_effect.py sims/kuairand
Train at each strength:       kuaisim run examples/tag_effect.yaml
"""

import sys

import torch

import kuaisim
from kuaisim.extend import Metric, Scenario


class TagEffect(Scenario):
    """The items with a tag are clicked more, and twice as much so after a first click on one."""

    class Options(Scenario.Options):
        tag: int = 3
        lift: float = 0.5

    def setup(self):
        self.tagged = self.simulator.catalogue.item_attribute("tag").has(self.options.tag)

    def start(self, users):
        return {"has_clicked": torch.zeros(len(users), dtype=torch.bool)}

    def step(self, state, interaction):
        clicked = (interaction.clicks * self.tagged[interaction.slate]).any(1)
        return {"has_clicked": state["has_clicked"] | clicked}

    def logit_shifts(self, state, users, items):
        return self.options.lift * self.tagged[items] * (1 + state["has_clicked"][:, None])


class TagShare(Metric):
    """The share of an episode's items that have the tag."""

    class Options(Metric.Options):
        tag: int = 3

    def measure(self, trajectories):
        tagged = self.simulator.catalogue.item_attribute("tag").has(self.options.tag)
        shares = tagged[trajectories.slates].float().mean(2)
        return (shares * trajectories.shown).sum(0) / trajectories.shown.sum(0)


if __name__ == "__main__":
    for policy in ("best_rate", "myopic_oracle"):
        for lift in (0, 1):
            settings = {"scenario": TagEffect(lift=lift), "metrics": [TagShare]}
            result = kuaisim.evaluate(policy, sys.argv[1], "session", users=256, **settings)
            share = result.metrics["metric/tag_share"]["mean"]
            print(f"{policy}, lift {lift}: {share:.0%} of its items have the tag")
