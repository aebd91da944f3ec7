"""Describes an algorithm so that any process can build it, and wraps it as an RLModule."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import InferenceOnlyAPI
from ray.rllib.core.rl_module.torch import TorchRLModule

from kuaisim.algorithms.base import Algorithm, Problem
from kuaisim.algorithms.settings import AlgorithmSettings
from kuaisim.algorithms.training.trainer import problem_on
from kuaisim.core.plugins.interactive import is_interactive, name_of
from kuaisim.core.plugins.loading import as_data
from kuaisim.core.plugins.sources import SentPlugins, plugins_to_send
from kuaisim.simulator.simulator import Simulator


@dataclass(frozen=True)
class AlgorithmSpec:
    """What each runner and learner needs to build the same algorithm."""

    kind: type[Algorithm]
    settings: AlgorithmSettings
    simulator: Simulator
    task: str
    env: Mapping[str, Any]
    seed: int
    plugins: SentPlugins
    """The plug-ins of the env and the settings that a runner or a learner cannot import."""

    @classmethod
    def of(
        cls,
        kind: type[Algorithm],
        settings: AlgorithmSettings,
        simulator: Simulator,
        task: str,
        env: Mapping[str, Any],
        seed: int,
    ) -> Self:
        importable = None if is_interactive(kind) else name_of(kind)
        plugins = plugins_to_send([settings.model_dump(), as_data(env), importable])
        return cls(kind, settings, simulator, task, env, seed, plugins)

    @cached_property
    def problem(self) -> Problem:
        self.plugins.install()
        return problem_on(self.simulator, self.kind, self.settings, self.task, self.env)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the problem, so that each process has only its simulator's catalogue."""
        fields = {name: value for name, value in vars(self).items() if name != "problem"}
        # Unpickling `plugins` brings the user's modules up to date, so it precedes their classes.
        return {"plugins": self.plugins} | fields

    def build(self) -> Algorithm:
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
