"""Helpers for computing on a GPU. On the CPU they cost nothing."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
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


def compiled(function: Callable[..., T], device: torch.device) -> Callable[..., T]:
    """Compile a function of tensors whose shapes never change. On a GPU it is a CUDA graph."""
    # Every env of a process compiles the same code, and torch would give up silently after 8.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    if device.type != "cuda":
        return torch.compile(function, dynamic=False, options={"cpp_wrapper": True})
    graph = torch.compile(function, dynamic=False, mode="reduce-overhead")

    def replay(*arguments: object) -> T:
        torch.compiler.cudagraph_mark_step_begin()
        # The next replay overwrites the graph's outputs.
        return copied(graph(*arguments))

    return replay
