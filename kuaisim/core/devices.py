"""Helpers for computing on a GPU. On the CPU they cost nothing.

Code that reads a tensor's values in Python makes the host wait for the GPU. So such checks and
shortcuts run only where `can_synchronise()` allows them, as it does on a CPU. Without them, shapes
never change, so a GPU's work can be queued ahead, and `torch.compile` makes one graph.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kuaisim.core.errors import InputError, first_line

CPU = torch.device("cpu")
T = TypeVar("T")


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device with its index filled in, after checking that this machine has it."""
    try:
        probe = torch.ones(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(
            f"device {str(name)!r} cannot be used here ({first_line(error)}). Give cpu, or cuda "
            "on a machine with a GPU and a CUDA build of torch."
        ) from None
    return probe.device


def on(device: torch.device) -> AbstractContextManager[Any]:
    """Create new tensors on `device` inside the block, including those that plug-ins create."""
    return nullcontext() if device == CPU else device


def moved(value: T, device: torch.device) -> T:
    """Move a tensor, or a dict, list or dataclass that holds tensors at any depth, to `device`."""
    if isinstance(value, Tensor):
        return cast(T, value.to(device))
    if isinstance(value, dict):
        return cast(T, {name: moved(part, device) for name, part in value.items()})
    if isinstance(value, list):
        return cast(T, [moved(part, device) for part in value])
    if is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in fields(value)}
        return cast(T, replace(value, **moved(parts, device)))
    return value


def copied(tensors: T) -> T:
    return cast(T, tree_map_only(Tensor, Tensor.clone, tensors))


def compiled(function: Callable[..., T]) -> Callable[..., T]:
    """Compile a function of tensors whose shapes never change, as a CUDA graph."""
    # Every env of a process compiles the same code, and torch would give up silently after 8.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    graph = torch.compile(function, dynamic=False, mode="reduce-overhead")

    def replay(*arguments: object) -> T:
        torch.compiler.cudagraph_mark_step_begin()
        # The next replay overwrites the graph's outputs.
        return copied(graph(*arguments))

    return replay


_ALLOWED = ContextVar("host waits", default=True)


def can_synchronise() -> bool:
    """Return whether code may read a tensor's values, which makes the host wait for a GPU."""
    return not torch.compiler.is_compiling() and _ALLOWED.get()


@contextmanager
def synchronising(allowed: bool) -> Iterator[None]:
    token = _ALLOWED.set(allowed)
    try:
        yield
    finally:
        _ALLOWED.reset(token)


class Subset:
    """The users whom a (B,) mask marks, for work that only they need.

    If the host may not wait, the work is done for all B users, and `put` keeps the marked ones.
    """

    def __init__(self, mask: Tensor) -> None:
        self._mask = mask
        self._indices = mask.nonzero()[:, 0] if can_synchronise() else None
        self.is_empty = self._indices is not None and not len(self._indices)
        self.is_all = self._indices is not None and len(self._indices) == len(mask)

    def of(self, values: Tensor) -> Tensor:
        return values if self._indices is None else values.index_select(0, self._indices)

    def put(self, old: Tensor, new: Tensor) -> Tensor:
        """Return `old` with these users' values replaced. `new` is as long as what `of` returns."""
        if new.is_floating_point() and not old.is_floating_point():
            old = old.to(new.dtype)  # A plug-in's state may start as whole numbers.
        new = new.to(old.dtype)
        if self._indices is None:
            return new.where(self._mask.view(-1, *[1] * (old.dim() - 1)), old)
        return old.index_copy(0, self._indices, new)

    def of_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.of(values) for name, values in state.items()}

    def put_state(self, old: dict[str, Tensor], new: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.put(values, new[name]) for name, values in old.items()}
