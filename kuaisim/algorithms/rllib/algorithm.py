"""What the two RLlib Algorithms that train kuaisim's algorithms have in common."""

from abc import ABC, abstractmethod
from socket import gethostname
from typing import Any

import ray
from ray.exceptions import RayError
from ray.rllib.algorithms.algorithm import Algorithm as RLlibAlgorithm
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
)
from torch import Tensor

from kuaisim.algorithms.base import Algorithm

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
