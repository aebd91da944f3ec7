"""Seeds, digests and thread limits, which make the same seed give the same numbers."""

import hashlib
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.nn.attention import SDPBackend, sdpa_kernel


def digest(value: object) -> str:
    """Return the SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def tensor_digest(*tensors: torch.Tensor) -> str:
    sums = [hashlib.sha256(tensor.contiguous().numpy().data).hexdigest() for tensor in tensors]
    return digest([sums, [tensor.shape for tensor in tensors]])


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Derive a 60-bit seed from `seed`. Different purposes give independent random streams."""
    return int(digest([int(seed), *purpose])[:15], 16)


def generator(
    seed: int, *purpose: str | int, device: torch.device | str = "cpu"
) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(seed, *purpose))


@contextmanager
def seeded(seed: int, *purpose: str | int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generator inside the block, for initial weights and dropout."""
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        for rng in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
            rng.manual_seed(derive_seed(seed, *purpose))
        yield


@contextmanager
def in_fixed_order(device: torch.device) -> Iterator[None]:
    """Make a GPU add up in a fixed order inside the block, as a CPU does, so that a seed repeats.

    By default, its threads add to a total in whichever order they arrive.
    """
    if device.type == "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    options: Any = torch.utils.deterministic
    fills, options.fill_uninitialized_memory = options.fill_uninitialized_memory, False
    # A plug-in may use an operation that has no such form, which is no reason to stop it.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels ignore a mere warning.
            yield
    finally:
        torch.use_deterministic_algorithms(False)
        options.fill_uninitialized_memory = fills


class GlobalGenerators(NamedTuple):
    """The states of the generators that a user's code draws from when it names none."""

    of_python: Any
    of_numpy: Any
    of_torch: torch.Tensor

    @classmethod
    def now(cls) -> Self:
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state())  # noqa: NPY002

    @staticmethod
    def seed(seed: int) -> None:
        random.seed(derive_seed(seed, "python"))
        np.random.seed(derive_seed(seed, "numpy") % 2**32)  # noqa: NPY002
        torch.default_generator.manual_seed(derive_seed(seed, "torch"))

    def restore(self) -> None:
        random.setstate(self.of_python)
        np.random.set_state(self.of_numpy)  # noqa: NPY002
        torch.set_rng_state(self.of_torch)


@contextmanager
def one_thread() -> Iterator[None]:
    """Compute on one thread. Rounding varies with the thread count, and can flip a close draw.

    This limits NumPy's BLAS too, whose threads make a small solve far slower on a busy machine.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        torch.set_num_threads(threads)
