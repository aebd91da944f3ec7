"""The metrics that an evaluation can add to its task's: the interface and the built-in ones."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from kuaisim.core.plugins.loading import PluginKind
from kuaisim.envs.plugins import Plugin, checked
from kuaisim.envs.trajectories import Trajectories


class Metric(Plugin, ABC):
    """A function of an evaluation's trajectories. It is reported as `metric/<label>`.

    Name a subclass in an experiment's `evaluation.metrics`, or pass it to `evaluate`. Its default
    label is the class's name in snake case. It can read `self.simulator`, the env's
    `self.settings`, and the `self.options` that it declares in a nested `Options` class.

    Example:
        ```python
        from kuaisim.extend import Metric


        class TagShare(Metric):
            def measure(self, trajectories):
                tagged = self.simulator.catalogue.item_attribute("tag").has(3)  # (N,)
                shares = tagged[trajectories.slates].float().mean(2)  # (T, B)
                return (shares * trajectories.shown).sum(0) / trajectories.shown.sum(0)


        result = kuaisim.evaluate("popular", "sims/kuairand", "session", metrics=[TagShare])
        print(result.metrics["metric/tag_share"])
        ```
    """

    @abstractmethod
    def measure(self, trajectories: Trajectories) -> Tensor | float:
        """Return a (B,) value for each episode, or one number for the whole evaluation.

        Only values for each episode get an interval over users, and paired differences.
        """


class CategoryEntropy(Metric):
    """The entropy in bits of an episode's categories. An item's category is its first value."""

    class Options(Metric.Options):
        attribute: str = "tag"
        """The item attribute whose first value is an item's category."""

    options: Options

    def setup(self) -> None:
        self._attribute = self.simulator.catalogue.item_attribute(self.options.attribute)

    def measure(self, trajectories: Trajectories) -> Tensor:
        categories = self._attribute.first[trajectories.slates].transpose(0, 1)
        shown = trajectories.shown.T[..., None].expand_as(categories).float()
        counts = torch.zeros(len(categories), len(self._attribute.values) + 1)
        counts.scatter_add_(1, categories.flatten(1), shown.flatten(1))
        entropy: Tensor = torch.special.entr(counts / counts.sum(1, keepdim=True)).sum(1)
        return entropy / torch.tensor(2.0).log()


class Gini(Metric):
    """The Gini coefficient of exposure: 0 if all items are shown equally, and near 1 if few are.

    Sampling noise raises it, so compare only evaluations that show about as many items.
    """

    def measure(self, trajectories: Trajectories) -> float:
        n_items, shown = self.simulator.n_items, trajectories.slates[trajectories.shown]
        counts = shown.flatten().bincount(minlength=n_items).sort().values.double()
        ranks = 2 * torch.arange(1, n_items + 1) - n_items - 1
        return float((ranks * counts).sum() / (n_items * counts.sum()))


class Novelty(Metric):
    """An episode's mean self-information, which is -log2 of an item's share of the log's rows."""

    def measure(self, trajectories: Trajectories) -> Tensor:
        counts = self.simulator.catalogue.item_counts + 1  # An item may have no training rows.
        bits = -(counts / counts.sum()).log2()[trajectories.slates].mean(2)
        return (bits * trajectories.shown).sum(0) / trajectories.shown.sum(0)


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
