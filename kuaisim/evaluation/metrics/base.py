"""The interface of an evaluation metric."""

from abc import ABC, abstractmethod

from torch import Tensor

from kuaisim.envs.plugins import Plugin
from kuaisim.envs.trajectories import Trajectories


class Metric(Plugin, ABC):
    """A function of an evaluation's trajectories. It is reported as `metric/<label>`.

    Name it in `evaluation.metrics`, or pass it to `evaluate`:

        class Clicks(Metric):
            def measure(self, trajectories):
                return trajectories.feedback[..., 0].sum((0, 2))

        kuaisim.evaluate("popular", simulator, "session", metrics=[Clicks])
    """

    @abstractmethod
    def measure(self, trajectories: Trajectories) -> Tensor | float:
        """Return a (B,) value for each episode, or one number for the whole evaluation.

        Only values for each episode get an interval over users, and paired differences.
        """
