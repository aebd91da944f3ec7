"""Stepping an env with an exploring algorithm."""

from typing import Any

import torch
from torch import Tensor

from kuaisim.algorithms.base import Algorithm, Exploration
from kuaisim.algorithms.common.batch import EXTRA, Columns, concatenate, take
from kuaisim.core.seeding import generator
from kuaisim.envs.base import TaskEnv


class Collector:
    """Gives rows by user and then by time, in the units that the algorithm learns from."""

    def __init__(self, env: TaskEnv, algorithm: Algorithm, seed: int) -> None:
        self.env, self._algorithm = env, algorithm
        self.episodes = 0
        """How many have ended."""
        self._observation = env.reset()
        everyone = torch.ones(env.users, dtype=torch.bool)
        self._exploration = Exploration(generator(seed, "exploration"), starting=everyone)
        self._unfinished: list[Columns] = []
        self._earned = torch.zeros(env.users)
        self._returns = torch.full((env.users,), torch.nan)

    @property
    def episode_returns(self) -> Tensor:
        """The env's total reward in the last finished episode of each row that has had one."""
        return self._returns[~self._returns.isnan()]

    def collect(self, steps: int) -> Columns:
        """Take `steps` steps. A session or episode that is wanted whole waits for its end."""
        columns = concatenate([*self._unfinished, *(self._step() for _ in range(steps))])
        columns = take(columns, columns["row"].argsort(stable=True))
        rows, unit = columns["row"], self._algorithm.learns_from
        ends = columns["terminated"] | columns["truncated"]
        if unit == "sessions":
            ends |= columns["session_end"]
        columns["first"] = (rows != rows.roll(1)) | ends.roll(1)
        columns["first"][0] = True
        if unit in ("sessions", "episodes"):
            whole = _followed_by_an_end(rows, ends, self.env.users)
            self._unfinished = [take(columns, (~whole).nonzero()[:, 0])]
            del self._unfinished[0]["first"]
            columns = take(columns, whole.nonzero()[:, 0])
        del columns["row"]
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
            "earned": self._earned,
            "returns": self._returns,
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.env.restore(snapshot["env"])
        self._observation, self._unfinished = snapshot["observation"], snapshot["unfinished"]
        self._earned, self._returns = snapshot["earned"], snapshot["returns"]
        state = {name: tensor.clone() for name, tensor in snapshot["state"].items()}
        randomness = torch.Generator().set_state(snapshot["generator"])
        self._exploration = Exploration(randomness, snapshot["starting"], state)

    @torch.inference_mode()
    def _step(self) -> Columns:
        observation, algorithm = self._observation, self._algorithm
        decision = algorithm.act(observation, self._exploration)
        step = self.env.step(decision.action)
        reward, immediate_reward, gamma = (
            step.reward,
            step.immediate_reward,
            algorithm.settings.gamma,
        )
        if algorithm.settings.reward is not None:
            immediate_reward = step.feedback.mean(1) @ algorithm.problem.reward_weights
            reward = reward if self.env.tier == "retention" else immediate_reward
        discount = (
            gamma * ~step.terminated if algorithm.one_discount else self.env.discount(step, gamma)
        )
        self._observation = step.observation
        self._exploration.starting = ended = step.terminated | step.truncated
        self.episodes += int(ended.sum())
        earned = self._earned + step.reward
        self._earned, self._returns = earned * ~ended, earned.where(ended, self._returns)
        return {
            "row": torch.arange(self.env.users),
            "observation": observation,
            # Copies, since the algorithm may hand out tensors that it goes on changing.
            "action": decision.action.clone(),
            **{EXTRA + name: column.clone() for name, column in decision.extras.items()},
            "slate": step.slate,
            "feedback": step.feedback.bool(),
            "reward": reward,
            "immediate_reward": immediate_reward,
            "discount": discount,
            "next_observation": step.final_observation,
            "terminated": step.terminated,
            "truncated": step.truncated,
            "session_end": step.session_end,
            "return_day": step.return_day,
        }


def _followed_by_an_end(rows: Tensor, ends: Tensor, users: int) -> Tensor:
    """Whether each step comes at or before its row's last end."""
    places = torch.arange(len(rows))
    last_ends = torch.full((users,), -1).scatter_reduce(0, rows[ends], places[ends], "amax")
    return places <= last_ends[rows]
