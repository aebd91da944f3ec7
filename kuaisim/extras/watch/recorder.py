"""Plays episodes as `evaluate` does, and keeps the hidden state that an evaluation drops."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kuaisim.core.devices import Subset
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.rules import LeaveRule, step_leave_rule
from kuaisim.envs.scenarios.active import ActiveScenarios, States
from kuaisim.envs.trajectories import Trajectories
from kuaisim.ranking.seen import seen_items

_BISECTIONS = 16


@dataclass
class HiddenStep:
    """What B users' requests did out of a policy's sight. None marks what the env does not have."""

    history: Tensor
    """(B, H) the items in the visible history before the request."""
    states_before: States
    leave_before: Tensor | None
    states_after: States
    """The scenarios' states after the feedback, before a new session changes them."""
    leave_after: Tensor | None = None
    leave_probability: Tensor | None = None
    """(B,) under a rule that draws at random, with the scenarios' shifts."""
    leave_noise: Tensor | None = None
    """(B,) the rule's random numbers, before the scenarios' shifts."""
    rule_leaves: Tensor | None = None
    """(B,) who leaves by the task's own rule."""
    leaves: Tensor | None = None
    """(B,) who leaves by that rule or by a scenario's `exit_probability`."""
    l_reward: Tensor | None = None
    """(B,) the L-reward that the rules get, which leaves out any amounts."""
    satisfaction: Tensor | None = None
    """(B,) what the return rule got, for the users whose sessions ended."""
    logit_shifts: Tensor | None = None
    """(B, K, F) what the scenarios added to the logits of the slates' items."""


@dataclass(frozen=True)
class Recording:
    trajectories: Trajectories
    steps: list[HiddenStep]


class _RecordedScenarios(ActiveScenarios):
    """The env passes each stage of a request through its scenarios, so they can record it."""

    current: HiddenStep

    def step(self, slates: Tensor, feedback: Tensor, l_reward: Tensor) -> None:
        super().step(slates, feedback, l_reward)
        self.current.states_after, self.current.l_reward = self.states, l_reward

    def leave_noise(self, noise: Tensor) -> Tensor:
        self.current.leave_noise = noise
        return super().leave_noise(noise)

    def with_exits(self, leaves: Tensor) -> Tensor:
        self.current.rule_leaves, self.current.leaves = leaves, super().with_exits(leaves)
        return self.current.leaves

    def satisfaction(self, rows: Subset, l_reward: Tensor) -> Tensor:
        values = super().satisfaction(rows, l_reward)
        if any(self.defining("satisfaction")):
            self.current.satisfaction = rows.put(torch.zeros(len(self.current.history)), values)
        return values


def record(env: TaskEnv, act: Callable[[Tensor], object]) -> Recording:
    """Play one episode for each user of an env that has not been reset yet."""
    plain, behaviours = env.scenarios, env.simulator.catalogue.behaviours
    primary = behaviours.weights({behaviours.primary: 1})
    env.scenarios = recorded = _RecordedScenarios(plain.scenarios, env.cohort, primary)
    steps: list[HiddenStep] = []

    def recording_act(observation: Tensor) -> object:
        history = seen_items(env.with_session(observation)).clone()
        leave = env.snapshot()["_task_state"].get("leave")
        recorded.current = HiddenStep(history, recorded.states, leave, recorded.states)
        steps.append(recorded.current)
        return act(observation)

    trajectories = Trajectories.play(env, recording_act)
    # The plug-ins are called again only now, so that these calls cannot change the episodes.
    rule = env.leave_rule
    for step, slates, feedback in zip(
        steps, trajectories.slates, trajectories.feedback, strict=True
    ):
        step.logit_shifts = plain.logit_shifts(step.states_before, trajectories.users, slates)
        if rule is not None:
            plain.states = step.states_after
            _add_leave_rule(step, rule, plain, feedback.float())
    return Recording(trajectories, steps)


def _add_leave_rule(
    step: HiddenStep, rule: LeaveRule, scenarios: ActiveScenarios, feedback: Tensor
) -> None:
    """The env resets the rule's state when a session ends, so the rule's step is repeated here."""
    before, l_reward, drawn = step.leave_before, step.l_reward, step.leave_noise
    assert before is not None
    assert l_reward is not None
    assert drawn is not None

    def outcome(noise: Tensor) -> tuple[Tensor, Tensor]:
        return step_leave_rule(rule, before, l_reward, feedback, scenarios.leave_noise(noise))

    step.leave_after = outcome(drawn)[0]
    if not rule.uses_noise:
        return
    # A rule does not return its probability. That is the noise at which its answer changes.
    boundary, width = torch.zeros_like(drawn), 1.0
    leaves_at_zero = outcome(boundary + 2.0 ** -(_BISECTIONS + 1))[1]
    for _ in range(_BISECTIONS):
        width /= 2
        boundary = boundary + width * (outcome(boundary + width)[1] == leaves_at_zero)
    step.leave_probability = boundary.where(leaves_at_zero, 1 - boundary).round(decimals=4)
