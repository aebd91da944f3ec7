"""An env's step through `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kuaisim.core.devices import compiled, copied
from kuaisim.envs.step import Step

EnvState = dict[str, Any]


class CompiledStep:
    """Compiles a step as a function from one state to the next, which a CUDA graph needs."""

    def __init__(
        self,
        step: Callable[[Tensor], Step],
        get_state: Callable[[], EnvState],
        set_state: Callable[[EnvState], None],
        device: torch.device,
    ) -> None:
        self._step, self._get_state, self._set_state = step, get_state, set_state
        self._graph, self._is_checked = compiled(self._transition, device), False

    def __call__(self, action: Tensor) -> Step:
        state = self._get_state()
        if not self._is_checked:  # A compiled step cannot check the values that plug-ins return.
            self._step(action)
            self._is_checked = True
        if not state["_active"].is_inference():  # Other kinds of tensor would compile again.
            state = copied(state)
        fields, state = self._graph(state, action)
        self._set_state(state)
        return Step(**fields)

    def _transition(self, state: EnvState, action: Tensor) -> tuple[dict[str, Tensor], EnvState]:
        self._set_state(state)
        return dict(vars(self._step(action))), self._get_state()
