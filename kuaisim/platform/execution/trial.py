"""One trial: train to each evaluation point, evaluate, and store. Every backend runs this class."""

import time
from abc import ABC, abstractmethod
from socket import gethostname
from typing import Any, Protocol

from torch import Tensor

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.start import Start
from kuaisim.algorithms.training.offline import data_checksum
from kuaisim.core.devices import resolve_device
from kuaisim.core.errors import Fault, InputError
from kuaisim.core.native.library import GPU, follow, joined, path_name, slowest
from kuaisim.core.paths import DiskFullError, StorageError
from kuaisim.core.seeding import GlobalGenerators
from kuaisim.evaluation.evaluate import Evaluation, evaluate
from kuaisim.platform.execution.job import Job, StepResult, points_of
from kuaisim.platform.execution.reuse import record_files, record_start
from kuaisim.platform.storage import checkpoint
from kuaisim.platform.storage.layout import CurvePoint, TrialResult
from kuaisim.policies.saved import SavedPolicy, load_policy, policy_checksum
from kuaisim.simulator.simulator import Simulator

TRAINER_SNAPSHOTS = "trainers"
"""The `layout` of a state that is a list with the snapshot of each worker's `Trainer`."""
_REPORT_SECONDS = 2
"""A trial reports its progress to the driver about this often."""


class Training(Protocol):
    """The processes that sample and learn for a trial."""

    @property
    def layout(self) -> str:
        """Names the form of `get_state`. Only the same layout can continue from it."""

    @property
    def user_steps(self) -> int: ...

    @property
    def acting(self) -> Algorithm:
        """The algorithm that the exported policy is an instance of."""

    @property
    def policy_weights(self) -> dict[str, Tensor]:
        """The averaged weights, which are evaluated and exported."""

    def train(self, until: int) -> dict[str, float]:
        """Take an iteration or more, and none once `until` is reached. Return the last reports."""

    def runner_nodes(self) -> list[str]: ...

    def paths(self) -> list[str]:
        """Return the path through the kernels that each process takes."""

    def get_state(self) -> Any: ...

    def set_state(self, state: Any) -> None: ...

    def stop(self) -> None: ...


