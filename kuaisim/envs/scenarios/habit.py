"""Habit, after Kleinberg et al. (2022): time spent is not always time well spent."""

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.envs.scenarios.base import Interaction, Scenario
from kuaisim.simulator.observation import HISTORY
from kuaisim.simulator.response import Noise, State


class Habit(Scenario):
    """Users come back when they are satisfied, and what shows it depends on their habit.

    An occasional user is satisfied by long views. A regular one watches out of habit and regrets
    it, and is satisfied by what they like. A user is regular after coming back the next day, and
    in their first session if their logged history is longer than the median user's, or has 50
    rows.

    Example:
        ```python
        from kuaisim.extend import Habit

        env = kuaisim.make("retention", "sims/kuairand", scenario=Habit(regular={"is_like": 1}))
        ```
    """

    class Options(Scenario.Options):
        occasional: dict[str, float] = Field({"long_view": 1})
        """What a doubling of each behaviour's count adds to an occasional user's satisfaction."""
        regular: dict[str, float] = Field({"long_view": -1, "is_like": 1})
        """The same, for a regular user."""
        spread: int = Field(0, ge=0, le=9)
        """Each user's habit outlasts a gap that is longer by a number of days drawn up to this."""

    options: Options

    def setup(self) -> None:
        catalogue = self.simulator.catalogue
        behaviours = catalogue.behaviours
        occasional = behaviours.weights(self.options.occasional)
        regular = behaviours.weights(self.options.regular)
        self._signals = torch.stack([occasional, regular])
        rewards = catalogue.dynamics_weights(self.settings.reward_weights) or behaviours.positives
        self._logged_reward = catalogue.base_rates @ catalogue.reward_weights(rewards)[0]
        lengths = self.simulator.histories.users.bincount(minlength=catalogue.n_users)
        # A user with a long history starts as a regular, as if they had come back after one day.
        self._first_gaps = torch.where(lengths > lengths.median().clamp_max(HISTORY - 1), 1, 2)

    def start(self, users: Tensor) -> State:
        state = {"longest_gap": torch.ones(len(users))}  # The days away that a habit outlasts.
        return self.next_session(state, self._first_gaps[users])

    def draw(self, state: State, noise: Noise) -> State:
        return state | {"longest_gap": 1 + ((self.options.spread + 1) * noise(1)[:, 0]).floor()}

    def step(self, state: State, interaction: Interaction) -> State:
        counts = state["counts"] + interaction.feedback.sum(1)
        return state | {"counts": counts, "shown": state["shown"] + interaction.slate.shape[1]}

    def next_session(self, state: State, days: Tensor) -> State:
        counts = torch.zeros(len(days), self._signals.shape[1])
        regular = (days <= state["longest_gap"]).long()
        return state | {"regular": regular, "counts": counts, "shown": torch.zeros(len(days))}

    def satisfaction(self, state: State, l_reward: Tensor) -> Tensor:
        """A session with the log's rates gives the log's mean reward, and so its return days."""
        usual = state["shown"][:, None] * self.simulator.catalogue.base_rates
        doublings = ((1 + state["counts"]) / (1 + usual)).log2()
        return self._logged_reward + (self._signals[state["regular"]] * doublings).sum(1)

    def metrics(self, state: State) -> dict[str, Tensor]:
        return {"regular": state["regular"]}

    def fusion_planner(self, state: State, users: Tensor) -> Tensor:
        """Rank by the behaviours that would satisfy the user now."""
        return self._signals[state["regular"]]
