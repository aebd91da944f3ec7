"""A whole step in one call of a kernel, for an env that needs no plug-in.

`TaskEnv._step` has the definition. With few users, a step's time is mostly that of making tensors.
So the kernel changes the env's state in place, once it has a copy that nothing else holds.
"""

from typing import Any

import torch
from torch import Tensor

from kuaisim.core.native.calls import NONE, array, call, empty
from kuaisim.envs.step import Step
from kuaisim.envs.users import Cohort
from kuaisim.ranking.repeats import RepeatRule
from kuaisim.simulator.observation import WIDTH


class NativeStep:
    """Steps a cohort whose users are replaced as they finish."""

    def __init__(
        self,
        cohort: Cohort,
        repeat_rule: RepeatRule | None,
        weights: Tensor,
        last_request: int,
        temper: float | None = None,
    ) -> None:
        """Users leave by the rule `Temper` if they have a `temper`, or else at `last_request`."""
        users, rows = cohort.native, len(cohort.episodes)
        assert users is not None
        self._users, self._rows, self._has_temper = users, rows, temper is not None
        self._tables = (
            *users.tables,
            *((NONE, NONE) if repeat_rule is None else repeat_rule.queue),
            array(cohort.first_observations, torch.int32, users.n_users, WIDTH),
            array(weights, torch.float32, users.behaviours),
            NONE if temper is None else torch.tensor(temper, dtype=torch.float64),
        )
        self._eligible = len(cohort.eligible)
        self._sizes = (*users.shape, rows, repeat_rule is not None, last_request, self._eligible)
        self._slate_shape = (rows, users.slate_size)
        observation, reward = empty(torch.int32, rows, WIDTH), empty(torch.float32, rows)
        flag = empty(torch.bool, rows)
        self._blank = (
            *(observation, reward, flag, flag, observation, flag),
            empty(torch.int64, *self._slate_shape),
            empty(torch.float32, *self._slate_shape, users.behaviours),
            *(reward, flag, empty(torch.int64, rows)),
        )
        """Tensors like a `Step`'s fields, but for its amounts."""
        self._amounts = empty(torch.float32, *self._slate_shape, 0)
        self._state: tuple[Tensor, ...] = ()
        self.observation: Tensor | None = None
        """The cohort's, for as long as the state is the kernel's own. Any change replaces it."""

    def __getstate__(self) -> dict[str, Any]:
        """PyTorch shares a tensor's memory with the process that it is sent to."""
        self.observation = None
        return vars(self)

    def adopt(self, state: dict[str, Any]) -> dict[str, Any]:
        """Copy what the kernel changes of an env's state, and return the state with the copies."""
        cohort, rows, users = state["cohort"], self._rows, self._users
        traits = array(cohort["state"]["traits"], torch.float32, rows, users.traits).clone()
        own = {
            "episodes": array(cohort["episodes"], torch.int64, rows).clone(),
            "_keys": array(cohort["_keys"], torch.int64, rows).clone(),
            "observation": array(cohort["observation"], torch.int32, rows, WIDTH).clone(),
            "earlier": array(cohort["earlier"], torch.int32, rows, users.earlier).clone(),
        }
        tempers = NONE
        if self._has_temper:
            tempers = array(state["_task_state"]["leave"], torch.float64, rows).clone()
            state = state | {"_task_state": {"leave": tempers}}
        order = array(cohort["_order"], torch.int64, self._eligible)
        seed_key = array(cohort["_seed_key"], torch.int64)
        self._state = (*self._tables, order, seed_key, *own.values(), traits, tempers)
        self.observation = own["observation"]
        return state | {"cohort": cohort | own | {"state": {"traits": traits}}}

    def takes(self, action: Tensor) -> bool:
        """Return whether a slate action has only its items' range left to check."""
        return action.dtype is torch.int64 and action.shape == self._slate_shape and action.is_cpu

    def __call__(self, slates: Tensor) -> Step:
        """An item that is out of range raises an IndexError, and changes nothing."""
        fields = list(map(torch.empty_like, self._blank))
        slates = array(slates, torch.int64, *self._slate_shape)
        call("step", (*self._state, slates, *fields), *self._sizes)
        fields.append(self._amounts)
        return Step(*fields)
