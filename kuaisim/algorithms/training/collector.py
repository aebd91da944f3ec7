"""Collects experience by stepping an env with an exploring algorithm."""

from typing import Any

import torch
from torch import Tensor

from kuaisim.algorithms.base import Algorithm, Exploration
from kuaisim.algorithms.common.batch import EXTRA, ROWS_BACK, Columns, concatenate, take
from kuaisim.algorithms.settings import GroupSettings
from kuaisim.core.seeding import generator, in_fixed_order
from kuaisim.envs.base import TaskEnv
from kuaisim.ranking.seen import carried_over, narrowed
from kuaisim.simulator.response import select

_LARGEST_AMOUNT = 10
"""A learner sees at most this many times an amount's scale, so that one huge order is no shock."""


class TrainingSignal:
    """Turns the users' responses into the feedback and the rewards that an algorithm trains on."""

    def __init__(self, algorithm: Algorithm, tier: str) -> None:
        self._problem = algorithm.problem
        # The retention task rewards the return day, which no weights of behaviours can give.
        self._keeps_task_reward = tier == "retention"
        catalogue = self._problem.catalogue
        self.has_amounts = len(self._problem.reward_weights) > len(catalogue.behaviours)
        self._scales = torch.tensor([*catalogue.amounts.values()])
        self._has_own_weights = self.has_amounts or algorithm.settings.reward is not None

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
        if self._has_own_weights or immediate_reward is None:
            immediate_reward = feedback.mean(1) @ self._problem.reward_weights
            if not self._keeps_task_reward:
                reward = immediate_reward
        return {
            "feedback": feedback if self.has_amounts else feedback.bool(),
            "reward": immediate_reward if reward is None else reward,
            "immediate_reward": immediate_reward,
        }


class Collector:
    """Steps an env, and returns rows that are sorted by user and then by time.

    A slot is a place in the env's batch of users. When its user leaves, another takes it.
    """

    def __init__(self, env: TaskEnv, algorithm: Algorithm, seed: int) -> None:
        self.env = env
        self.users = env.users
        self._algorithm = algorithm
        self._signal = TrainingSignal(algorithm, env.tier)
        if self._signal.has_amounts:
            env.draws_amounts = True
        self._observation = env.reset()
        everyone = torch.ones(env.users, dtype=torch.bool)
        self._exploration = Exploration(
            generator(seed, "exploration", device=env.device), starting=everyone
        )
        self._unfinished: list[Columns] = []
        if algorithm.learns_from == "groups":
            self._regroup(ended=~everyone)

    def collect(self, steps: int) -> Columns:
        """Take `steps` steps. If sessions or episodes must be whole, unfinished ones wait."""
        columns = concatenate([*self._unfinished, *(self._step() for _ in range(steps))])
        columns = take(columns, columns["slot"].argsort(stable=True))
        slots = columns["slot"]
        unit = self._algorithm.learns_from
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
        if unit == "groups":
            ends = ends.view(self.users, steps)
            columns[EXTRA + ROWS_BACK] = self._rows_back(ends)
            self._regroup(ended=ends.any(1))
        del columns["slot"]
        return columns

    def _first_slots(self) -> Tensor:
        """Return the (B,) first slot of each slot's group."""
        settings = self._algorithm.settings
        assert isinstance(settings, GroupSettings)
        return torch.arange(self.users) // settings.group_size * settings.group_size

    def _regroup(self, ended: Tensor) -> None:
        """Make each group's slots copies of one of them. It is drawn, so that every user is met.

        A slot whose episode has `ended` begins the next one afresh. Otherwise the first requests
        of episodes would seldom be part of a rollout.
        """
        firsts = self._first_slots()
        sizes = torch.zeros_like(firsts).index_add_(0, firsts, torch.ones_like(firsts))
        draws = torch.randint(2**31, (self.users,), generator=self._exploration.generator)
        sources = firsts + draws[firsts] % sizes[firsts]
        self._observation = self.env.branch(sources, renewed=ended)
        exploration = self._exploration
        exploration.starting = (exploration.starting | ended)[sources]
        exploration.state = select(exploration.state, sources)

    def _rows_back(self, ends: Tensor) -> Tensor:
        """Given the (B, T) ends of episodes, return `ROWS_BACK` for the B x T rows."""
        is_over = ends.cumsum(1) > ends.long()
        slots = torch.arange(self.users)[:, None].expand_as(ends)
        groups = self._first_slots()[:, None].expand_as(ends)
        present = slots.masked_fill(is_over, self.users)
        firsts = torch.full_like(present, self.users).scatter_reduce(0, groups, present, "amin")
        slots_back = (slots - firsts.gather(0, groups)).masked_fill(is_over, 0)
        return slots_back.flatten() * ends.shape[1]

    def snapshot(self) -> dict[str, Any]:
        exploration = self._exploration
        return {
            "env": self.env.snapshot(),
            "observation": self._observation,
            "generator": exploration.generator.get_state(),
            "starting": exploration.starting,
            "state": {name: tensor.clone() for name, tensor in exploration.state.items()},
            "unfinished": self._unfinished,
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.env.restore(snapshot["env"])
        self._observation = snapshot["observation"]
        self._unfinished = snapshot["unfinished"]
        state = {name: tensor.clone() for name, tensor in snapshot["state"].items()}
        randomness = self._exploration.generator.set_state(snapshot["generator"].cpu())
        self._exploration = Exploration(randomness, snapshot["starting"], state)

    @torch.inference_mode()
    def _step(self) -> Columns:
        observation = self._observation
        if self._algorithm.problem.action == "slate":  # Otherwise it is the env that ranks.
            observation = self.env.with_session(observation)
        if not self._algorithm.reads_session:
            observation = narrowed(observation)
        with in_fixed_order(self.env.device):
            decision = self._algorithm.act(observation, self._exploration)
        step = self.env.step(decision.action)
        gamma = self._algorithm.settings.gamma
        if self._algorithm.one_discount:
            discount = gamma * ~step.terminated
        else:
            discount = self.env.discount(step, gamma)
        self._observation = step.observation
        self._exploration.starting = step.terminated | step.truncated
        return {
            "slot": torch.arange(self.env.users),
            "observation": observation,
            # These are copied, since the algorithm may return tensors that it later changes.
            "action": decision.action.clone(),
            **{EXTRA + name: column.clone() for name, column in decision.extras.items()},
            "slate": step.slate,
            **self._signal(step.feedback, step.amounts, step.reward, step.immediate_reward),
            "discount": discount,
            "next_observation": carried_over(
                observation, step.final_observation, step.slate.shape[1]
            ),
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