class Trial(ABC):
    """It continues from its folder's checkpoint, so a backend restarts it by making a new one.

    A backend's subclass says where it trains, in `build`.
    """

    def __init__(self, job: Job) -> None:
        """Store the job. Building waits for `step`, which reports its errors."""
        self.job = job
        self._built: Training | None = None
        self._curve: list[CurvePoint] = []
        self._paths: set[str] = {GPU} if job.gpus_per_learner else set()
        self._train_metrics: dict[str, float] = {}
        self._started_at = time.monotonic()
        self._saved_at = self._started_at

    @abstractmethod
    def build(self, simulator: Simulator, start: Start | None) -> Training: ...

    def is_transient(self, error: Exception) -> bool:
        """Return whether a restart may cure the error."""
        return isinstance(error, StorageError)

    def step(self) -> StepResult:
        """Work for a few seconds. It raises only an error after which it should be restarted."""
        try:
            return self._step()
        except DiskFullError as error:
            return {"done": True, "disk_full": str(error)}
        except Exception as error:
            if self.is_transient(error):
                raise
            return {"done": True, "error": Fault.of(error)}

    def close(self) -> None:
        if self._built is not None:
            self._built.stop()
            self._built = None
            del self._simulator, self._scored_in

    def _step(self) -> StepResult:
        if self._built is None:
            if not self.job.folder.tags():
                return {"done": True, "storage_missing_on": gethostname()}
            self._begin()
            reported_points = 0  # After a restart, the driver gets the checkpoint's points again.
        else:
            reported_points = len(self._curve)
        remaining = self.job.spec.evaluation_steps[len(self._curve) :]
        user_steps = self._train(until=remaining[0])
        reached = [point for point in remaining if point <= user_steps]
        is_done = reached == remaining
        if reached:
            policy = self._policy()
            evaluation = self._evaluate(policy, reached)
            if is_done:
                self._finish(policy, evaluation)
        is_save_due = time.monotonic() - self._saved_at >= self.job.resources.checkpoint_seconds
        if is_save_due and not is_done:
            self._save_checkpoint()
        return {"user_steps": user_steps, "points": self._curve[reported_points:], "done": is_done}

    @property
    def _training(self) -> Training:
        assert self._built is not None
        return self._built

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._started_at

    def _begin(self) -> None:
        job = self.job
        job.plugins.install()
        self._check_node()
        self._simulator = Simulator.by_reference(job.simulator)
        self._scored_in = (
            self._simulator if job.scored_in is None else Simulator.by_reference(job.scored_in)
        )
        state = checkpoint.load(job.folder.checkpoint)
        if state:  # On the same path, a trial continues with the numbers of an unbroken one.
            follow(slowest([path_name(), state["path"]]))
        # A plug-in may draw from these, as dropout does. It then repeats on any backend. RLlib
        # seeds them in its own way as it builds, so they are seeded again afterwards.
        GlobalGenerators.seed(job.spec.seed)
        self._built = self._build_on_one_path()
        GlobalGenerators.seed(job.spec.seed)
        self._paths.add(path_name())
        self._saved_at = time.monotonic()
        # A checkpoint suits only the kind of trainer and of device that wrote it.
        self._layout = (self._built.layout, bool(job.gpus_per_learner))
        if state and state["layout"] == self._layout:
            self._built.set_state(state["training"])
            state["generators"].restore()
            self._curve = state["curve"]
            self._paths |= state["paths"]
            self._train_metrics = state["reported"]
            self._started_at -= state["seconds"]

    def _build_on_one_path(self) -> Training:
        """If a node cannot take this process's path, start again on a slower one."""
        start = self._start()
        while True:
            built = self._built = self.build(self._simulator, start)
            paths = {path_name(), *built.paths()}
            if len(paths) == 1:
                return built
            self._built = None
            built.stop()
            follow(slowest(paths))

    def _start(self) -> Start | None:
        job = self.job
        if job.start is None:
            return None
        start = load_policy(str(job.start)).as_start(self._simulator.catalogue)
        checksum = policy_checksum(job.start)
        if job.spec.start is None and checksum != job.spec.execution["init"]:
            raise InputError(
                f"{job.start} on {gethostname()} is not what the command began with. Keep it in "
                "storage that every node shares, and run the command again."
            )
        record_start(job.folder, checksum)
        return start

    def _check_node(self) -> None:
        """Check the GPU and the data again, since this node or the data may be newer than the
        driver's checks."""
        job = self.job
        spec = job.spec
        learns_here = not job.resources.learners and job.resources.workers < 2
        if job.gpus_per_learner and learns_here:
            resolve_device("cuda")
        if spec.data and data_checksum(spec.settings["data"]) != spec.data:
            raise InputError(
                f"{spec.settings['data']} on {gethostname()} is not what the command began with. "
                "Keep it in storage that every node shares, and run the command again."
            )

    def _train(self, until: int) -> int:
        """Train up to that many user-steps, or until it is time to report. Return the count."""
        training = self._training
        deadline = time.monotonic() + _REPORT_SECONDS
        while training.user_steps < until and time.monotonic() < deadline:
            for name, value in training.train(until).items():
                self._train_metrics[f"train/{name}"] = value
        return training.user_steps

    def _policy(self) -> SavedPolicy:
        spec = self.job.spec
        weights = self._training.policy_weights
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise FloatingPointError(
                "training diverged: a weight is not finite. Lower the learning rates."
            )
        origin = {
            "simulator_checksum": spec.simulator_checksum,
            "task": spec.task,
            "env": self.job.env,
            "evaluation": spec.evaluation_options,
        }
        if self.job.scored_in is not None:
            origin["scored_in"] = str(self.job.scored_in.resolve())
        return SavedPolicy.assemble(spec.algorithm, self._training.acting, weights, origin)

    def _evaluate(self, policy: SavedPolicy, points: list[int]) -> Evaluation:
        spec = self.job.spec
        options = spec.evaluation_options | self.job.env
        evaluation = evaluate(
            policy, self._simulator, spec.task, scored_in=self._scored_in, **options
        )
        self._curve += points_of(evaluation, points, self._train_metrics)
        record_files(self.job.folder, self.job.plugins.files_read())
        self.job.folder.record(self._curve, evaluation.per_user, joined(self._paths))
        return evaluation

    def _finish(self, policy: SavedPolicy, evaluation: Evaluation) -> None:
        runners = self._training.runner_nodes()
        self.close()  # Saving copies the catalogue, so free the memory first.
        policy.save(self.job.folder.policy)
        result = TrialResult(
            self.job.spec.record,
            self._curve,
            evaluation.metrics,
            self._seconds,
            runners,
            evaluation.notes,
            joined(self._paths),
        )
        self.job.folder.finish(result)

    def _save_checkpoint(self) -> None:
        job = self.job
        record_files(job.folder, job.plugins.files_read())
        state = {
            "curve": self._curve,
            "reported": self._train_metrics,
            "seconds": self._seconds,
            "layout": self._layout,
            "path": path_name(),
            "paths": self._paths,
            "training": self._training.get_state(),
            "generators": GlobalGenerators.now(),
        }
        checkpoint.save(job.folder.checkpoint, state)
        self._saved_at = time.monotonic()
