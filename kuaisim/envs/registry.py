"""The tasks, by name."""

from collections.abc import Iterable
from typing import Any, cast
from warnings import warn

import torch
from pandas.api.types import is_list_like
from torch import Tensor

from kuaisim.core.devices import on, resolve_device
from kuaisim.core.errors import InputError, ResultWarning, unknown
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.listwise import ListwiseEnv
from kuaisim.envs.retention import RetentionEnv
from kuaisim.envs.session import SessionEnv
from kuaisim.simulator.simulator import Simulator, SimulatorLike, as_simulator

TASKS: dict[str, type[TaskEnv]] = {
    kind.name: kind for kind in (ListwiseEnv, SessionEnv, RetentionEnv)
}


def task_named(name: str) -> type[TaskEnv]:
    if name not in TASKS:
        raise unknown("task", name, TASKS)
    return TASKS[name]


def make(
    task: str,
    simulator: SimulatorLike,
    *,
    users: int | Iterable[object] = 256,
    seed: int = 0,
    action: str | None = None,
    autoreset: bool = True,
    device: str | torch.device = "cpu",
    compile: bool = False,
    **settings: Any,
) -> TaskEnv:
    """Build the batched env of a task, which steps many users at once as torch tensors.

    For a Gymnasium env, use `gymnasium.make("KuaiSim/Session-v0", simulator=...)` instead. The
    other ids are `KuaiSim/Listwise-v0` and `KuaiSim/Retention-v0`.

    Args:
        task: `listwise`, `session` or `retention`.
        simulator: A simulator or its folder.
        users: B, the number of users in a batch, who are drawn at random. Or give a list of the
            log's user ids, and row b then has the b-th of them in every episode.
        seed: The seed of the users and of their random numbers.
        action: `slate`, `hyper`, or in the retention task `fusion`. The default is `fusion` there,
            and `slate` in the other tasks.
        autoreset: Whether a user who finishes is replaced by a new one in the same step.
        device: The device on which the env computes and returns its tensors.
        compile: Whether a GPU takes the step through `torch.compile`, as a CUDA graph. The first
            step then takes about a minute. It changes nothing on a CPU.
        **settings: The env's settings, which are the keys under `env:` in an experiment file.

    Returns:
        A `TaskEnv`. Call its `reset` before the first `step`.

    Example:
        ```python
        env = kuaisim.make("session", "sims/kuairand", users=64, scenario="boredom")
        observation = env.reset()
        step = env.step(torch.randint(env.simulator.n_items, (64, 6)))
        print(step.reward.mean())
        ```
    """
    env_class, target = task_named(task), resolve_device(device)
    loaded = as_simulator(simulator).to(target)
    parsed, action = env_class.settings_on(loaded, settings), action or env_class.action_kinds[0]
    batch = _indices(users, loaded) if is_list_like(users) else cast(int, users)
    with on(target):
        env = env_class(loaded, parsed, users=batch, seed=seed, action=action, autoreset=autoreset)
        if isinstance(batch, Tensor):
            _check_have_candidates(batch, env)
        for note in env.notes():
            warn(note, ResultWarning, stacklevel=2)
    if compile:
        env.compile()
    return env


def _indices(user_ids: Any, simulator: Simulator) -> Tensor:
    ids = user_ids.tolist() if isinstance(user_ids, Tensor) else list(user_ids)
    users = simulator.catalogue.user_indices(ids).cpu()
    if (users < 0).any():
        raise InputError(
            f"users: {ids[int(users.argmin())]!r} is not a user of the simulator. Give ids from "
            f"its `user_ids`, such as {simulator.user_ids[0]}."
        )
    return users


def _check_have_candidates(users: Tensor, env: TaskEnv) -> None:
    if env.candidates is None:
        return
    counts = env.candidates.counts(users.to(env.device))
    if counts.min() == 0:
        user_id = env.simulator.user_ids[int(users[int(counts.argmin())])]
        raise InputError(
            f"users: {user_id} has too few candidates for a slate. List more, or leave them out."
        )
