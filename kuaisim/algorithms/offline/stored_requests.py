"""Opens what an offline learner's setting `data` names, as parts that are read one at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from kuaisim.algorithms.offline.collected import Collected, log_digest
from kuaisim.algorithms.offline.logged_requests import LoggedRequests
from kuaisim.algorithms.settings import LOG
from kuaisim.core.devices import CPU
from kuaisim.core.errors import InputError
from kuaisim.core.seeding import generator
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.dynamics.users import user_pool
from kuaisim.envs.observation import USER
from kuaisim.envs.settings import TaskSettings
from kuaisim.simulator.simulator import Simulator

_PART_ROWS = 32_768
_IGNORED_SETTINGS = ("candidates", "held_out_users", "retrieval", "reward_weights")
"""The env settings that may differ between collecting and training without a note."""


@dataclass(frozen=True)
class StoredRequests:
    parts: int
    part: Callable[[int], LoggedRequests]
    """It returns that part's requests, without those of any held-out users."""
    steps_per_request: float
    """A gamma is for one request, so that of a step in this data is its root by this number."""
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
    pool = user_pool(simulator.catalogue.n_users, settings.held_out_users, evaluating=False)
    is_discounted = task.tier != "request"
    if data == LOG:
        parts, part, notes = _of_log(simulator, settings, pool)
        return StoredRequests(parts, part, settings.slate_size, is_discounted, device, notes)
    collected = Collected(data)
    if collected.about["log"] != log_digest(simulator):
        raise InputError(
            f"data: {data} was collected on a simulator of another log, with other users or items. "
            "Collect on this experiment's simulator."
        )

    def collected_part(number: int) -> LoggedRequests:
        requests = collected.part(number, simulator)
        return requests.select(torch.isin(requests.observation[:, USER].long(), pool))

    notes = _difference_notes(data, collected, task, settings)
    return StoredRequests(len(collected), collected_part, 1, is_discounted, device, notes)


def _of_log(
    simulator: Simulator, settings: TaskSettings, pool: torch.Tensor
) -> tuple[int, Callable[[int], LoggedRequests], list[str]]:
    if simulator.log is None:
        raise InputError(
            "data: this simulator does not record its log's training rows. Fit a new one, or give "
            "a folder from `kuaisim collect`."
        )
    train = simulator.log.dataset.select(simulator.log.split.train)
    rows, past_lengths = train.rows, train.past_lengths()
    count = max(1, len(rows) // _PART_ROWS)
    part_of = torch.full((rows.n_users,), -1)
    part_of[pool] = torch.randperm(len(pool), generator=generator(0, "parts")) % count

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
    if (other := collected.about["task"]) != task.name:
        return [f"{data} was collected in the {other} task, and this is the {task.name} task."]
    then, now = collected.env, settings.model_dump(mode="json", exclude={*_IGNORED_SETTINGS})
    changed = [f"{key}={then[key]}" for key in now if then.get(key, now[key]) != now[key]]
    return [f"{data} was collected with {', '.join(changed)}, unlike this env."] * bool(changed)
