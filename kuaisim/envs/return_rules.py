"""The rules that decide when a user comes back after a session."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from kuaisim.core.devices import can_synchronise
from kuaisim.core.errors import InputError
from kuaisim.core.plugins.loading import PluginKind
from kuaisim.envs.plugins import Plugin, check_step
from kuaisim.simulator.returns import CHURN, after_gap, draw_day


class ReturnRule(Plugin, ABC):
    """Decides after each session on which day the user comes back.

    Give a subclass as the retention task's setting `returns`, which in a file is
    `package.module:Class`. It can read `self.simulator`, the env's `self.settings`, and the
    `self.options` that it declares in a nested `Options` class.

    Example:
        ```python
        from kuaisim.extend import ReturnRule, draw_day


        class Daily(ReturnRule):
            def start(self, users):
                return torch.zeros(len(users))

            def step(self, state, users, l_reward, noise):
                hazards = (l_reward - 1).sigmoid()[:, None].expand(-1, 10)
                return state, draw_day(hazards, noise)


        result = kuaisim.evaluate("uniform", "sims/kuairand", "retention", users=64, returns=Daily)
        print(result.metrics["retention/return_day"])
        ```
    """

    @abstractmethod
    def start(self, users: Tensor) -> Tensor:
        """Return the state of the users with these (B,) indices as they begin an episode."""

    @abstractmethod
    def step(
        self, state: Tensor, users: Tensor, l_reward: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the new state, and (B,) return days from 1 to 11, where 11 is churn.

        It is given only the users whose sessions just ended: their indices, their sessions' mean
        L-rewards, and a uniform number each. On a GPU or when compiled, it is given everyone, and
        the other users' results are dropped.
        """


class FittedReturn(ReturnRule):
    """Adds lambda x (the session's mean L-reward - the log's) to each fitted hazard's logit.

    A hazard is the probability of returning on a day, given no earlier return. Lambda is the env's
    setting `lambda_`. This rule is the retention task's default.

    Example:
        ```python
        env = kuaisim.make("retention", "sims/kuairand", returns="fitted", lambda_=2)
        ```
    """

    def setup(self) -> None:
        simulator = self.simulator
        if simulator.returns is None:
            raise InputError(
                f"{simulator.name} has no user ids or no timestamps, so its simulator has no "
                "return model. Use the listwise or session task, or name a custom return rule in "
                "env.returns."
            )
        self._model = simulator.returns
        catalogue = simulator.catalogue
        given = catalogue.dynamics_weights(self.settings.reward_weights)
        weights = given or catalogue.behaviours.positives
        self._logged_reward = catalogue.base_rates @ catalogue.reward_weights(weights)[0]

    def start(self, users: Tensor) -> Tensor:
        return self._model.logged_activity[users]

    def step(
        self, state: Tensor, users: Tensor, l_reward: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        effect = self.settings.lambda_ * (l_reward - self._logged_reward)
        days = draw_day((self._model(users, state) + effect[:, None]).sigmoid(), noise)
        return after_gap(state, days), days


RETURN_RULES = PluginKind("return rule", ReturnRule, {"fitted": FittedReturn})


def step_return_rule(
    rule: ReturnRule, state: Tensor, users: Tensor, l_reward: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    state, days = rule.step(state, users, l_reward, noise)
    expected = f"a tensor of shape ({len(users)},) of whole days from 1 to {CHURN}"
    check_step(rule, state, days, len(users), _are_days, expected)
    return state, days.long()


def _are_days(days: Tensor) -> bool:
    return not can_synchronise() or torch.equal(days, days.long().clamp(1, CHURN).to(days.dtype))
