"""Feeds stored requests to a learner, as a `Collector` feeds new ones."""

from typing import Any

import torch
from torch import Tensor

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.common.batch import EXTRA, Columns, concatenate
from kuaisim.algorithms.common.training_signal import TrainingSignal
from kuaisim.algorithms.offline.logged_requests import LoggedRequests
from kuaisim.algorithms.offline.stored_requests import StoredRequests
from kuaisim.core.devices import CPU, moved
from kuaisim.core.errors import InputError
from kuaisim.core.seeding import generator


class OfflineReader:
    """Goes through the data again and again, with its parts and their episodes shuffled.

    Only one part is in memory. A user-step is one request that is read.
    """

    def __init__(self, data: StoredRequests, algorithm: Algorithm, seed: int) -> None:
        self._data, self._algorithm, self._seed = data, algorithm, seed
        self.users = algorithm.settings.users
        self._signal = TrainingSignal(algorithm, tier="session")
        self._parts_read = self._rows_read = 0
        self._rows_due = 0
        """It is negative after a whole episode has taken more rows than were asked for."""
        self._part: LoggedRequests | None = None

    @property
    def episode_returns(self) -> Tensor:
        """There are none, since the policy that is learned plays no episode."""
        return torch.zeros(0)

    def collect(self, steps: int) -> Columns:
        """Return `steps` x `users` requests, or that many on average if episodes must be whole.

        A replay buffer's updates follow its rows, and several workers must take equally many.
        """
        self._rows_due += steps * self.users
        pieces, skipped = [], 0
        while self._rows_due > 0:
            part, start = self._current(), self._rows_read
            if start == len(part):
                if (skipped := 0 if start else skipped + 1) > 2 * self._data.parts:
                    raise InputError("data: it has only held-out users. Lower held_out_users.")
                self._parts_read, self._rows_read, self._part = self._parts_read + 1, 0, None
                continue
            stop = min(start + self._rows_due, len(part))
            if self._algorithm.learns_from != "replay":
                stop += int((part.terminated | part.truncated)[stop - 1 :].byte().argmax())
            pieces.append(self._columns(part.select(slice(start, stop))))
            self._rows_read, self._rows_due = stop, self._rows_due - (stop - start)
        return concatenate(pieces or [self._columns(self._current().select(slice(0)))])

    def snapshot(self) -> dict[str, Any]:
        return {"position": (self._parts_read, self._rows_read, self._rows_due)}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._parts_read, self._rows_read, self._rows_due = snapshot["position"]
        self._part = None

    def _current(self) -> LoggedRequests:
        if self._part is None:
            with CPU:
                epoch, place = divmod(self._parts_read, self._data.parts)
                order = torch.randperm(self._data.parts, generator=generator(self._seed, epoch))
                part = self._data.part(int(order[place]))
                ranks = torch.randperm(len(part), generator=generator(self._seed, epoch, place))
                self._part = part.select(ranks[part.episodes].argsort(stable=True))
        return self._part

    def _columns(self, requests: LoggedRequests) -> Columns:
        data, requests = self._data, moved(requests, self._data.device)
        gamma = self._algorithm.settings.gamma ** (1 / data.steps_per_request) * data.is_discounted
        names = ("observation", "slate", "terminated", "truncated", "session_end", "return_day")
        columns = {name: getattr(requests, name) for name in names}
        if requests.propensities is not None:
            columns[EXTRA + "log_mu"] = requests.propensities.log().float()
        return columns | {
            **self._signal(requests.feedback, requests.amounts),
            "action": requests.slate,
            "discount": gamma * ~requests.terminated,
            "next_observation": requests.final_observation,
            "first": requests.first,
        }
