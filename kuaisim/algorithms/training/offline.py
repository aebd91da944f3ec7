"""Feeds stored requests to an offline learner, as a `Collector` feeds new ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.common.batch import EXTRA, Columns, concatenate
from kuaisim.algorithms.settings import LOG
from kuaisim.algorithms.training.collected import Collected, LoggedRequests, log_digest
from kuaisim.algorithms.training.collector import TrainingSignal
from kuaisim.core.devices import CPU, moved
from kuaisim.core.errors import InputError
from kuaisim.core.seeding import generator
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.settings import TaskSettings
from kuaisim.envs.users import eligible_users
from kuaisim.simulator.observation import USER, WIDTH
from kuaisim.simulator.simulator import Simulator

_PART_ROWS = 32_768
"""A log is cut into parts of about this many rows, each of which has whole users."""
_IGNORED_SETTINGS = ("candidates", "held_out_users", "retrieval", "reward_weights")
"""The env settings that may differ between collecting and training without a note."""


@dataclass(frozen=True)
class StoredRequests:
    """An offline learner's data, in parts that are read one at a time."""

    parts: int
    part: Callable[[int], LoggedRequests]
    """It returns that part's requests, without those of any held-out users."""
    steps_per_request: float
    """How many steps of this data make one request. A log has a step for each of a slate's items,
    so a step's discount is that root of `gamma`."""
    is_discounted: bool
    device: torch.device
    """The device on which a learner wants them."""
    notes: list[str]


def data_checksum(data: str) -> str:
    return LOG if data == LOG else Collected(data).checksum


def stored_requests(
    data: str,
    simulator: Simulator,
    task: type[TaskEnv],
    settings: TaskSettings,
    device: torch.device = CPU,
) -> StoredRequests:
    eligible = eligible_users(
        simulator.catalogue.n_users, settings.held_out_users, evaluating=False
    )
    is_discounted = task.tier != "request"
    if data == LOG:
        parts, part, notes = _of_log(simulator, settings, eligible)
        return StoredRequests(parts, part, settings.slate_size, is_discounted, device, notes)
    collected = Collected(data)
    if collected.about["log"] != log_digest(simulator):
        raise InputError(
            f"data: {data} was collected on a simulator of another log, with other users or items. "
            "Collect on this experiment's simulator."
        )

    env = task(simulator, settings, users=1, seed=0, action="slate", autoreset=False)

    def collected_part(number: int) -> LoggedRequests:
        requests = collected.part(number, simulator)
        if collected.pays_once:  # Otherwise a learner would rule out items that were shown.
            requests = requests.with_sessions(env)
        return requests.select(torch.isin(requests.observation[:, USER].long(), eligible))

    notes = _difference_notes(data, collected, task, settings)
    if not notes and not collected.pays_once and env.cohort.earlier.shape[1]:
        notes.append(
            f"{data} was collected by an earlier release, whose sessions could pay for an item "
            "twice, unlike this env's. Collect again to train under the present rule."
        )
    return StoredRequests(len(collected), collected_part, 1, is_discounted, device, notes)


