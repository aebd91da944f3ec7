"""Computing on a GPU. On the CPU, none of this costs anything."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from kuaisim.core.errors import InputError, first_line

CPU = torch.device("cpu")
T = TypeVar("T")


def device_named(name: str | torch.device) -> torch.device:
    """One that this machine has, with its index filled in."""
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
    """Make new tensors there during the block, those of users' own rules included."""
    return nullcontext() if device == CPU else device


def moved(value: T, device: torch.device) -> T:
    """A tensor, or a dictionary or dataclass with tensors at any depth, on the device."""
    if isinstance(value, Tensor):
        return cast(T, value.to(device))
    if isinstance(value, dict):
        return cast(T, {name: moved(part, device) for name, part in value.items()})
    if is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in fields(value)}
        return cast(T, replace(value, **moved(parts, device)))
    return value
