"""One trial as a Tune Trainable: train to each evaluation point, evaluate, and store."""

import gc
import math
import time
from socket import gethostname
from typing import Any

from ray import tune
from ray.exceptions import RayError, RayTaskError
from ray.rllib.utils.metrics import LEARNER_RESULTS

from kuaisim.algorithms.registry import algorithm_named
from kuaisim.algorithms.rllib.algorithm import BaseAlgorithm
from kuaisim.algorithms.rllib.data_parallel import DataParallelAlgorithm
from kuaisim.algorithms.rllib.learner import REPORTED, AlgorithmSpec
from kuaisim.algorithms.rllib.own_algorithms import RLlibAlgorithm, rllib_config
from kuaisim.algorithms.rllib.runners_and_learners import SeparateRunnersAlgorithm
from kuaisim.algorithms.rllib_policy import RLLIB_ALGORITHMS, RLlibSettings
from kuaisim.algorithms.training.offline import data_checksum
from kuaisim.core.devices import resolve_device
from kuaisim.core.errors import Fault, InputError
from kuaisim.core.paths import DiskFullError, StorageError
from kuaisim.evaluation.evaluate import Evaluation, evaluate
from kuaisim.platform.execution.job import Job, points_of
from kuaisim.platform.execution.reuse import record_files
from kuaisim.platform.storage import checkpoint
from kuaisim.platform.storage.layout import CurvePoint, TrialResult
from kuaisim.policies.saved import SavedPolicy
from kuaisim.simulator.simulator import Simulator

RLlibTrainer = BaseAlgorithm | RLlibAlgorithm

_REPORT_SECONDS = 2
"""A trial reports its progress to the driver about this often."""


def resources_of(job: Job) -> tune.PlacementGroupFactory:
    config = _config(job)
    request: Any = config.algo_class.default_resource_request(config.to_dict())
    assert isinstance(request, tune.PlacementGroupFactory)
    return request


def build_trainer(job: Job, simulator: Simulator) -> RLlibTrainer:
    trial = job.spec
    kind = algorithm_named(trial.algorithm)
    settings = kind.settings_type.parse(trial.settings)
    spec = AlgorithmSpec.of(kind, settings, simulator, trial.task, job.env, trial.seed)
    config = _config(job)
    if trial.algorithm in RLLIB_ALGORITHMS:
        return RLlibAlgorithm(config, spec)
    trainer: BaseAlgorithm = config.algo_class(config.problem(spec))
    return trainer


def _config(job: Job) -> Any:
    """Choose how the trial trains, and return RLlib's AlgorithmConfig for that."""
    spec = job.spec
    runners = job.resources.env_runners
    learners = job.resources.learners
    gpus = job.gpus_per_learner
    if spec.algorithm in RLLIB_ALGORITHMS:
        settings = RLlibSettings.parse(spec.settings)
        return rllib_config(spec.algorithm, settings, runners, learners, gpus)
    if _samples_apart_from_learning(job):
        config = SeparateRunnersAlgorithm.get_default_config().processes(runners, learners, gpus)
        config.overlap = job.resources.overlap
        return config
    workers = spec.execution.get("workers", 1)
    compiles = spec.execution.get("compile", False)
    return DataParallelAlgorithm.get_default_config().data_parallel(workers, gpus, compiles)


def _samples_apart_from_learning(job: Job) -> bool:
    """Return whether runners sample for the trial. Otherwise a `Trainer` samples and learns."""
    resources = job.resources
    if job.spec.data:  # An offline learner has nothing to sample.
        return False
    if resources.workers or resources.compile:
        return False
    if resources.env_runners or resources.learners:
        return True
    # On a GPU, a `Trainer` would explore with other random numbers than on a CPU. So unless the
    # experiment asks for workers, a runner samples on the CPU, and only the updates use the GPU.
    return job.gpus_per_learner > 0


