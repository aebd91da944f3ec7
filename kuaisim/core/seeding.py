"""What makes the same seed give the same numbers."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits


def digest(value: object) -> str:
    """The SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def tensor_digest(*tensors: torch.Tensor) -> str:
    sums = [hashlib.sha256(tensor.contiguous().numpy().data).hexdigest() for tensor in tensors]
    return digest([sums, [tensor.shape for tensor in tensors]])


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 60-bit seed for one purpose, unrelated to those of the same seed for others."""
    return int(digest([int(seed), *purpose])[:15], 16)


def generator(seed: int, *purpose: str | int) -> torch.Generator:
    """A CPU generator for one purpose."""
    return torch.Generator().manual_seed(derive_seed(seed, *purpose))


@contextmanager
def seeded(seed: int, *purpose: str | int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generator, which initial weights and dropout use, then put it back."""
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        for randomness in (
            torch.default_generator,
            *(torch.cuda.default_generators[i] for i in gpus),
        ):
            randomness.manual_seed(derive_seed(seed, *purpose))
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """Compute on one thread. Rounding varies with the thread count, and can flip a close draw.

    NumPy's BLAS too: on a busy machine its threads' waiting makes a small solve far slower.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        torch.set_num_threads(threads)
