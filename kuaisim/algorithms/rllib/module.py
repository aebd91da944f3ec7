"""Wraps an algorithm as an RLModule."""

from dataclasses import dataclass
from typing import Any

from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import InferenceOnlyAPI
from ray.rllib.core.rl_module.torch import TorchRLModule

from kuaisim.algorithms.base import Algorithm, AlgorithmSettings, Problem
from kuaisim.core.live_plugins import LivePlugins


@dataclass(frozen=True)
class AlgorithmSpec:
    """What each runner and learner needs to build the same algorithm."""

    kind: type[Algorithm]
    settings: AlgorithmSettings
    problem: Problem
    seed: int
    live: LivePlugins
    """The plug-ins of the env and the settings that a runner or a learner cannot import."""

    def build(self) -> Algorithm:
        self.live.install()
        return self.kind.build(self.settings, self.problem, self.seed)

    def __deepcopy__(self, memo: object) -> "AlgorithmSpec":
        """RLlib copies its config often, and an immutable spec needs no copy."""
        return self


class AlgorithmModule(TorchRLModule, InferenceOnlyAPI):
    model_config: Any

    def setup(self) -> None:
        self.algorithm: Algorithm = self.model_config["algorithm_spec"].build()
        if self.inference_only:
            self.algorithm.for_acting()

    def get_non_inference_attributes(self) -> list[str]:
        return [f"algorithm.{name}" for name in self.algorithm.learning_only]

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {Columns.ACTIONS: self.algorithm.act(batch[Columns.OBS]).action}
