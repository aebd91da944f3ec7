"""The AlgorithmConfig of `ColumnarAlgorithm`."""

from typing import Any, Self

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from kuaisim.algorithms.rllib.env_runner import ColumnarRunner
from kuaisim.algorithms.rllib.learner import ColumnarLearner
from kuaisim.algorithms.rllib.module import AlgorithmModule, AlgorithmSpec

_MIN_CPU: Any = 0.001
"""It is typed `Any` because RLlib's annotations ask for whole CPUs, though Ray takes fractions."""


class ColumnarConfig(AlgorithmConfig):
    """Tells RLlib to use our runner and our learner, which pass columns of rows and not episodes.

    They read the algorithm's settings, and ignore RLlib's options for training, such as `lr`.
    RLlib's `seed` stays unset, since it slows torch down.
    """

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class)
        self.algorithm_spec: AlgorithmSpec | None = None
        self.overlap = False
        """Whether separate runners sample while the learners update."""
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

    def problem(self, spec: AlgorithmSpec) -> Self:
        """Train this algorithm. RLlib gets no env, since each process that samples makes one."""
        self.algorithm_spec = spec
        return self

    def processes(self, env_runners: int, learners: int, gpus_per_learner: float) -> Self:
        """Zero runners or learners means one, inside the Algorithm's process."""
        self.env_runners(num_env_runners=env_runners)
        self.learners(num_learners=learners, num_gpus_per_learner=gpus_per_learner)
        self.resources(placement_strategy="SPREAD" if env_runners else "PACK")
        has_cpu_learners = learners > 0 and not gpus_per_learner
        # Sampling and learning take turns, so the Algorithm's process can use an idle core.
        # It must still ask for some: Tune drops an empty bundle, and RLlib then miscounts the rest.
        if env_runners or has_cpu_learners:
            self.resources(num_cpus_for_main_process=_MIN_CPU)
            self.env_runners(num_cpus_per_env_runner=1 - _MIN_CPU)
            self.learners(num_cpus_per_learner=1 - _MIN_CPU if has_cpu_learners else 0)
        return self

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(
            module_class=AlgorithmModule, model_config={"algorithm_spec": self.algorithm_spec}
        )

    def get_default_learner_class(self) -> type[ColumnarLearner]:
        return ColumnarLearner
