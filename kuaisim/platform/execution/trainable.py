"""A trial on Ray: a Tune Trainable, which trains in one of RLlib's algorithms."""

import gc
import math
from typing import Any

from ray import tune
from ray.exceptions import RayError, RayTaskError
from ray.rllib.utils.metrics import LEARNER_RESULTS
from torch import Tensor

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.registry import algorithm_named
from kuaisim.algorithms.rllib.algorithm import BaseAlgorithm
from kuaisim.algorithms.rllib.data_parallel import DataParallelAlgorithm
from kuaisim.algorithms.rllib.learner import REPORTED, AlgorithmSpec
from kuaisim.algorithms.rllib.own_algorithms import RLlibAlgorithm, rllib_config
from kuaisim.algorithms.rllib.runners_and_learners import SeparateRunnersAlgorithm
from kuaisim.algorithms.rllib_policy import RLLIB_ALGORITHMS, RLlibSettings
from kuaisim.algorithms.start import Start
from kuaisim.platform.execution.job import Job
from kuaisim.platform.execution.trial import TRAINER_SNAPSHOTS, Training, Trial
from kuaisim.simulator.simulator import Simulator

RLlibTrainer = BaseAlgorithm | RLlibAlgorithm


def resources_of(job: Job) -> tune.PlacementGroupFactory:
    config = _config(job)
    request: Any = config.algo_class.default_resource_request(config.to_dict())
    assert isinstance(request, tune.PlacementGroupFactory)
    return request


def build_trainer(job: Job, simulator: Simulator, start: Start | None = None) -> RLlibTrainer:
    trial = job.spec
    kind = algorithm_named(trial.algorithm)
    settings = kind.settings_type.parse(trial.settings)
    spec = AlgorithmSpec.of(kind, settings, simulator, trial.task, job.env, trial.seed, start)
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


class _RLlibTraining:
    """A trial's `Training`, in one of RLlib's algorithms."""

    def __init__(self, rllib: RLlibTrainer) -> None:
        self._rllib = rllib

    @property
    def layout(self) -> str:
        if isinstance(self._rllib, DataParallelAlgorithm):
            return TRAINER_SNAPSHOTS
        return type(self._rllib).__name__

    @property
    def user_steps(self) -> int:
        return self._rllib.user_steps

    @property
    def acting(self) -> Algorithm:
        return self._rllib.acting

    @property
    def policy_weights(self) -> dict[str, Tensor]:
        return self._rllib.policy_weights

    def train(self, until: int) -> dict[str, float]:
        self._rllib.stop_at = until
        reported = self._rllib.train().get(LEARNER_RESULTS, {}).get(REPORTED, {})
        # NaN means that the iteration had no update.
        return {name: float(value) for name, value in reported.items() if not math.isnan(value)}

    def runner_nodes(self) -> list[str]:
        return self._rllib.runner_nodes()

    def paths(self) -> list[str]:
        return self._rllib.paths()

    def get_state(self) -> Any:
        if isinstance(self._rllib, DataParallelAlgorithm):
            return self._rllib.trainer_snapshots()
        return self._rllib.get_state()

    def set_state(self, state: Any) -> None:
        if isinstance(self._rllib, DataParallelAlgorithm):
            self._rllib.restore_trainers(state)
        else:
            self._rllib.set_state(state)

    def stop(self) -> None:
        self._rllib.stop()
        del self._rllib
        gc.collect()  # RLlib's objects refer to each other, and hold the replay buffer.


class _RayTrial(Trial):
    def build(self, simulator: Simulator, start: Start | None) -> Training:
        return _RLlibTraining(build_trainer(self.job, simulator, start))

    def is_transient(self, error: Exception) -> bool:
        """On Ray, a restart also cures the loss of a process or a node."""
        if isinstance(error, RayTaskError):
            # When one learner dies, the others' all-reduce fails with a RuntimeError.
            has_several_learners = self.job.resources.learning_processes > 1
            return has_several_learners and isinstance(error.cause, RuntimeError)
        return isinstance(error, RayError) or super().is_transient(error)


class TrialTrainable(tune.Trainable):
    """Tune restarts one whose `step` raises, and needs no checkpoint of its own for that."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return resources_of(config["job"])

    def setup(self, config: dict[str, Any]) -> None:
        self._trial = _RayTrial(config["job"])

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Reuse this actor for another trial, which spares it importing torch and RLlib."""
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        self._trial.close()

    def step(self) -> dict[str, Any]:
        return dict(self._trial.step())
