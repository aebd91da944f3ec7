"""Whether a trial fits the cluster, now or after autoscaling, and whether nodes share storage."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import ray
import torch
import yaml
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kuaisim.core.devices import resolve_device
from kuaisim.core.errors import InputError
from kuaisim.core.paths import Location
from kuaisim.platform.cluster.connect import BOOTSTRAP
from kuaisim.platform.config.run_config import Resources
from kuaisim.platform.storage.layout import not_shared

JOIN_SECONDS = 180
"""How long to wait for a node that should be there. `ray up` returns before its workers join."""
_HINTS = {
    "CPU": "resources.workers, resources.env_runners or resources.learners",
    "GPU": "resources.gpus_per_learner",
}
_TRIAL_BYTES = 3 * 2**29
"""The GPU memory that `auto` allows for a trial. On an H200 one takes a little over 1 GB, most of
which is CUDA's overhead for a process."""

Amounts = Mapping[str, float]
Node = dict[str, Any]


@dataclass(frozen=True)
class Capacity:
    """The nodes that the cluster can be expected to get, besides those that are up."""

    scalable: Sequence[Amounts] = ()
    """The nodes of the cluster at its largest, where the launcher's YAML gives their sizes."""
    expected: int = 1
    """How many nodes the launcher's YAML lists by address."""

    @classmethod
    def of_launcher(cls, config: Mapping[str, Any]) -> Self:
        nodes = []
        for name, kind in config.get("available_node_types", {}).items():
            count = min(kind.get("max_workers", 0), config.get("max_workers", 0))
            if name == config.get("head_node_type"):
                count += 1
            if kind.get("resources"):
                nodes += [kind["resources"]] * count
        listed = len(config.get("provider", {}).get("worker_ips", ()))
        return cls(nodes, 1 + min(listed, config.get("max_workers", listed)))

    @classmethod
    def here(cls) -> Self:
        """Read the launcher's YAML. It is there if the driver is on the head node, as in a job."""
        file = Path.home() / BOOTSTRAP
        return cls.of_launcher(yaml.safe_load(file.read_bytes()) or {}) if file.exists() else cls()

    def shortfall(self, bundles: Sequence[Amounts], present: Sequence[Amounts] = ()) -> str | None:
        """Why a trial can never be placed, if so. By default `present` is the nodes that are up."""
        options = [present or [node["Resources"] for node in _alive()], self.scalable]
        if any(_fits(bundles, nodes) for nodes in options):
            return None
        for name, hint in _HINTS.items():
            needed = _total(bundles, name)
            most = max(_total(nodes, name) for nodes in options)
            if needed > most:
                amount = f"{math.ceil(needed)} {name}{'s' if needed > 1 else ''}"
                return (
                    f"a trial needs {amount}, and the cluster "
                    f"{'can scale to' if self.scalable else 'has'} {most:g}. "
                    f"Lower {hint}, or use a larger cluster."
                )
        return (
            "a trial's learners do not fit the cluster's nodes: each needs its GPUs on one node. "
            f"Lower {_HINTS['GPU']}, or use larger nodes."
        )

    def check(self, bundles: Sequence[Amounts]) -> None:
        """Raise if a trial cannot be placed. Tune itself would wait for ever, in silence."""
        deadline = time.monotonic() + JOIN_SECONDS
        while True:
            problem = self.shortfall(bundles)
            if problem is None:
                return
            if len(_alive()) >= self.expected or time.monotonic() > deadline:
                raise InputError(problem)
            time.sleep(1)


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
    resources: Resources, nodes: Sequence[GpuNode], notify: Callable[[str], None]
) -> float:
    """Choose the share of a GPU that each learner reserves.

    `nodes` has only the running GPU nodes, so `auto` never scales a cluster up from none.
    """
    asked = resources.gpus_per_learner
    unusable = [node.host for node in nodes if not node.memory]
    if unusable:
        problem = (
            f"Ray counts a GPU on {unusable[0]}, but torch {torch.__version__} cannot use it there "
            "(that needs an NVIDIA card, a CUDA build of torch and a driver that fits it: "
            "580 or later for CUDA 13)"
        )
        if asked != "auto":
            raise InputError(f"resources.gpus_per_learner: {problem}. Fix that, or give 0.")
        notify(f"{problem}. Training on the CPU.")
        return 0
    if asked != "auto":
        if asked > 1:
            notify(
                f"A learner uses one GPU, so it reserves 1, not {asked:g}. Add learners for more."
            )
        return min(asked, 1)
    if sum(node.gpus for node in nodes) < resources.learning_processes:
        return 0
    if resources.learning_processes > 1:
        return 1  # NCCL wants a GPU for each learner.
    # As many trials share a GPU as there are cores for, if its memory holds them.
    wanted = max(math.ceil(node.cpus / node.gpus) for node in nodes)
    trials = max(1, min(wanted, *(node.memory // _TRIAL_BYTES for node in nodes)))
    return math.floor(1e4 / trials) / 1e4  # Ray counts in ten-thousandths.


def gpu_nodes() -> list[GpuNode]:
    nodes = [node for node in _alive() if node["Resources"].get("GPU")]
    # A faulty driver can crash the process that asks, and then its node gives no answer.
    memory = {node["NodeID"]: size for node, size in _call_on_nodes(nodes, gpu_memory)}
    return [
        GpuNode(
            host=_host(node),
            cpus=node["Resources"].get("CPU", 0),
            gpus=node["Resources"]["GPU"],
            memory=memory.get(node["NodeID"], 0),
        )
        for node in nodes
    ]


def check_shared(folder: Location) -> None:
    """Raise unless every other node can see a file that this one writes in the folder."""
    here = ray.get_runtime_context().get_node_id()
    others = [node for node in _alive() if node["NodeID"] != here]
    if not others:
        return
    marker = folder / f".probe-{uuid4().hex}"
    marker.write(b"")
    try:
        for node, is_seen in _call_on_nodes(others, lambda: marker.is_file()):
            if not is_seen:
                raise not_shared(folder, _host(node))
    finally:
        marker.delete()


def _call_on_nodes(
    nodes: Sequence[Node], function: Callable[[], Any]
) -> Iterator[tuple[Node, Any]]:
    """Call a function on each node, however busy it is, in a process that then ends."""
    task: Any = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(function)
    strategies = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    futures = [task.options(scheduling_strategy=strategy).remote() for strategy in strategies]
    for node, future in zip(nodes, futures, strict=True):
        try:
            yield node, ray.get(future)
        except RayTaskError as error:
            raise InputError(f"on node {_host(node)}: {error.cause}") from None
        except RayError:  # The node has just gone.
            continue


def _host(node: Node) -> str:
    return str(node["NodeManagerHostname"])


def _alive() -> list[Node]:
    return [node for node in ray.nodes() if node["Alive"]]


def _total(parts: Sequence[Amounts], name: str) -> float:
    return sum(part.get(name, 0) for part in parts)


def _fits(bundles: Sequence[Amounts], nodes: Sequence[Amounts]) -> bool:
    """Place each bundle on the first node that has room, starting with those that need GPUs."""
    free = [dict(node) for node in nodes]
    for bundle in sorted(bundles, key=lambda bundle: -bundle.get("GPU", 0)):
        node = next((node for node in free if _has_room(node, bundle)), None)
        if node is None:
            return False
        node.update({name: node.get(name, 0) - amount for name, amount in bundle.items()})
    return True


def _has_room(node: Amounts, bundle: Amounts) -> bool:
    return all(node.get(name, 0) >= amount - 1e-6 for name, amount in bundle.items())
