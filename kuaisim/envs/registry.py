"""The tasks, by name."""

from typing import Any

from kuaisim.envs.session import SessionEnv
from kuaisim.envs.task import TaskEnv
from kuaisim.errors import unknown
from kuaisim.simulator.simulator import SimulatorLike, as_simulator

TASKS: dict[str, type[TaskEnv]] = {SessionEnv.name: SessionEnv}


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
    action: str = "slate",
    autoreset: bool = True,
    **settings: Any,
) -> TaskEnv:
    """The batched env of a task. `settings` are those under `env:` in an experiment file."""
    kind = task_named(task)
    parsed = kind.settings_type.parse(settings)
    return kind(
        as_simulator(simulator), parsed, users=users, seed=seed, action=action, autoreset=autoreset
    )