def _of_log(
    simulator: Simulator, settings: TaskSettings, eligible: torch.Tensor
) -> tuple[int, Callable[[int], LoggedRequests], list[str]]:
    if simulator.log is None:
        raise InputError(
            "data: this simulator does not record its log's training rows. Fit a new one, or give "
            "a folder from `kuaisim collect`."
        )
    train = simulator.log.dataset.select(simulator.log.split.train)
    rows = train.rows
    past_lengths = train.past_lengths()
    count = max(1, len(rows) // _PART_ROWS)
    part_of = torch.full((rows.n_users,), -1)
    part_of[eligible] = torch.randperm(len(eligible), generator=generator(0, "parts")) % count

    def part(number: int) -> LoggedRequests:
        chosen = (part_of[rows.users] == number).nonzero()[:, 0]
        return LoggedRequests.of_log(rows, past_lengths, chosen, settings.slate_size)

    notes = []
    if simulator.log.dataset.positives_only:
        notes.append("Every row of a log of positives has a reward, so offline learners imitate.")
    if settings.scenario:
        notes.append("The log knows of no scenario, so a learner with `data: log` cannot plan.")
    return count, part, notes


def _difference_notes(
    data: str, collected: Collected, task: type[TaskEnv], settings: TaskSettings
) -> list[str]:
    other = collected.about["task"]
    if other != task.name:
        return [f"{data} was collected in the {other} task, and this is the {task.name} task."]
    then = collected.env
    now = settings.model_dump(mode="json", exclude={*_IGNORED_SETTINGS})
    changed = [f"{key}={then[key]}" for key in now if then.get(key, now[key]) != now[key]]
    if not changed:
        return []
    return [f"{data} was collected with {', '.join(changed)}, unlike this env."]


class OfflineReader:
    """Goes through the data again and again, with its parts and their episodes shuffled.

    Only one part is in memory. A user-step is one request that is read.
    """

    def __init__(self, data: StoredRequests, algorithm: Algorithm, seed: int) -> None:
        self._data = data
        self._algorithm = algorithm
        self._seed = seed
        self.users = algorithm.settings.users
        self._signal = TrainingSignal(algorithm, tier="session")
        self._parts_read = 0
        self._rows_read = 0
        self._rows_due = 0
        """It is negative after a whole episode has taken more rows than were asked for."""
        self._part: LoggedRequests | None = None

    def collect(self, steps: int) -> Columns:
        """Return `steps` x `users` requests, or that many on average if episodes must be whole.

        A replay buffer's updates follow its rows, and several workers must take equally many.
        """
        self._rows_due += steps * self.users
        pieces = []
        empty_parts = 0
        while self._rows_due > 0:
            part = self._current()
            start = self._rows_read
            if start == len(part):
                empty_parts = 0 if len(part) else empty_parts + 1
                # Two passes' worth of parts in a row must include one whole pass.
                if empty_parts > 2 * self._data.parts:
                    raise InputError("data: it has only held-out users. Lower held_out_users.")
                self._parts_read += 1
                self._rows_read = 0
                self._part = None
                continue
            stop = min(start + self._rows_due, len(part))
            if self._algorithm.learns_from != "replay":
                ends = part.terminated | part.truncated
                stop += int(ends[stop - 1 :].byte().argmax())  # Read on to the episode's end.
            pieces.append(self._columns(part.select(slice(start, stop))))
            self._rows_read = stop
            self._rows_due -= stop - start
        if not pieces:  # An earlier episode has already supplied these rows, so return none.
            return self._columns(self._current().select(slice(0)))
        return concatenate(pieces)

    def snapshot(self) -> dict[str, Any]:
        return {"position": (self._parts_read, self._rows_read, self._rows_due)}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._parts_read, self._rows_read, self._rows_due = snapshot["position"]
        self._part = None

    def _current(self) -> LoggedRequests:
        """Return the part that is being read, with its episodes in this pass's order."""
        if self._part is None:
            with CPU:
                epoch, place = divmod(self._parts_read, self._data.parts)
                order = torch.randperm(self._data.parts, generator=generator(self._seed, epoch))
                part = self._data.part(int(order[place]))
                ranks = torch.randperm(len(part), generator=generator(self._seed, epoch, place))
                self._part = part.select(ranks[part.episodes].argsort(stable=True))
        return self._part

    def _columns(self, requests: LoggedRequests) -> Columns:
        data = self._data
        requests = moved(requests, data.device)
        gamma = 0.0
        if data.is_discounted:
            gamma = self._algorithm.settings.gamma ** (1 / data.steps_per_request)
        names = ("slate", "terminated", "truncated", "session_end", "return_day")
        columns = {name: getattr(requests, name) for name in names}
        width = None if self._algorithm.reads_session else WIDTH
        if requests.propensities is not None:
            columns[EXTRA + "log_mu"] = requests.propensities.log().float()
        return columns | {
            **self._signal(requests.feedback, requests.amounts),
            "observation": requests.observation[:, :width].contiguous(),
            "action": requests.slate,
            "discount": gamma * ~requests.terminated,
            "next_observation": requests.final_observation[:, :width].contiguous(),
            "first": requests.first,
        }
