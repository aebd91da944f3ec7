"""One trial as a Tune Trainable: train to each evaluation point, evaluate, and store."""

import gc
import time
from socket import gethostname
from typing import Any

from ray import tune
from ray.exceptions import RayError, RayTaskError
from ray.rllib.utils.metrics import LEARNER_RESULTS

from kuaisim.algorithms.registry import algorithm_named
from kuaisim.algorithms.rllib.algorithm import BaseAlgorithm
from kuaisim.algorithms.rllib.data_parallel import DataParallelAlgorithm
from kuaisim.algorithms.rllib.learner import REPORTED
from kuaisim.algorithms.rllib.module import AlgorithmSpec
from kuaisim.algorithms.rllib.own_algorithms import RLlibAlgorithm, rllib_config
from kuaisim.algorithms.rllib.runners_and_learners import ColumnarAlgorithm
from kuaisim.algorithms.rllib_policy import RLLIB_ALGORITHMS, RLlibSettings
from kuaisim.algorithms.training.offline import data_checksum
from kuaisim.core.devices import resolve_device
from kuaisim.core.errors import Fault, InputError
from kuaisim.core.paths import DiskFullError, StorageError
from kuaisim.core.plugins.loading import is_plugin
from kuaisim.evaluation.evaluate import Evaluation, evaluate
from kuaisim.platform.execution.job import Job, points_of
from kuaisim.platform.execution.reuse import record_files
from kuaisim.platform.storage import checkpoint
from kuaisim.platform.storage.layout import CurvePoint, TrialResult
from kuaisim.policies.trained import Policy
from kuaisim.simulator.simulator import Simulator

RLlibTrainer = BaseAlgorithm | RLlibAlgorithm


def resources_of(job: Job) -> tune.PlacementGroupFactory:
    config = _config(job)
    request: Any = config.algo_class.default_resource_request(config.to_dict())
    assert isinstance(request, tune.PlacementGroupFactory)
    return request


def build_trainer(job: Job, simulator: Simulator) -> RLlibTrainer:
    spec, config = job.spec, _config(job)
    kind = algorithm_named(spec.algorithm)
    problem = (
        kind,
        kind.settings_type.parse(spec.settings),
        simulator,
        spec.task,
        job.env,
        spec.seed,
    )
    if spec.algorithm in RLLIB_ALGORITHMS:
        return RLlibAlgorithm(config, AlgorithmSpec.of(*problem))
    trainer: BaseAlgorithm = config.algo_class(config.problem(*problem))
    return trainer


def _config(job: Job) -> Any:
    spec, resources, gpus = job.spec, job.resources, job.gpus_per_learner
    separate = resources.env_runners, resources.learners, gpus
    if spec.algorithm in RLLIB_ALGORITHMS:
        return rllib_config(spec.algorithm, RLlibSettings.parse(spec.settings), *separate)
    # Unasked, a worker is used only where it changes no number. On a GPU it draws other random
    # numbers, and a plug-in may rely on `act` being called on a copy of its networks.
    changes_no_number = not any(separate) and not is_plugin(spec.algorithm)
    if resources.workers or resources.compile or changes_no_number or spec.data:
        workers, compiles = spec.execution.get("workers", 1), spec.execution.get("compile", False)
        return DataParallelAlgorithm.get_default_config().data_parallel(workers, gpus, compiles)
    config = ColumnarAlgorithm.get_default_config().workers(*separate)
    config.overlap = resources.overlap
    return config


_REPORT_SECONDS = 2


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
        self._started_at = self._saved_at = time.monotonic()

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
        if isinstance(error, RayTaskError):  # When one learner dies, the others' all-reduce fails.
            return self._job.resources.learning_processes > 1 and isinstance(
                error.cause, RuntimeError
            )
        return isinstance(error, RayError | StorageError)

    def _step(self) -> dict[str, Any]:
        spec, folder, known = self._job.spec, self._job.folder, len(self._curve)
        if not known:
            if not folder.tags():
                return {"done": True, "storage_missing_on": gethostname()}
            self._begin()
        rllib = self._rllib
        assert rllib is not None
        remaining = spec.evaluation_steps[len(self._curve) :]
        self._train(rllib, until=remaining[0])
        reached = [point for point in remaining if point <= rllib.user_steps]
        user_steps = rllib.user_steps
        if reached:
            policy = self._policy(rllib)
            evaluation = self._evaluate(policy, reached)
        if done := reached == remaining:
            metrics, runners = evaluation.metrics, rllib.runner_nodes()
            del rllib
            self.cleanup()  # Saving copies the catalogue, so free the memory first.
            policy.save(folder.policy)
            folder.finish(
                TrialResult(
                    spec.record, self._curve, metrics, self._seconds, runners, evaluation.notes
                )
            )
        elif time.monotonic() - self._saved_at >= self._job.resources.checkpoint_seconds:
            progress = {
                "curve": self._curve,
                "reported": self._train_metrics,
                "seconds": self._seconds,
                "layout": self._layout,
            }
            record_files(folder, self._job.plugins.files_read())
            checkpoint.save(folder.checkpoint, {"rllib": rllib.get_state(), **progress})
            self._saved_at = time.monotonic()
        return {"user_steps": user_steps, "points": self._curve[known:], "done": done}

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
        self._layout = type(self._rllib).__name__, bool(job.gpus_per_learner)
        state = checkpoint.load(job.folder.checkpoint)
        if state and state["layout"] == self._layout:  # With other resources, it starts again.
            self._rllib.set_state(state["rllib"])
            self._curve, self._train_metrics = state["curve"], state["reported"]
            self._started_at -= state["seconds"]

    def _check_node(self) -> None:
        """This node may have joined, or the data been edited, since the driver made its checks."""
        job, spec = self._job, self._job.spec
        if job.gpus_per_learner and not job.resources.learners and job.resources.workers < 2:
            resolve_device("cuda")
        if spec.data and data_checksum(spec.settings["data"]) != spec.data:
            raise InputError(
                f"{spec.settings['data']} on {gethostname()} is not what the command began with. "
                "Keep it in storage that every node shares, and run the command again."
            )

    def _train(self, rllib: RLlibTrainer, until: int) -> None:
        deadline, rllib.stop_at = time.monotonic() + _REPORT_SECONDS, until
        while rllib.user_steps < until and time.monotonic() < deadline:
            reported = rllib.train().get(LEARNER_RESULTS, {}).get(REPORTED, {})
            self._train_metrics |= {
                f"train/{name}": float(value)
                for name, value in reported.items()
                if value == value  # NaN means that the iteration had no update.
            }

    def _policy(self, rllib: RLlibTrainer) -> Policy:
        spec, weights = self._job.spec, rllib.policy_weights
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
        return Policy.assemble(spec.algorithm, rllib.acting, weights, origin)

    def _evaluate(self, policy: Policy, points: list[int]) -> Evaluation:
        spec = self._job.spec
        evaluation = evaluate(
            policy, self._simulator, spec.task, **spec.evaluation_options, **self._job.env
        )
        self._curve += points_of(evaluation, points, self._train_metrics)
        record_files(self._job.folder, self._job.plugins.files_read())
        self._job.folder.record(self._curve, evaluation.per_user)
        return evaluation
