"""One trial as a Tune Trainable: train to each point of the grid, evaluate, and store."""

import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ray import tune
from ray.rllib.utils.metrics import LEARNER_RESULTS

from kuaisim.algorithms.evaluation import Evaluation, evaluate
from kuaisim.algorithms.policy import Policy
from kuaisim.algorithms.registry import algorithm_named
from kuaisim.algorithms.rllib.algorithm import ColumnarAlgorithm
from kuaisim.algorithms.rllib.config import ColumnarConfig
from kuaisim.algorithms.rllib.learner import REPORTED
from kuaisim.platform.plan import TrialSpec
from kuaisim.platform.storage import Point, Result, TrialFolder
from kuaisim.simulator.simulator import load_simulator

_REPORT_SECONDS = 2


@dataclass(frozen=True)
class Job:
    """A trial, and where and on what it runs."""

    spec: TrialSpec
    simulator: Path
    folder: TrialFolder
    env_runners: int
    learners: int
    gpus_per_learner: float

    def rllib_config(self) -> ColumnarConfig:
        config = ColumnarAlgorithm.get_default_config()
        return config.workers(self.env_runners, self.learners, self.gpus_per_learner)

    def resources(self) -> tune.PlacementGroupFactory:
        if self.spec.is_reference:
            return tune.PlacementGroupFactory([{"CPU": 1}])
        request: Any = ColumnarAlgorithm.default_resource_request(self.rllib_config().to_dict())
        assert isinstance(request, tune.PlacementGroupFactory)
        return request


class Trial(tune.Trainable):
    """Each `step` reports `user_steps`, and the curve's new `points`."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        job: Job = config["job"]
        return job.resources()

    def setup(self, config: dict[str, Any]) -> None:
        """Nothing here can fail: Tune reports an error in `step` far more clearly."""
        self._job: Job = config["job"]
        self._rllib: ColumnarAlgorithm | None = None
        self._curve: list[Point] = []
        self._reported: dict[str, float] = {}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Reusing the process spares each trial the import of torch and RLlib."""
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        if self._rllib is not None:
            self._rllib.stop()

    def step(self) -> dict[str, Any]:
        spec, known = self._job.spec, len(self._curve)
        if not known:
            self._begin()
        if self._rllib is None:
            evaluation = self._evaluate(spec.algorithm, spec.grid)
            user_steps = spec.user_steps
        else:
            self._train(self._rllib, until=spec.grid[known])
            user_steps = self._rllib.user_steps
            if due := [point for point in spec.grid[known:] if point <= user_steps]:
                policy = self._policy(self._rllib)
                evaluation = self._evaluate(policy, due)
                if due[-1] == spec.user_steps:
                    policy.save(self._job.folder.policy)
        done = len(self._curve) == len(spec.grid)
        if done:
            seconds = time.monotonic() - self._began
            self._job.folder.finish(Result(asdict(spec), self._curve, evaluation.metrics, seconds))
        return {"user_steps": user_steps, "points": self._curve[known:], "done": done}

    def _begin(self) -> None:
        job, spec = self._job, self._job.spec
        self._began = time.monotonic()
        self._simulator = load_simulator(job.simulator)
        if self._simulator.checksum != spec.simulator_checksum:
            raise RuntimeError(f"{job.simulator} was refitted during the run. Run it again.")
        job.folder.clear()
        if not spec.is_reference:
            kind = algorithm_named(spec.algorithm)
            settings = kind.settings_type.parse(spec.settings)
            config = job.rllib_config()
            config.problem(kind, settings, self._simulator, spec.task, spec.env, spec.seed)
            self._rllib = ColumnarAlgorithm(config)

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
        evaluation.per_user.to_parquet(self._job.folder.per_user(points[-1]))
        values = {name: estimate["mean"] for name, estimate in evaluation.metrics.items()}
        self._curve += [Point(user_steps=point, values=values | self._reported) for point in points]
        return evaluation
