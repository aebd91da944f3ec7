"""Calling a kernel. common.h describes what one takes."""

from collections.abc import Sequence
from struct import pack

import torch
from torch import Tensor
from torch.nn.functional import pad

from kuaisim.core.devices import CPU, can_synchronise
from kuaisim.core.native.library import library

NONE = torch.empty(0, device="cpu")
"""It stands for an array that a kernel can do without."""
_PANEL, _GROUP, _BLOCK = 32, 12, 64
"""products.h explains these."""


def can_use(tensor: Tensor) -> bool:
    """Return whether a kernel may take this tensor, and so those that are computed with it.

    Where the host may not wait, the work is meant to be that of a GPU, which PyTorch does. And
    tracing and `torch.func` can follow only PyTorch's own operations.
    """
    return (
        can_synchronise()
        and type(tensor) is Tensor
        and tensor.is_cpu
        and torch._C._has_storage(tensor)
        and library() is not None
        and not (torch._C._is_tracing() or torch._C._are_functorch_transforms_active())
    )


def array(tensor: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """Return the tensor as a kernel can read it, after checking its shape."""
    if tensor.shape != shape or not tensor.is_cpu:
        found = f"one of shape {tuple(tensor.shape)} on {tensor.device}"
        raise ValueError(f"expected a tensor of shape {shape} on the CPU, and got {found}.")
    if tensor.dtype is not dtype:
        if not dtype.is_floating_point and not are_indices(tensor):
            raise TypeError(f"expected a tensor of {dtype}, and got one of {tensor.dtype}.")
        tensor = tensor.to(dtype)
    # Autograd makes zeros that have no memory, and a negated view holds the opposite values.
    if tensor._is_zerotensor() or tensor.is_neg():
        tensor = tensor.clone()
    return tensor.contiguous()


def are_indices(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.dtype is torch.bool)


def empty(dtype: torch.dtype, *shape: int) -> Tensor:
    """Return a tensor for a kernel to fill, whatever PyTorch's default type and device are."""
    return torch.empty(shape, dtype=dtype, device=CPU)


def call(kernel: str, arrays: Sequence[Tensor], *sizes: int) -> None:
    """Run a kernel on tensors that are new, or have been through `array`.

    No address outlives the call, since PyTorch may move a tensor's memory, as when it is shared.
    """
    addresses = pack(f"{len(arrays)}Q", *map(Tensor.data_ptr, arrays))
    if getattr(library(), kernel)(addresses, pack(f"{len(sizes)}q", *sizes)):
        raise IndexError("the index of an item or a user, or a feedback code, is out of range.")


def panels(vectors: Tensor) -> Tensor:
    """Lay out (N, D) item vectors as the kernels multiply them."""
    padded = pad(
        array(vectors.detach(), torch.float32, *vectors.shape), (0, 0, 0, -len(vectors) % _BLOCK)
    )
    return padded.view(len(padded) // _PANEL, _PANEL, vectors.shape[1]).mT.contiguous()


def score_rows(n_items: int) -> Tensor:
    """Return the memory in which a kernel works on the scores of a group of users."""
    return empty(torch.float32, _GROUP + 2, n_items + -n_items % _BLOCK)
