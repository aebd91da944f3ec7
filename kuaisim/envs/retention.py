"""The retention task."""

from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from kuaisim.core.devices import Subset
from kuaisim.core.errors import InputError
from kuaisim.core.plugins.loading import Choice
from kuaisim.envs.base import MAX_REQUESTS, TaskEnv
from kuaisim.envs.paper import GeometricReturn
from kuaisim.envs.rng import Purpose
from kuaisim.envs.rules import LEAVE_RULES, REQUESTS, RETURN_RULES, FittedReturn, step_return_rule
from kuaisim.envs.settings import TaskSettings
from kuaisim.envs.step import Outcome, Step
from kuaisim.simulator.observation import GAP, REQUEST, SESSION, USER
from kuaisim.simulator.response import State
from kuaisim.simulator.returns import CHURN, HORIZON, extrapolation_notes


class RetentionSettings(TaskSettings):
    sessions: int = Field(6, ge=1, le=MAX_REQUESTS)
    """The number of sessions in an episode, unless the user churns."""
    requests: int = Field(REQUESTS, ge=1, le=MAX_REQUESTS)
    """The number of requests in a session, unless `leave` names a rule."""
    lambda_: float = Field(1, ge=-100, le=100)
    """What a unit of a session's mean L-reward adds to the logit of each day's hazard."""
    retention_window: int = Field(1, ge=1, le=HORIZON)
    """`retention/user_retention` counts the returns within this many days."""
    leave: Choice | None = None
    """The leave rule: a built-in name or `package.module:Class`. By default it is
    `fixed_length`."""
    returns: Choice | None = None
    """The return rule: `fitted` or `package.module:Class`. By default it is the preset's."""

    _leave_rule = LEAVE_RULES.one("leave")
    _return_rule = RETURN_RULES.one("returns")

    @model_validator(mode="after")
    def _check_lambda_is_used(self) -> Self:
        if self.preset == "paper" and self.lambda_ != 1 and not self.returns:
            raise InputError("the paper preset's return rule has no lambda_. Remove that key.")
        return self


class RetentionEnv(TaskEnv):
    """Bring a user back soon, session after session.

    Action: F fusion weights in [-1, 1], one for each behaviour's score of the production ranker.
        Slates and hyper-actions work too, and choose from the whole catalogue.
    Observation: the user, their progress, their last gap and their last 50 items with feedback.
    Reward: (11 - return day) / 10 at a session's end, and otherwise 0. Churn is day 11.
    Start: a logged user's profile, whole history and gaps between sessions.
    End: termination after 6 sessions of 5 requests, or at churn.
    Arguments: those of `RetentionSettings`.
    """

    name = "retention"
    env_id = "KuaiSim/Retention-v0"
    settings_type = RetentionSettings
    action_kinds = ("fusion", "slate", "hyper")
    vector_action = "fusion"
    tier = "retention"
    primary_metric = "retention/return_day"
    lower_is_better = True

    settings: RetentionSettings

    def discount(self, step: Step, gamma: float) -> Tensor:
        """The discount is 1 inside a session, and `gamma` from one to the next."""
        return torch.where(step.session_end, gamma, 1.0) * ~step.terminated

    def notes(self) -> list[str]:
        notes = super().notes()
        report = self.simulator.report
        if isinstance(self._rules["returns"], FittedReturn) and report is not None:
            notes += extrapolation_notes(report.returns)
        if self.settings.returns or self.settings.lambda_ != 1:  # The caller has chosen the scale.
            return notes
        premise = "The return rule assumes the default's scale, so"
        return notes + self._reward_scale_notes(
            too_large=f"{premise} a session's effect on returning is exaggerated.",
            too_small=f"{premise} returning hardly depends on what users are shown.",
        )

    def _build_rules(self) -> dict[str, Any]:
        settings = self.settings
        arguments = (self.simulator, settings)
        leave = LEAVE_RULES.build(settings.leave or "fixed_length", *arguments)
        if settings.preset == "paper" and not settings.returns:
            return {"leave": leave, "returns": GeometricReturn(*arguments)}
        returns = RETURN_RULES.build(settings.returns or "fitted", *arguments)
        return {"leave": leave, "returns": returns}

    def _initial_state(self, users: Tensor) -> State:
        return super()._initial_state(users) | {"reward": torch.zeros(len(users))}

    def _advance_counters(self, observation: Tensor, outcome: Outcome) -> None:
        """A user who returns starts their next session."""
        returning = outcome.session_end & ~outcome.terminated
        observation[:, REQUEST] = (observation[:, REQUEST] + 1) * ~returning
        observation[:, SESSION] += returning
        observation[:, GAP] = outcome.return_day.where(returning, observation[:, GAP])

    def _outcome(self, l_reward: Tensor, feedback: Tensor) -> Outcome:
        observation = self.cohort.observation
        requests = observation[:, REQUEST] + 1
        noise = self.cohort.noise(Purpose.ENDINGS, 2)
        leave_state, leaves = self._leaves(l_reward, feedback, noise[:, 0])
        # The safety limit ends only the session here, so that every session has a return day.
        leaves = leaves | (requests >= MAX_REQUESTS)
        session_reward = self._task_state["reward"] + l_reward
        return_state = self._task_state["returns"]
        return_day = torch.zeros(self.users, dtype=torch.int64)
        leavers = Subset(leaves)
        if not leavers.is_empty:
            users = leavers.of(observation[:, USER]).long()
            uniform = leavers.of(noise[:, 1])
            rule = self._rules["returns"]
            if isinstance(rule, GeometricReturn):  # The paper's rule sees only the last request.
                satisfaction = self.scenarios.satisfaction(leavers, leavers.of(l_reward))
                days = rule.days(leavers.of_state(self.cohort.state), satisfaction, uniform)
            else:
                mean_reward = leavers.of(session_reward / requests)
                satisfaction = self.scenarios.satisfaction(leavers, mean_reward)
                state = leavers.of(return_state).clone()
                state, days = step_return_rule(rule, state, users, satisfaction, uniform)
                return_state = leavers.put(return_state, state)
            self.scenarios.next_session(leavers, days)
            return_day = leavers.put(return_day, days)
            leave_state = leavers.put(leave_state, self._rules["leave"].start(users))
        self._task_state = {
            "leave": leave_state,
            "returns": return_state,
            "reward": session_reward * ~leaves,
        }
        is_last_session = observation[:, SESSION] + 1 >= self.settings.sessions
        terminated = leaves & (is_last_session | (return_day == CHURN))
        reward = (CHURN - return_day) / HORIZON * leaves
        return Outcome(reward, leaves, terminated, return_day)
