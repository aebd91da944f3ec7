"""A Learner that calls an algorithm's `update` many times in one of RLlib's updates."""

import copy
from typing import Any, NoReturn, cast

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from torch import distributed
from torch.nn.utils import parameters_to_vector

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.common.networks import parameters_of
from kuaisim.algorithms.rllib.module import AlgorithmModule
from kuaisim.algorithms.training.trainer import means, run_updates
from kuaisim.core.devices import on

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
