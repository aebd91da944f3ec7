"""An env's step through `torch.compile`."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kuaisim.core.devices import compiled, copied
from kuaisim.envs.step import Step

EnvState = dict[str, Any]
_FIELDS = tuple(Step.__dataclass_fields__)


class CompiledStep:
    """Compiles a step as a function from one state to the next, which a CUDA graph needs."""

    def __init__(
        self,
        env: object,
        step: Callable[[Tensor], Step],
        get_state: Callable[[], EnvState],
        set_state: Callable[[EnvState], None],
    ) -> None:
        self._env = env
        self._step = step
        self._get_state = get_state
        self._set_state = set_state
        self._graph = compiled(self._transition)
        self._is_checked = False

    def __call__(self, action: Tensor) -> Step:
        state = self._get_state()
        # A compiled step cannot check what plug-ins return, so one plain step is taken and undone.
        if not self._is_checked:
            self._step(action)
            self._set_state(state)
            self._mark_tables_static(state)
            self._is_checked = True
        if not state["_active"].is_inference():  # Other kinds of tensor would compile again.
            state = copied(state)
        fields, state = self._graph(state, action)
        self._set_state(state)
        return Step(**fields)

    def _mark_tables_static(self, state: EnvState) -> None:
        """Mark all the env's tensors but its state, so that a CUDA graph reads them in place.

        Before every replay, a graph copies each input that is not marked, however large.
        """
        changing = {id(tensor) for tensor in _tensors_in(state, set())}
        for table in _tensors_in(self._env, changing | {id(self)}):
            torch._dynamo.mark_static_address(table, guard=False)

    def _transition(self, state: EnvState, action: Tensor) -> tuple[dict[str, Tensor], EnvState]:
        self._set_state(state)
        step = self._step(action)
        # Torch 2.11 cannot trace `vars(step)`, and would cut the graph there.
        return {name: getattr(step, name) for name in _FIELDS}, self._get_state()


def _tensors_in(value: object, skipped: set[int]) -> Iterator[Tensor]:
    """Yield the tensors among an object's attributes and items, at any depth, each only once."""
    if id(value) in skipped or isinstance(value, type | ModuleType):
        return
    skipped.add(id(value))
    if isinstance(value, Tensor):
        yield value
        return
    parts = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
    if isinstance(parts, dict):
        parts = list(parts.values())
    for part in parts:
        yield from _tensors_in(part, skipped)
