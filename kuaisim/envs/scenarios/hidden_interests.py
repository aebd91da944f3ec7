"""Hidden interests, after RecSim's interest exploration env (Ie et al., 2019)."""

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.envs.scenarios.base import TopicScenario
from kuaisim.simulator.response import Noise, State


class HiddenInterests(TopicScenario):
    """Each episode's user has an affinity for each topic, which only their feedback reveals.

    It stands in for the taste that a sparse log cannot show. A slate has no later cost.

    Example:
        ```python
        from kuaisim.extend import HiddenInterests

        env = kuaisim.make("session", "sims/kuairand", scenario=HiddenInterests(spread=0.5))
        ```
    """

    class Options(TopicScenario.Options):
        spread: float = Field(1, ge=0, le=10)
        """The standard deviation of an affinity, which is added to the click logits."""

    options: Options

    def start(self, users: Tensor) -> State:
        return {"affinity": torch.zeros(len(users), self.n_topics)}

    def draw(self, state: State, noise: Noise) -> State:
        return {"affinity": self.options.spread * torch.special.ndtri(noise(self.n_topics))}

    def logit_shifts(self, state: State, users: Tensor, items: Tensor) -> Tensor:
        return self.of_items(state["affinity"], items)

    def why_idle(self, requests: int) -> str | None:
        if len(self.topics.unique()) == 1:
            return f"All items have the same {self.options.attribute}, so there is only one topic."
        return None
