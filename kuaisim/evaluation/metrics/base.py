"""The interface of an evaluation metric."""

from abc import ABC, abstractmethod

from torch import Tensor

from kuaisim.envs.plugins import Plugin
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
