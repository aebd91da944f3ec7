"""Which share of a GPU a learner gets. Ray also counts GPUs that torch cannot use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from kuaisim.core.devices import resolve_device
from kuaisim.core.errors import InputError
from kuaisim.platform.config.run_config import Resources

_TRIAL_BYTES = 2**30
"""The GPU memory that `auto` allows for a trial. Most is CUDA's overhead for a process."""


@dataclass(frozen=True)
class GpuNode:
    host: str
    cpus: float
    gpus: float
    memory: int
    """The size in bytes of the node's smallest GPU. It is 0 if torch cannot use the GPUs."""


def gpu_memory() -> int:
    try:
        resolve_device("cuda")
    except InputError:
        return 0
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return int(min(card.total_memory for card in cards))


def gpus_per_learner(
    resources: Resources, nodes: Sequence[GpuNode], say: Callable[[str], None]
) -> float:
    """`nodes` has only the running GPU nodes, so `auto` never scales a cluster up from none."""
    asked, unusable = resources.gpus_per_learner, [it.host for it in nodes if not it.memory]
    if unusable:
        problem = (
            f"Ray counts a GPU on {unusable[0]}, but torch {torch.__version__} cannot use it there "
            "(that needs an NVIDIA card, a CUDA build of torch and a driver that fits it: "
            "580 or later for CUDA 13)"
        )
        if asked != "auto":
            raise InputError(f"resources.gpus_per_learner: {problem}. Fix that, or give 0.")
        say(f"{problem}. Training on the CPU.")
        return 0
    if asked != "auto":
        if asked > 1:
            say(f"A learner uses one GPU, so it reserves 1, not {asked:g}. Add learners for more.")
        return min(asked, 1)
    if sum(node.gpus for node in nodes) < resources.learning_processes:
        return 0
    if resources.learning_processes > 1:
        return 1  # NCCL wants a GPU for each learner.
    # As many trials share a GPU as there are cores for, if its memory holds them.
    wanted = max(math.ceil(node.cpus / node.gpus) for node in nodes)
    trials = max(1, min(wanted, *(node.memory // _TRIAL_BYTES for node in nodes)))
    return math.floor(1e4 / trials) / 1e4  # Ray counts in ten-thousandths.
