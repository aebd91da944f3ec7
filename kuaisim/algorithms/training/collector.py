"""Collects experience by stepping an env with an exploring algorithm."""

from typing import Any

import torch
from torch import Tensor

from kuaisim.algorithms.base import Algorithm, Exploration
from kuaisim.algorithms.common.batch import EXTRA, Columns, concatenate, take
from kuaisim.core.seeding import generator
from kuaisim.envs.base import TaskEnv

_LARGEST_AMOUNT = 10
"""A learner sees at most this many times an amount's scale, so that one huge order is no shock."""


class TrainingSignal:
    def __init__(self, algorithm: Algorithm, tier: str) -> None:
        self._problem, self._keeps_task_reward = algorithm.problem, tier == "retention"
        catalogue = self._problem.catalogue
        self.has_amounts = len(self._problem.reward_weights) > len(catalogue.behaviours)
        self._scales = torch.tensor([*catalogue.amounts.values()])
        self._reweighs = self.has_amounts or algorithm.settings.reward is not None

    def __call__(
        self,
        feedback: Tensor,
        amounts: Tensor,
        reward: Tensor | None = None,
        immediate_reward: Tensor | None = None,
    ) -> Columns:
        """Return those columns of a `Batch`. Rewards that are not given follow from the weights."""
        if self.has_amounts:
            feedback = torch.cat([feedback, (amounts / self._scales).clamp_max(_LARGEST_AMOUNT)], 2)
        if self._reweighs or immediate_reward is None:
            immediate_reward = feedback.mean(1) @ self._problem.reward_weights
            reward = reward if self._keeps_task_reward else None
        return {
            "feedback": feedback if self.has_amounts else feedback.bool(),
            "reward": immediate_reward if reward is None else reward,
            "immediate_reward": immediate_reward,
        }


class Collector:
    """Returns rows sorted by user and then by time, in the units that `learns_from` names."""

    def __init__(self, env: TaskEnv, algorithm: Algorithm, seed: int) -> None:
        self.env, self._algorithm = env, algorithm
        self.finished_episodes = torch.zeros((), dtype=torch.int64)
        self.users = env.users
        self._signal = TrainingSignal(algorithm, env.tier)
        if self._signal.has_amounts:
            env.draws_amounts = True
        self._observation = env.reset()
        everyone = torch.ones(env.users, dtype=torch.bool)
        self._exploration = Exploration(
            generator(seed, "exploration", device=env.device), starting=everyone
        )
        self._unfinished: list[Columns] = []
        self._running_rewards = torch.zeros(env.users)
        self._episode_rewards = torch.full((env.users,), torch.nan)

    @property
    def episode_returns(self) -> Tensor:
        """The env's total reward in the last finished episode of each slot that has had one."""
        return self._episode_rewards[~self._episode_rewards.isnan()]

    def collect(self, steps: int) -> Columns:
        """Take `steps` steps. If sessions or episodes must be whole, unfinished ones wait."""
        columns = concatenate([*self._unfinished, *(self._step() for _ in range(steps))])
        columns = take(columns, columns["slot"].argsort(stable=True))
        slots, unit = columns["slot"], self._algorithm.learns_from
        ends = columns["terminated"] | columns["truncated"]
        if unit == "sessions":
            ends |= columns["session_end"]
        columns["first"] = (slots != slots.roll(1)) | ends.roll(1)
        columns["first"][:1].fill_(True)
        if unit in ("sessions", "episodes"):
            whole = _followed_by_an_end(slots, ends, self.env.users)
            self._unfinished = [take(columns, (~whole).nonzero()[:, 0])]
            del self._unfinished[0]["first"]
            columns = take(columns, whole.nonzero()[:, 0])
        del columns["slot"]
        return columns

    def snapshot(self) -> dict[str, Any]:
        exploration = self._exploration
        return {
            "env": self.env.snapshot(),
            "observation": self._observation,
            "generator": exploration.generator.get_state(),
            "starting": exploration.starting,
            "state": {name: tensor.clone() for name, tensor in exploration.state.items()},
            "unfinished": self._unfinished,
            "running_rewards": self._running_rewards,
            "episode_rewards": self._episode_rewards,
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.env.restore(snapshot["env"])
        self._observation, self._unfinished = snapshot["observation"], snapshot["unfinished"]
        self._running_rewards = snapshot["running_rewards"]
        self._episode_rewards = snapshot["episode_rewards"]
        state = {name: tensor.clone() for name, tensor in snapshot["state"].items()}
        randomness = self._exploration.generator.set_state(snapshot["generator"].cpu())
        self._exploration = Exploration(randomness, snapshot["starting"], state)

    @torch.inference_mode()
    def _step(self) -> Columns:
        observation, algorithm = self._observation, self._algorithm
        decision = algorithm.act(observation, self._exploration)
        step = self.env.step(decision.action)
        gamma = algorithm.settings.gamma
        discount = (
            gamma * ~step.terminated if algorithm.one_discount else self.env.discount(step, gamma)
        )
        self._observation = step.observation
        self._exploration.starting = ended = step.terminated | step.truncated
        self.finished_episodes = self.finished_episodes + ended.sum()
        total = self._running_rewards + step.reward
        self._running_rewards = total * ~ended
        self._episode_rewards = total.where(ended, self._episode_rewards)
        return {
            "slot": torch.arange(self.env.users),
            "observation": observation,
            # These are copied, since the algorithm may return tensors that it later changes.
            "action": decision.action.clone(),
            **{EXTRA + name: column.clone() for name, column in decision.extras.items()},
            "slate": step.slate,
            **self._signal(step.feedback, step.amounts, step.reward, step.immediate_reward),
            "discount": discount,
            "next_observation": step.final_observation,
            "terminated": step.terminated,
            "truncated": step.truncated,
            "session_end": step.session_end,
            "return_day": step.return_day,
        }


def _followed_by_an_end(slots: Tensor, ends: Tensor, users: int) -> Tensor:
    """Return whether each step comes at or before its slot's last end."""
    positions = torch.arange(len(slots))
    last_ends = torch.full((users,), -1).scatter_reduce(0, slots[ends], positions[ends], "amax")
    return positions <= last_ends[slots]
