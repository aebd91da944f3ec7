"""An algorithm as RLlib's RLModule, and the Learner that calls its `update` many times at once."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, Self, cast

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.apis import InferenceOnlyAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import distributed
from torch.nn.utils import parameters_to_vector

from kuaisim.algorithms.base import Algorithm, Problem
from kuaisim.algorithms.common.networks import parameters_of
from kuaisim.algorithms.settings import AlgorithmSettings
from kuaisim.algorithms.start import Start, build_learner
from kuaisim.algorithms.training.trainer import means, problem_on, run_updates
from kuaisim.core.devices import on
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
    start: Start | None = None

    @classmethod
    def of(
        cls,
        kind: type[Algorithm],
        settings: AlgorithmSettings,
        simulator: Simulator,
        task: str,
        env: Mapping[str, Any],
        seed: int,
        start: Start | None = None,
    ) -> Self:
        importable = None if is_interactive(kind) else name_of(kind)
        plugins = plugins_to_send([settings.model_dump(), as_data(env), importable])
        return cls(kind, settings, simulator, task, env, seed, plugins, start)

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
        return build_learner(self.kind, self.settings, self.problem, self.seed, self.start)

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


REPORTED = "reported"
"""The key, in a learner's results, of the numbers that `Algorithm.update` returned."""


class ColumnarLearner(TorchLearner):
    """Runs `Algorithm.update` on each minibatch, without RLlib's costly per-step hooks."""

    config: Any

    @property
    def algorithm(self) -> Algorithm:
        return cast(AlgorithmModule, self.module[DEFAULT_MODULE_ID]).algorithm

    @property
    def rank(self) -> int:
        return distributed.get_rank() if self.config.num_learners > 1 else 0

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        self.algorithm.for_learning(config.algorithm_spec.seed, self.rank, self.device)
        for name, optimizer in self.algorithm.optimizers.items():
            self.register_optimizer(
                module_id=module_id,
                optimizer_name=name,
                optimizer=optimizer,
                params=parameters_of(optimizer),
            )

    def _set_optimizer_state(self, state: Any) -> None:
        """Copy it, or the learners of one node would all update one array in the object store."""
        super()._set_optimizer_state(copy.deepcopy(state))

    def update(self, *args: Any, updates: int = 1, **kwargs: Any) -> Any:
        """Cut the batch into `updates` parts, and learn from each in turn."""
        self._updates = updates
        return super().update(*args, **kwargs)

    def _update(self, batch: dict[str, Any], **kwargs: Any) -> tuple[Any, Any, Any]:
        with on(self.device):
            reports = run_updates(self.algorithm, batch[DEFAULT_MODULE_ID], self._updates)
        for name, mean in means(reports).items():
            self.metrics.log_value((REPORTED, name), mean, reduce="mean")
        return {}, {}, {}

    def compute_loss_for_module(self, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("an algorithm's losses are inside its `update`")

    def _make_modules_ddp_if_necessary(self) -> None:
        """Keep learners identical without RLlib's DDP wrapper, which only sees a `forward`."""
        if self.config.num_learners > 1:
            for tensor in self.algorithm.state_dict().values():
                if tensor.device == self.device:  # A `Counter` stays on the host.
                    distributed.broadcast(tensor, src=0)
            for optimizer in self.algorithm.optimizers.values():
                optimizer.register_step_pre_hook(_average_gradients)


def _average_gradients(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    parameters = parameters_of(optimizer)
    # A shard may leave a parameter unused, and every learner must still send the same length.
    flat = parameters_to_vector(
        torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for parameter in parameters
    )
    distributed.all_reduce(flat)
    flat /= distributed.get_world_size()
    averaged = flat.split([parameter.numel() for parameter in parameters])
    for parameter, mean in zip(parameters, averaged, strict=True):
        parameter.grad = mean.view_as(parameter)
