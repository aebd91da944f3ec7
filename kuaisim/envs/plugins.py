"""The parts of an env that a setting can replace with a custom class.

To add a kind of plug-in, subclass `Plugin`, give the task's settings a key that `plugin_of`
validates, and name the built-in class under that key in the env's `_default_plugins`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.plugins import load_class
from kuaisim.simulator.simulator import Simulator


class Plugin:
    """The env holds a plug-in's state, a row for each user, so that it can reset and save it."""

    def __init__(self, simulator: Simulator, settings: Any) -> None:
        self.simulator, self.settings = simulator, settings

    def start(self, users: Tensor) -> Tensor:
        """Return the initial state of the users with these (B,) indices. By default it is zero."""
        return torch.zeros_like(users)


def build_plugins(
    defaults: Mapping[str, type[Plugin]], simulator: Simulator, settings: Any
) -> dict[str, Any]:
    """Build the class that the settings name under each key, or else that key's default."""
    plugins = {}
    for key, default in defaults.items():
        name = getattr(settings, key)
        plugins[key] = (load_class(name, Plugin) if name else default)(simulator, settings)
    return plugins


def check_step(
    plugin: Plugin, result: object, users: int, is_valid: Callable[[Tensor], bool], expected: str
) -> None:
    """Raise an InputError unless a plug-in's `step` gave one valid value for each user."""
    if not (isinstance(result, Tensor) and result.shape == (users,) and is_valid(result)):
        raise InputError(f"{type(plugin).__name__}.step must return the state, then {expected}.")
