"""The rules that decide when a user ends a session, and when they come back."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.core.devices import can_synchronise
from kuaisim.core.errors import InputError
from kuaisim.core.plugins.loading import PluginKind
from kuaisim.envs.plugins import Plugin, check_step
from kuaisim.simulator.returns import CHURN, after_gap, draw_day

INITIAL_TEMPER, REQUESTS = 20, 5
"""The defaults of the env's settings, which also hold in a task that lacks the setting."""


class LeaveRule(Plugin, ABC):
    """Decides after each request who ends their session.

    Give a subclass as the env's setting `leave`, which in a file is `package.module:Class`. It can
    read `self.simulator`, the env's `self.settings`, and the `self.options` that it declares in a
    nested `Options` class.

    Example:
        ```python
        from kuaisim.extend import LeaveRule


        class Impatient(LeaveRule):
            def start(self, users):
                return torch.zeros(len(users))

            def step(self, state, l_reward, feedback, noise):
                streak = (state + 1) * (l_reward == 0)
                return streak, noise < 0.1 + 0.2 * streak


        result = kuaisim.evaluate("popular", "sims/kuairand", "session", users=64, leave=Impatient)
        print(result.metrics["session/depth"])
        ```
    """

    uses_noise: ClassVar[bool] = True
    """Whether a user leaves where `noise` is below a probability, which a scenario can shift."""

    @abstractmethod
    def start(self, users: Tensor) -> Tensor:
        """Return the state of the users with these (B,) indices as they begin a session."""

    @abstractmethod
    def step(
        self, state: Tensor, l_reward: Tensor, feedback: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the new state, and (B,) booleans that are true for the users who leave.

        `l_reward` is (B,), `feedback` is (B, K, F), and `noise` is (B,) uniform random numbers.
        """


class Temper(LeaveRule):
    """KuaiSim's rule. Temper falls by clip(2 - r, 0, 2) a request, and the user leaves below 1.

    Here r is the request's L-reward, and the temper starts at the setting `initial_temper`. It is
    the session task's default.

    Example:
        ```python
        env = kuaisim.make("session", "sims/kuairand", leave="temper", initial_temper=10)
        ```
    """

    uses_noise = False

    def start(self, users: Tensor) -> Tensor:
        temper = getattr(self.settings, "initial_temper", INITIAL_TEMPER)
        return torch.full(users.shape, temper, dtype=torch.float64)

    def step(
        self, state: Tensor, l_reward: Tensor, feedback: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        temper = state + (l_reward - 2).clamp_(-2, 0)
        # Rewards are sixths, so a temper of exactly 1 is common: rounding must not decide it.
        return temper, temper < 1 - 1e-4


class FixedLength(LeaveRule):
    """Every user leaves after the number of requests in the setting `requests`.

    It is the retention task's default. In the session task, which lacks that setting, it is 5.

    Example:
        ```python
        env = kuaisim.make("retention", "sims/kuairand", leave="fixed_length", requests=3)
        ```
    """

    uses_noise = False

    def start(self, users: Tensor) -> Tensor:
        return torch.zeros_like(users)

    def step(
        self, state: Tensor, l_reward: Tensor, feedback: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        return state + 1, state + 1 >= getattr(self.settings, "requests", REQUESTS)


class Probabilistic(LeaveRule):
    """After each request, the user leaves with probability sigmoid(bias - slope x L-reward).

    Example:
        ```python
        from kuaisim.extend import Probabilistic

        env = kuaisim.make("session", "sims/kuairand", leave=Probabilistic(bias=-2, slope=2))
        ```
    """

    class Options(LeaveRule.Options):
        bias: float = Field(-2.2, ge=-30, le=30)
        """The logit of leaving after a request with no reward."""
        slope: float = Field(1, ge=-100, le=100)
        """How far a unit of L-reward lowers that logit."""

    options: Options

    def start(self, users: Tensor) -> Tensor:
        return torch.zeros_like(users)

    def step(
        self, state: Tensor, l_reward: Tensor, feedback: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        return state, noise < (self.options.bias - self.options.slope * l_reward).sigmoid()


class FittedLeave(LeaveRule):
    """Users leave as they did in the log, by the request's number and its primary behaviour."""

    def setup(self) -> None:
        fitted = self.simulator.leave_model
        if fitted is None:
            raise InputError(
                "this simulator has no fitted leave rule. That needs a log of the items shown in "
                "at least 100 whole sessions, from `session_id` or `idle_minutes`."
            )
        device = self.simulator.similarity.device
        self._first_requests = torch.tensor(fitted.first_requests, device=device)
        self._biases = torch.tensor(fitted.biases, device=device)
        self._slope = fitted.slope or 0
        self._primary = self.simulator.catalogue.behaviours.primary_index

    def start(self, users: Tensor) -> Tensor:
        return torch.zeros_like(users)

    def step(
        self, state: Tensor, l_reward: Tensor, feedback: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        biases = self._biases[torch.bucketize(state, self._first_requests, right=True) - 1]
        logits = biases + self._slope * feedback[..., self._primary].mean(1)
        return state + 1, noise < logits.sigmoid()


LEAVE_RULES = PluginKind(
    "leave rule",
    LeaveRule,
    {
        "temper": Temper,
        "fixed_length": FixedLength,
        "probabilistic": Probabilistic,
        "fitted": FittedLeave,
    },
)


def most_requests(rule: LeaveRule, largest_reward: float) -> int | None:
    """Return the most requests that a session has under a built-in rule, if it sets a limit.

    No request's L-reward is above `largest_reward`. A subclass may leave in any other way.
    """
    if type(rule) is FixedLength:
        return getattr(rule.settings, "requests", REQUESTS)
    if type(rule) is Temper and largest_reward < 2:
        temper = getattr(rule.settings, "initial_temper", INITIAL_TEMPER)
        # The margin is wider than the one that `Temper.step` leaves for rounding.
        return int(min((temper - 1 + 1e-3) / (2 - largest_reward), 1e9)) + 1
    return None


def step_leave_rule(
    rule: LeaveRule, state: Tensor, l_reward: Tensor, feedback: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    # A custom rule may change its state in place, and a snapshot may share that tensor.
    state, leaves = rule.step(state.clone(), l_reward, feedback, noise)
    expected = f"a boolean tensor of shape ({len(noise)},) for who leaves"
    check_step(rule, state, leaves, len(noise), lambda values: values.dtype == torch.bool, expected)
    return state, leaves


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
        L-rewards, and a uniform number each. On a GPU, it is given everyone, and the other
        users' results are dropped.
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
