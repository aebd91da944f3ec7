"""Simulated users, fitted to real logs, for reinforcement learning in recommendation.

The names in `__all__` are the public Python interface. They load on first use, so that importing
the package, and `kuaisim --help`, need neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING

import gymnasium

from kuaisim.errors import InputError

if TYPE_CHECKING:
    from kuaisim.algorithms.comparison import compare
    from kuaisim.algorithms.evaluation import evaluate
    from kuaisim.algorithms.policy import load_policy
    from kuaisim.envs.registry import make
    from kuaisim.envs.rllib import register_rllib
    from kuaisim.simulator.fit_log import fit
    from kuaisim.simulator.simulator import load_simulator

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "compare",
    "evaluate",
    "fit",
    "load_policy",
    "load_simulator",
    "make",
    "register_rllib",
]

_HOMES = {
    "compare": "kuaisim.algorithms.comparison",
    "evaluate": "kuaisim.algorithms.evaluation",
    "fit": "kuaisim.simulator.fit_log",
    "load_policy": "kuaisim.algorithms.policy",
    "load_simulator": "kuaisim.simulator.simulator",
    "make": "kuaisim.envs.registry",
    "register_rllib": "kuaisim.envs.rllib",
}

for _task in ("listwise", "session", "retention"):
    gymnasium.register(
        f"KuaiSim/{_task.capitalize()}-v0",
        entry_point="kuaisim.envs.gym:GymEnv",
        vector_entry_point="kuaisim.envs.gym:GymVectorEnv",
        kwargs={"task": _task},
    )


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'kuaisim' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
