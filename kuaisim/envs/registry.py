"""The tasks, by name."""

from typing import Any
from warnings import warn

import torch

from kuaisim.core.devices import on, resolve_device
from kuaisim.core.errors import ResultWarning, unknown
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.listwise import ListwiseEnv
from kuaisim.envs.retention import RetentionEnv
from kuaisim.envs.session import SessionEnv
from kuaisim.simulator.simulator import SimulatorLike, as_simulator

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
    users: int = 256,
    seed: int = 0,
    action: str | None = None,
    autoreset: bool = True,
    device: str | torch.device = "cpu",
    compile: bool = False,
    **settings: Any,
) -> TaskEnv:
    """Return the batched env of a task, as in `make("session", "sims/kuairand", users=64)`.

    `settings` are those under `env:` in an experiment file. By default an action is a slate, or
    fusion weights in the retention task. The env computes on `device` and returns tensors there.
    With `compile`, its first step takes about a minute, and the later ones are faster.
    """
    env_class, target = task_named(task), resolve_device(device)
    loaded = as_simulator(simulator).to(target)
    parsed, action = env_class.settings_on(loaded, settings), action or env_class.action_kinds[0]
    with on(target):
        env = env_class(loaded, parsed, users=users, seed=seed, action=action, autoreset=autoreset)
        for note in env.notes():
            warn(note, ResultWarning, stacklevel=2)
    if compile:
        env.compile()
    return env
