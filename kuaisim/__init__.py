"""Simulated users, fitted to interaction logs, for reinforcement learning in recommendation.

The names in `__all__` are the public Python interface. They load on first use, so that importing
the package, and `kuaisim --help`, need neither torch nor Ray. To read the source, follow a log
through the packages: `data`, `simulator`, `envs`, `algorithms` and `evaluation`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

import gymnasium

from kuaisim.core.errors import InputError
from kuaisim.core.plugins.reloading import record_imports

if TYPE_CHECKING:
    from kuaisim.api import report, run, sweep
    from kuaisim.envs.adapters.language_models import reward_function
    from kuaisim.envs.adapters.rllib import register_rllib
    from kuaisim.envs.registry import make
    from kuaisim.evaluation.compare import compare
    from kuaisim.evaluation.evaluate import evaluate
    from kuaisim.evaluation.export import export
    from kuaisim.evaluation.off_policy.estimate import estimate
    from kuaisim.platform.collection import collect
    from kuaisim.policies.saved import load_policy
    from kuaisim.ranking.id_tokens import semantic_ids
    from kuaisim.simulator.fit import fit
    from kuaisim.simulator.simulator import load_simulator

__version__ = "0.3.0"
__all__ = [
    "InputError",
    "collect",
    "compare",
    "estimate",
    "evaluate",
    "export",
    "fit",
    "load_policy",
    "load_simulator",
    "make",
    "register_rllib",
    "report",
    "reward_function",
    "run",
    "semantic_ids",
    "sweep",
]

_MODULES = {
    "collect": "kuaisim.platform.collection",
    "compare": "kuaisim.evaluation.compare",
    "estimate": "kuaisim.evaluation.off_policy.estimate",
    "evaluate": "kuaisim.evaluation.evaluate",
    "export": "kuaisim.evaluation.export",
    "fit": "kuaisim.simulator.fit",
    "load_policy": "kuaisim.policies.saved",
    "load_simulator": "kuaisim.simulator.simulator",
    "make": "kuaisim.envs.registry",
    "register_rllib": "kuaisim.envs.adapters.rllib",
    "report": "kuaisim.api",
    "reward_function": "kuaisim.envs.adapters.language_models",
    "run": "kuaisim.api",
    "semantic_ids": "kuaisim.ranking.id_tokens",
    "sweep": "kuaisim.api",
}

record_imports()  # An edit to a plug-in can then be told from the code that this process runs.

for _task in ("listwise", "session", "retention"):
    gymnasium.register(
        f"KuaiSim/{_task.capitalize()}-v0",
        entry_point="kuaisim.envs.adapters.gymnasium:GymEnv",
        vector_entry_point="kuaisim.envs.adapters.gymnasium:GymVectorEnv",
        kwargs={"task": _task},
    )


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'kuaisim' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
