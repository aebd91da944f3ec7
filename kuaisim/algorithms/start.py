"""Starting a learner from a trained policy, which its setting `init` names."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kuaisim.algorithms.base import Algorithm, Problem
from kuaisim.algorithms.common.networks import TargetNetworks
from kuaisim.algorithms.settings import AlgorithmSettings
from kuaisim.core.errors import InputError


@dataclass(frozen=True)
class Start:
    """The weights with which a policy acts. Critics and optimizers are not kept with a policy."""

    algorithm: str
    action: str
    weights: Mapping[str, Tensor]


def build_learner(
    kind: type[Algorithm],
    settings: AlgorithmSettings,
    problem: Problem,
    seed: int,
    start: Start | None,
) -> Algorithm:
    """Initialise the weights from the seed, and then replace those that `start` has."""
    algorithm = kind.build(settings, problem, seed)
    if start is None:
        return algorithm
    _check_fits(algorithm, start)
    algorithm.load_state_dict(start.weights, strict=False)
    for module in algorithm.modules():
        if isinstance(module, TargetNetworks):
            module.copy_networks()
    return algorithm


def _check_fits(algorithm: Algorithm, start: Start) -> None:
    """Refuse a partial match, which would leave random weights in what looks like a warm start."""
    action = algorithm.problem.action
    if start.action != action:
        raise InputError(
            f"the policy of {start.algorithm} gives {start.action} actions, and this learner gives "
            f"{action} actions. Start from a learner of the same kind."
        )
    ours = {name: weights.shape for name, weights in algorithm.acting_weights().items()}
    theirs = {name: weights.shape for name, weights in start.weights.items()}
    for name in sorted({*ours, *theirs}):
        if ours.get(name) != theirs.get(name):
            raise InputError(
                f"the policy of {start.algorithm} has other networks than this learner: {name} is "
                f"{_described(theirs.get(name))} there, and {_described(ours.get(name))} here. "
                "Start from the same algorithm, with the same encoder and sizes."
            )


def _described(shape: torch.Size | None) -> str:
    return "absent" if shape is None else f"of shape {tuple(shape)}"
