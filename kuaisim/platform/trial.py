"""One trial as a Tune Trainable: train to each point of the grid, evaluate, and store."""

import time
import traceback
from dataclasses import asdict, dataclass
from socket import gethostname
from typing import Any

from ray import tune
from ray.exceptions import RayError, RayTaskError
from ray.rllib.utils.metrics import LEARNER_RESULTS

from kuaisim.algorithms.evaluation import Evaluation, evaluate
from kuaisim.algorithms.policy import Policy
from kuaisim.algorithms.registry import algorithm_named
from kuaisim.algorithms.rllib.algorithm import ColumnarAlgorithm
from kuaisim.algorithms.rllib.config import ColumnarConfig
from kuaisim.algorithms.rllib.learner import REPORTED
from kuaisim.location import Location, StorageError
from kuaisim.platform import checkpoint
from kuaisim.platform.plan import TrialSpec
from kuaisim.platform.storage import Point, Result, TrialFolder
from kuaisim.simulator.simulator import load_simulator

_REPORT_SECONDS = 2


@dataclass(frozen=True)
class Job:
    """A trial, and where and on what it runs."""

    spec: TrialSpec
    simulator: Location
    folder: TrialFolder
    env_runners: int
    learners: int
    gpus_per_learner: float
    checkpoint_seconds: float
    table: str | None = None
    """Where every node can read the table of scores, if that is what is evaluated."""

    def rllib_config(self) -> ColumnarConfig:
        config = ColumnarAlgorithm.get_default_config()
        return config.workers(self.env_runners, self.learners, self.gpus_per_learner)

    def resources(self) -> tune.PlacementGroupFactory:
        if self.spec.is_fixed:
            return tune.PlacementGroupFactory([{"CPU": 1}])
        request: Any = ColumnarAlgorithm.default_resource_request(self.rllib_config().to_dict())
        assert isinstance(request, tune.PlacementGroupFactory)
        return request


class Trial(tune.Trainable):
    """Each `step` reports `user_steps` and the curve's new `points`, or why it cannot.

    It continues from its folder's checkpoint, so Tune needs none of its own to restart it.
    """

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        job: Job = config["job"]
        return job.resources()

    def setup(self, config: dict[str, Any]) -> None:
        """Nothing here can fail: an error in `step` is reported far more clearly."""
        self._job: Job = config["job"]
        self._rllib: ColumnarAlgorithm | None = None
        self._curve: list[Point] = []
        self._reported: dict[str, float] = {}
        self._began = self._saved = time.monotonic()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Reusing the process spares each trial the import of torch and RLlib."""
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        if self._rllib is not None:
            self._rllib.stop()

    def step(self) -> dict[str, Any]:
        """Tune restarts a trial that raises, so only a fault that may pass is raised."""
        try:
            return self._step()
        except Exception as error:
            if self._may_pass(error):
                raise
            return {"done": True, "error": traceback.format_exc()}

    def _may_pass(self, error: Exception) -> bool:
        if isinstance(error, RayTaskError):  # When one learner dies, the others' all-reduce fails.
            return self._job.learners > 1 and isinstance(error.cause, RuntimeError)
        return isinstance(error, RayError | StorageError)

    def _step(self) -> dict[str, Any]:
        spec, folder, known = self._job.spec, self._job.folder, len(self._curve)
        if not known:
            if not folder.tags():
                return {"done": True, "unseen_on": gethostname()}
            self._begin()
        if (rllib := self._rllib) is None:
            self._finish(self._evaluate(self._job.table or spec.algorithm, spec.grid), runners=[])
            return {"user_steps": spec.user_steps, "points": self._curve, "done": True}

        ahead = spec.grid[len(self._curve) :]
        self._train(rllib, until=ahead[0])
        due = [point for point in ahead if point <= rllib.user_steps]
        if due:
            policy = self._policy(rllib)
            evaluation = self._evaluate(policy, due)
        if done := due == ahead:
            policy.save(folder.policy)
            self._finish(evaluation, rllib.runner_nodes())
        elif time.monotonic() - self._saved >= self._job.checkpoint_seconds:
            own = {"curve": self._curve, "reported": self._reported, "seconds": self._seconds}
            checkpoint.save(folder.checkpoint, {"rllib": rllib.get_state(), **own})
            self._saved = time.monotonic()
        return {"user_steps": rllib.user_steps, "points": self._curve[known:], "done": done}

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _begin(self) -> None:
        job, spec = self._job, self._job.spec
        self._simulator = load_simulator(job.simulator)
        if spec.is_fixed:
            return
        kind = algorithm_named(spec.algorithm)
        settings = kind.settings_type.parse(spec.settings)
        config = job.rllib_config()
        config.problem(kind, settings, self._simulator, spec.task, spec.env, spec.seed)
        self._rllib = ColumnarAlgorithm(config)
        self._saved = time.monotonic()
        if state := checkpoint.load(job.folder.checkpoint):
            self._rllib.set_state(state["rllib"])
            self._curve, self._reported = state["curve"], state["reported"]
            self._began -= state["seconds"]

    def _finish(self, evaluation: Evaluation, runners: list[str]) -> None:
        trial = asdict(self._job.spec)
        result = Result(trial, self._curve, evaluation.metrics, self._seconds, runners)
        self._job.folder.finish(result)

    def _train(self, rllib: ColumnarAlgorithm, until: int) -> None:
        deadline = time.monotonic() + _REPORT_SECONDS
        while rllib.user_steps < until and time.monotonic() < deadline:
            reported = rllib.train().get(LEARNER_RESULTS, {}).get(REPORTED, {})
            self._reported |= {
                f"train/{name}": float(value)
                for name, value in reported.items()
                if value == value  # NaN means that the iteration had no update.
            }

    def _policy(self, rllib: ColumnarAlgorithm) -> Policy:
        spec = self._job.spec
        if not all(tensor.isfinite().all() for tensor in rllib.policy_weights.values()):
            raise FloatingPointError(
                "training diverged: a weight is not finite. Lower the learning rates."
            )
        origin = {
            "simulator_checksum": spec.simulator_checksum,
            "task": spec.task,
            "env": spec.env,
            "evaluation": spec.cohort,
        }
        return Policy.assemble(spec.algorithm, rllib.acting, rllib.policy_weights, origin)

    def _evaluate(self, policy: Policy | str, points: list[int]) -> Evaluation:
        spec = self._job.spec
        evaluation = evaluate(policy, self._simulator, spec.task, **spec.cohort, **spec.env)
        values = {name: estimate["mean"] for name, estimate in evaluation.metrics.items()}
        self._curve += [Point(user_steps=point, values=values | self._reported) for point in points]
        self._job.folder.record(self._curve, evaluation.per_user)
        return evaluation
