"""The RLlib Algorithm and AlgorithmConfig that both ways of training our algorithms extend."""

from abc import ABC, abstractmethod
from socket import gethostname
from typing import Any, Self

import ray
from ray.exceptions import RayError
from ray.rllib.algorithms.algorithm import Algorithm as RLlibAlgorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
)
from torch import Tensor

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.rllib.env_runner import ColumnarRunner
from kuaisim.algorithms.rllib.learner import AlgorithmModule, AlgorithmSpec, ColumnarLearner
from kuaisim.core.native.library import path_name

_MIN_CPU: Any = 0.001
"""It is typed `Any` because RLlib's annotations ask for whole CPUs, though Ray takes fractions."""
_PROGRESS = "kuaisim_progress"
"""The checkpoint component for what RLlib does not save: the buffer, the users and generators."""


def node_name() -> str:
    """Return this process's host name, and the start of its Ray node's id."""
    return f"{gethostname()} {ray.get_runtime_context().get_node_id()[:8]}"


class BaseAlgorithm(RLlibAlgorithm, ABC):
    config: Any
    metrics: Any
    env_runner_group: Any
    learner_group: Any

    stop_at = 0
    """The user-steps at which the caller next needs the weights."""

    @property
    def acting(self) -> Algorithm:
        """The algorithm without its critics, as the local runner has it."""
        algorithm: Algorithm = self.env_runner_group.local_env_runner.algorithm
        return algorithm

    @property
    @abstractmethod
    def policy_weights(self) -> dict[str, Tensor]:
        """The averaged weights, which are evaluated and exported."""

    @property
    def user_steps(self) -> int:
        key = (ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME)
        return int(self.metrics.peek(key, default=0))

    @abstractmethod
    def runner_nodes(self) -> list[str]:
        """Return the `node_name` of each process that samples."""

    def paths(self) -> list[str]:
        """Return the path through the kernels of each runner and each learner."""
        runners = self.env_runner_group.foreach_env_runner(lambda _: path_name())
        return [*runners, *self._on_learners(lambda _: path_name())]

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> Any:
        state = super().get_state(components, not_components=not_components, **kwargs)
        if self._check_component(_PROGRESS, components, not_components):
            state[_PROGRESS] = self._snapshot()
        return state

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        if _PROGRESS in state:
            self._restore(state[_PROGRESS])

    @abstractmethod
    def _snapshot(self) -> Any: ...

    @abstractmethod
    def _restore(self, snapshot: Any) -> None: ...

    def _on_learners(self, function: Any, only: int | None = None) -> list[Any]:
        """Call the function on each learner, or `only` on that of one rank.

        Return the results in the order of the learners' ranks, or raise the first error.
        """
        if not self.learner_group.is_remote:
            return [result.get() for result in self.learner_group.foreach_learner(function)]
        # RLlib's `foreach_learner` waits for every learner. When one fails, the others wait for
        # its gradients for ever. So we call the actors ourselves, through a private attribute.
        actors = self.learner_group._workers
        chosen = actors if only is None else [actors[only]]
        futures = [actor.apply.remote(function) for actor in chosen]
        pending = futures
        try:
            while pending:
                ready, pending = ray.wait(pending)
                ray.get(ready)
        except RayError:
            for actor in actors:
                ray.kill(actor)
            raise
        return list(ray.get(futures))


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
