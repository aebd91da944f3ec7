"""Clickbait, after RecSim's long-term satisfaction env (Ie et al., 2019)."""

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.envs.scenarios.base import Interaction, Plan, Scenario
from kuaisim.simulator.response import Noise, State

_WORTH = 0.75
"""The planner takes a unit of satisfaction to be worth this many clicks on a whole slate."""


class Clickbait(Scenario):
    """Each item has a hidden quality. Clicks on poor items make a user leave sooner.

    A good item gets more of the other positive behaviours, such as likes, which a policy can see.

    Example:
        ```python
        from kuaisim.extend import Clickbait

        scenario = Clickbait(gain=1)
        env = kuaisim.make("session", "sims/kuairand", scenario=scenario, leave="probabilistic")
        ```
    """

    class Options(Scenario.Options):
        correlation: float = Field(-0.15, ge=-1, le=1)
        """The correlation of an item's click rate with its quality, whose variance is 1."""
        decay: float = Field(0.7, ge=0, le=1)
        """The share of the satisfaction that remains after a request."""
        gain: float = Field(0.6, ge=0)
        """What the slate's mean of click x quality adds to the satisfaction."""
        trace: float = Field(0.5, ge=0)
        """What a unit of quality adds to the logits of the other positive behaviours."""
        spread: float = Field(0, ge=0, le=10)
        """How far users disagree on what is poor. Each item has a second trait of variance 1,
        and each user adds it to the quality with a weight of this standard deviation."""
        seed: int = Field(0, ge=0, lt=2**63)
        """It decides the qualities, which are the same in training and in evaluation."""

    options: Options

    def setup(self) -> None:
        catalogue = self.simulator.catalogue
        correlation = self.options.correlation
        behaviours = catalogue.behaviours
        appeal = catalogue.item_rates[:, behaviours.primary_index].logit()
        appeal = (appeal - appeal.mean()) / appeal.std().clamp_min(1e-6)
        generator = torch.Generator().manual_seed(self.options.seed)
        drawn, self._second_trait = (
            torch.randn(len(appeal), generator=generator, device="cpu").to(appeal.device)
            for _ in range(2)
        )
        self.quality: Tensor = correlation * appeal + (1 - correlation**2) ** 0.5 * drawn
        traced = behaviours.weights(behaviours.positives | {behaviours.primary: 0})
        self._traces = self.options.trace * traced

    def start(self, users: Tensor) -> State:
        return {"satisfaction": torch.zeros(len(users)), "trait_weight": torch.zeros(len(users))}

    def draw(self, state: State, noise: Noise) -> State:
        return state | {"trait_weight": self.options.spread * torch.special.ndtri(noise(1)[:, 0])}

    def step(self, state: State, interaction: Interaction) -> State:
        consumed = (interaction.clicks * self._quality(state, interaction.slate)).mean(1)
        kept = self.options.decay * state["satisfaction"]
        return state | {"satisfaction": kept + self.options.gain * consumed}

    def logit_shifts(self, state: State, users: Tensor, items: Tensor) -> Tensor:
        return self._quality(state, items)[..., None] * self._traces

    def _quality(self, state: State, items: Tensor) -> Tensor:
        weights = state["trait_weight"][:, None]
        return self.quality.take(items).addcmul(weights, self._second_trait.take(items))

    def leave_shift(self, state: State) -> Tensor:
        return -state["satisfaction"]

    def metrics(self, state: State) -> dict[str, Tensor]:
        return {"satisfaction": state["satisfaction"]}

    def planner(self, state: State, plan: Plan) -> Tensor:
        """Add the satisfaction that an item is expected to give to its reward."""
        weight = _WORTH * self.options.strength * self.options.gain
        quality = self.quality.addcmul(state["trait_weight"][:, None], self._second_trait)
        return plan.values + weight * plan.clicks * quality
