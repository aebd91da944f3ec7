"""The driver's use of Ray. Importing it is slow, so the driver does so only when it has to."""

from collections.abc import Callable
from contextlib import ExitStack, chdir
from functools import cached_property
from pathlib import Path

from kuaisim.core.paths import Location
from kuaisim.platform.cluster import connect
from kuaisim.platform.cluster.capacity import Capacity, check_shared, gpu_nodes
from kuaisim.platform.cluster.gpus import gpus_per_learner
from kuaisim.platform.config.run_config import Resources
from kuaisim.platform.execution.job import Job, TrialQueue
from kuaisim.platform.execution.trainers import resources_of
from kuaisim.platform.execution.tune_adapter import run_jobs


class RayBackend:
    """Connects to Ray until `exit_stack` closes. Every node must see the experiment's `folder`."""

    def __init__(
        self,
        resources: Resources,
        folder: Location,
        exit_stack: ExitStack,
        say: Callable[[str], None],
    ) -> None:
        self._resources, self._say = resources, say
        # Once a job connects, another node on this disk deletes its working directory and
        # unpacks it anew. That is over once the node has answered, so re-enter it by name.
        with chdir(Path.cwd()):
            was_running = exit_stack.enter_context(connect.connected())
            check_shared(folder)
        self._capacity = Capacity.here() if was_running else Capacity()

    @cached_property
    def gpus_per_learner(self) -> float:
        nodes = gpu_nodes() if self._resources.gpus_per_learner else []
        return gpus_per_learner(self._resources, nodes, self._say)

    def check_capacity(self, job: Job) -> None:
        self._capacity.check(resources_of(job).bundles)

    def run(self, queue: TrialQueue) -> None:
        run_jobs(queue, self._capacity, self._resources.max_concurrent, self._say)
