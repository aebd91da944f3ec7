"""The built-in metrics by name, and how the chosen ones are computed."""

from collections.abc import Mapping
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from kuaisim.core.plugin_choices import PluginKind
from kuaisim.envs.plugins import checked
from kuaisim.envs.trajectories import Trajectories
from kuaisim.evaluation.metrics.base import Metric
from kuaisim.evaluation.metrics.diversity import CategoryEntropy, Gini, Novelty

METRICS = PluginKind(
    "metric", Metric, {"category_entropy": CategoryEntropy, "gini": Gini, "novelty": Novelty}
)


def measure(metrics: Mapping[str, Metric], trajectories: Trajectories) -> dict[str, Tensor]:
    """Return each metric's (B,) or single value, under the name that it is reported with."""
    found = {}
    for label, metric in metrics.items():
        values: object = metric.measure(trajectories)
        if isinstance(values, Real | np.ndarray):
            values = torch.tensor(values)
        found[f"metric/{label}"] = checked(metric, "measure", values, trajectories.users.shape, ())
    return found
