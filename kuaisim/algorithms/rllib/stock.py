"""RLlib's own PPO and SAC learners, fed with columns."""

from typing import Any, ClassVar, cast

import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.algorithms.sac.torch.sac_torch_learner import SACTorchLearner
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.distribution.torch.torch_distribution import TorchDiagGaussian
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from torch import Tensor

from kuaisim.algorithms.base import Algorithm, StockAlgorithm
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.ppo import PPO
from kuaisim.algorithms.rllib.learner import ColumnarLearner, OwnLearner
from kuaisim.algorithms.rllib.module import AlgorithmModule
from kuaisim.algorithms.sac import SAC


class StockModule(AlgorithmModule):
    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return cast(StockAlgorithm, self.algorithm).outputs(batch)


class PPOModule(StockModule, ValueFunctionAPI):
    def setup(self) -> None:
        super().setup()
        self.action_dist_cls = TorchDiagGaussian

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Tensor:
        values: Tensor = cast(PPO, self.algorithm).value(embeddings)[:, 0]
        return values


class StockLearner(ColumnarLearner):
    """The losses and gradients are RLlib's. Its checks of the gradients, 4 ms a step, are not."""

    reported: ClassVar[tuple[str, ...]]
    """Which of the learner's own metrics go to MLflow."""

    def learn(self, batch: Batch) -> dict[str, float]:
        algorithm = cast(StockAlgorithm, self.algorithm)
        for columns in algorithm.minibatches(batch):
            rows = {DEFAULT_MODULE_ID: columns}
            outputs = self.module.forward_train(rows)
            self.compute_gradients(self.compute_losses(fwd_out=outputs, batch=rows))
            for optimizer in algorithm.optimizers.values():
                optimizer.step()
        latest = {name: self.metrics.peek((DEFAULT_MODULE_ID, name)) for name in self.reported}
        self.metrics.reduce()  # Until then it holds each step's losses, and with them their graphs.
        return {name: torch.as_tensor(value).item() for name, value in latest.items()}


class PPOLearner(StockLearner, PPOTorchLearner):
    reported = ("policy_loss", "vf_loss", "entropy")


class SACLearner(StockLearner, SACTorchLearner):  # type: ignore[misc]
    reported = ("policy_loss", "qf_loss", "alpha_value")

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        # RLlib keeps alpha outside the module, where its checkpoints lose it.
        self.curr_log_alpha[module_id] = cast(SAC, self.algorithm).log_alpha
        super().configure_optimizers_for_module(module_id, config)


def classes_for(kind: type[Algorithm]) -> tuple[type[AlgorithmModule], type[ColumnarLearner]]:
    if issubclass(kind, PPO):
        return PPOModule, PPOLearner
    if issubclass(kind, SAC):
        return StockModule, SACLearner
    return AlgorithmModule, OwnLearner
