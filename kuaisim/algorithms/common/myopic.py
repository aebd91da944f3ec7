"""What the learners that cannot look ahead share."""

from abc import ABC
from collections.abc import Mapping
from typing import Any, ClassVar

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.settings import AlgorithmSettings
from kuaisim.core.errors import InputError


class MyopicLearner(Algorithm, ABC):
    """Learns each slate from that request's feedback alone, and so never reads the discount.

    It does not run on the retention task. Every other row of that leaderboard ranks a small pool,
    so slates from the whole catalogue would have an unfair advantage.
    """

    action_kind = "slate"
    reads_session = True
    learns_from = "replay"
    tasks = ("listwise", "session")
    task_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {"session": {"gamma": 0}}

    @classmethod
    def settings_for(
        cls, task: str, given: Mapping[str, Any], where: str = ""
    ) -> AlgorithmSettings:
        settings = super().settings_for(task, given, where)
        if task == "session" and settings.gamma:
            key = f"{where}.gamma" if where else "gamma"
            raise InputError(
                f"{key}: {cls.__name__} learns from each request alone, so a discount would change "
                "nothing. Remove it, or use a learner that looks ahead, such as slateq or slot_ppo."
            )
        return settings