class TrialTrainable(tune.Trainable):
    """Each `step` reports `user_steps` and the curve's new `points`, or why it cannot.

    It continues from its folder's checkpoint, so Tune can restart it without a Tune checkpoint.
    """

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return resources_of(config["job"])

    def setup(self, config: dict[str, Any]) -> None:
        """Store the job. Building waits for `step`, whose errors Tune reports more clearly."""
        self._job: Job = config["job"]
        self._rllib: RLlibTrainer | None = None
        self._curve: list[CurvePoint] = []
        self._train_metrics: dict[str, float] = {}
        self._started_at = time.monotonic()
        self._saved_at = self._started_at

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Reuse this actor for another trial, which spares it importing torch and RLlib."""
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        if self._rllib is not None:
            self._rllib.stop()
            self._rllib = None
            del self._simulator
            gc.collect()  # RLlib's objects refer to each other, and hold the replay buffer.

    def step(self) -> dict[str, Any]:
        """Tune restarts a trial that raises, so only a transient error is raised."""
        try:
            return self._step()
        except DiskFullError as error:
            return {"done": True, "disk_full": str(error)}
        except Exception as error:
            if self._is_transient(error):
                raise
            return {"done": True, "error": Fault.of(error)}

    def _is_transient(self, error: Exception) -> bool:
        """Return whether a restart may cure the error, as when a process or a node was lost."""
        if isinstance(error, RayTaskError):
            # When one learner dies, the others' all-reduce fails with a RuntimeError.
            has_several_learners = self._job.resources.learning_processes > 1
            return has_several_learners and isinstance(error.cause, RuntimeError)
        return isinstance(error, RayError | StorageError)

    def _step(self) -> dict[str, Any]:
        if self._rllib is None:
            if not self._job.folder.tags():
                return {"done": True, "storage_missing_on": gethostname()}
            self._begin()
            reported_points = 0  # After a restart, the driver gets the checkpoint's points again.
        else:
            reported_points = len(self._curve)
        remaining = self._job.spec.evaluation_steps[len(self._curve) :]
        user_steps = self._train(until=remaining[0])
        reached = [point for point in remaining if point <= user_steps]
        is_done = reached == remaining
        if reached:
            policy = self._policy()
            evaluation = self._evaluate(policy, reached)
            if is_done:
                self._finish(policy, evaluation)
        is_save_due = time.monotonic() - self._saved_at >= self._job.resources.checkpoint_seconds
        if is_save_due and not is_done:
            self._save_checkpoint()
        return {"user_steps": user_steps, "points": self._curve[reported_points:], "done": is_done}

    @property
    def _trainer(self) -> RLlibTrainer:
        assert self._rllib is not None
        return self._rllib

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._started_at

    def _begin(self) -> None:
        job = self._job
        job.plugins.install()
        self._check_node()
        self._simulator = Simulator.by_reference(job.simulator)
        self._rllib = build_trainer(job, self._simulator)
        self._saved_at = time.monotonic()
        # A checkpoint suits only the kind of trainer and of device that wrote it.
        self._layout = (type(self._rllib).__name__, bool(job.gpus_per_learner))
        state = checkpoint.load(job.folder.checkpoint)
        if state and state["layout"] == self._layout:
            self._rllib.set_state(state["rllib"])
            self._curve = state["curve"]
            self._train_metrics = state["reported"]
            self._started_at -= state["seconds"]

    def _check_node(self) -> None:
        """Check the GPU and the data again, since this node or the data may be newer than the
        driver's checks."""
        job = self._job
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
        rllib = self._trainer
        deadline = time.monotonic() + _REPORT_SECONDS
        rllib.stop_at = until
        while rllib.user_steps < until and time.monotonic() < deadline:
            reported = rllib.train().get(LEARNER_RESULTS, {}).get(REPORTED, {})
            self._train_metrics |= {
                f"train/{name}": float(value)
                for name, value in reported.items()
                if not math.isnan(value)  # NaN means that the iteration had no update.
            }
        return rllib.user_steps

    def _policy(self) -> SavedPolicy:
        spec = self._job.spec
        weights = self._trainer.policy_weights
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise FloatingPointError(
                "training diverged: a weight is not finite. Lower the learning rates."
            )
        origin = {
            "simulator_checksum": spec.simulator_checksum,
            "task": spec.task,
            "env": self._job.env,
            "evaluation": spec.evaluation_options,
        }
        return SavedPolicy.assemble(spec.algorithm, self._trainer.acting, weights, origin)

    def _evaluate(self, policy: SavedPolicy, points: list[int]) -> Evaluation:
        spec = self._job.spec
        evaluation = evaluate(
            policy, self._simulator, spec.task, **spec.evaluation_options, **self._job.env
        )
        self._curve += points_of(evaluation, points, self._train_metrics)
        record_files(self._job.folder, self._job.plugins.files_read())
        self._job.folder.record(self._curve, evaluation.per_user)
        return evaluation

    def _finish(self, policy: SavedPolicy, evaluation: Evaluation) -> None:
        runners = self._trainer.runner_nodes()
        self.cleanup()  # Saving copies the catalogue, so free the memory first.
        policy.save(self._job.folder.policy)
        result = TrialResult(
            self._job.spec.record,
            self._curve,
            evaluation.metrics,
            self._seconds,
            runners,
            evaluation.notes,
        )
        self._job.folder.finish(result)

    def _save_checkpoint(self) -> None:
        job = self._job
        record_files(job.folder, job.plugins.files_read())
        state = {
            "curve": self._curve,
            "reported": self._train_metrics,
            "seconds": self._seconds,
            "layout": self._layout,
            "rllib": self._trainer.get_state(),
        }
        checkpoint.save(job.folder.checkpoint, state)
        self._saved_at = time.monotonic()
