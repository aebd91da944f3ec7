"""The base class of an env's plug-ins, and the checks on what they return."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kuaisim.core.devices import can_synchronise
from kuaisim.core.errors import InputError
from kuaisim.core.plugins.loading import Configurable
from kuaisim.simulator.simulator import Simulator


class Plugin(Configurable):
    """The base class of scenarios, metrics, and leave and return rules.

    A plug-in can read `self.simulator`, the env's `self.settings` and its own `self.options`.
    An instance that is made from options alone, such as `Boredom(threshold=2)`, only describes a
    choice. Each env builds its own copy.
    """

    simulator: Simulator

    def __init__(self, simulator: Any = None, settings: Any = None, **options: Any) -> None:
        self.options = self.Options.parse(options, type(self).__name__)
        if simulator is not None or settings is not None:
            self.simulator = simulator
            self.settings = settings
            self.setup()

    def setup(self) -> None:
        """Compute any constants, such as a table of the items. The env calls this once."""


def check_step(
    plugin: Plugin,
    state: Tensor,
    result: object,
    users: int,
    is_valid: Callable[[Tensor], bool],
    expected: str,
) -> None:
    """Raise an InputError unless a rule's `step` gave a state, and a valid value for each user."""
    where = f"{type(plugin).__name__}.step"
    is_right = isinstance(result, Tensor) and result.shape == (users,) and is_valid(result)
    if not (is_right and isinstance(state, Tensor)):
        raise InputError(f"{where} must return the state, then {expected}.")
    if can_synchronise() and state.is_floating_point() and state.isnan().any():
        raise InputError(f"{where} returned NaN in its state. Look for a division of 0 by 0.")


def checked(plugin: object, method: str, result: object, *shapes: tuple[int, ...]) -> Tensor:
    """Return a method's result as floats, if it is a finite tensor with one of these shapes."""
    where = f"{type(plugin).__name__}.{method}"
    if not isinstance(result, Tensor) or result.shape not in shapes:
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        expected = " or ".join(dict.fromkeys(str(tuple(shape)) for shape in shapes))
        raise InputError(f"{where} must return a tensor of shape {expected}, not {found}.")
    if can_synchronise() and result.is_floating_point() and not result.sum().isfinite():
        found = "NaN" if result.isnan().any() else "an infinite value"
        raise InputError(f"{where} returned {found}. Every value must be finite.")
    return result.float()
