"""The AlgorithmConfig of `ColumnarAlgorithm`."""

from collections.abc import Mapping
from typing import Any, Self

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.rllib.env_runner import ColumnarRunner
from kuaisim.algorithms.rllib.evaluation import evaluate_episodes
from kuaisim.algorithms.rllib.learner import ColumnarLearner
from kuaisim.algorithms.rllib.module import AlgorithmModule, AlgorithmSpec
from kuaisim.algorithms.rllib.options import check_options
from kuaisim.algorithms.settings import AlgorithmSettings
from kuaisim.envs.adapters.rllib import register_rllib
from kuaisim.envs.registry import task_named
from kuaisim.simulator.simulator import Simulator

_MIN_CPU: Any = 0.001
"""It is typed `Any` because RLlib's annotations ask for whole CPUs, though Ray takes fractions."""


class ColumnarConfig(AlgorithmConfig):
    """Configures `ColumnarAlgorithm`. RLlib's `seed` stays unset, since it slows torch down."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class)
        self.algorithm_spec: AlgorithmSpec | None = None
        self.overlap = False
        """Whether the remote runners sample while the learners update."""
        # There are no connector states to exchange, and weights are synced in `training_step`.
        self.env_runners(
            env_runner_cls=ColumnarRunner,
            num_env_runners=0,
            merge_env_runner_states=False,
            broadcast_env_runner_states=False,
        )
        self._dont_auto_sync_env_runner_states = True
        # A restarted runner has lost its users. Going back to a checkpoint changes no number.
        self.fault_tolerance(restart_failed_env_runners=False)
        self.evaluation(custom_evaluation_function=evaluate_episodes)
        # These are unset, so that `validate` also notices a request for RLlib's default value.
        vars(self).update(dict.fromkeys(("gamma", "lr", "num_epochs", "train_batch_size")))
        self.env_runners(rollout_fragment_length="auto")

    def validate(self) -> None:
        check_options(self, defaults=ColumnarConfig())
        super().validate()

    def problem(
        self,
        kind: type[Algorithm],
        settings: AlgorithmSettings,
        simulator: Simulator,
        task: str,
        env: Mapping[str, Any],
        seed: int,
    ) -> Self:
        """Train this algorithm on the task's registered multi-agent env."""
        register_rllib()
        # A gamma that the caller set is left for `validate` to refuse.
        if self.algorithm_spec or self.gamma is None:
            self.gamma = settings.gamma
        self.algorithm_spec = spec = AlgorithmSpec.of(kind, settings, simulator, task, env, seed)
        cohort = {"users": settings.users, "action": spec.problem.action, "observation": "ids"}
        self.environment(
            task_named(task).env_id, env_config={"simulator": simulator, **cohort, **env}
        )
        return self

    def workers(self, env_runners: int, learners: int, gpus_per_learner: float) -> Self:
        """Zero runners or learners means one, inside the Algorithm's process."""
        self.env_runners(num_env_runners=env_runners)
        self.learners(num_learners=learners, num_gpus_per_learner=gpus_per_learner)
        self.resources(placement_strategy="SPREAD" if env_runners else "PACK")
        # Sampling and learning take turns, so the Algorithm's process can use an idle core.
        # It must still ask for some: Tune drops an empty bundle, and RLlib then miscounts the rest.
        if env_runners or (learners and not gpus_per_learner):
            self.resources(num_cpus_for_main_process=_MIN_CPU)
            self.env_runners(num_cpus_per_env_runner=1 - _MIN_CPU)
            on_cpu = learners and not gpus_per_learner
            self.learners(num_cpus_per_learner=1 - _MIN_CPU if on_cpu else 0)
        return self

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(
            module_class=AlgorithmModule, model_config={"algorithm_spec": self.algorithm_spec}
        )

    def get_default_learner_class(self) -> type[ColumnarLearner]:
        return ColumnarLearner
