"""Whether code may read a tensor's values, which makes the host wait for a GPU.

Reading values allows checks and shortcuts, which pay on a CPU. Without them, shapes never change,
so a GPU's work can be queued ahead, and `torch.compile` makes one graph.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_ALLOWED = ContextVar("host waits", default=True)


def may_wait() -> bool:
    return not torch.compiler.is_compiling() and _ALLOWED.get()


@contextmanager
def host_waits(allowed: bool) -> Iterator[None]:
    token = _ALLOWED.set(allowed)
    try:
        yield
    finally:
        _ALLOWED.reset(token)


class Rows:
    """The rows that a (B,) mask marks, for work that only they need.

    If the host may not wait, the work is done for all B rows, and `put` keeps the marked ones.
    """

    def __init__(self, mask: Tensor) -> None:
        self._mask = mask
        self._indices = mask.nonzero()[:, 0] if may_wait() else None
        self.is_empty = self._indices is not None and not len(self._indices)
        self.is_all = self._indices is not None and len(self._indices) == len(mask)

    def of(self, values: Tensor) -> Tensor:
        return values if self._indices is None else values.index_select(0, self._indices)

    def put(self, old: Tensor, new: Tensor) -> Tensor:
        """Return `old` with these rows replaced. `new` has as many rows as `of` returns."""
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
