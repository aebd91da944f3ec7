"""The conversion to and from NumPy that the Gymnasium and RLlib adapters share."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from kuaisim.core.errors import InputError, unknown
from kuaisim.envs.base import MAX_REQUESTS
from kuaisim.envs.features import LIMIT, Features
from kuaisim.envs.registry import make, task_named
from kuaisim.envs.step import Step
from kuaisim.simulator import observation as layout
from kuaisim.simulator.simulator import SimulatorLike, as_simulator

Array = NDArray[Any]


class NumpyAdapter:
    """Wraps a batched env, and describes a single user's observation and action spaces."""

    def __init__(
        self,
        task: str,
        simulator: SimulatorLike | None,
        *,
        users: int,
        autoreset: bool,
        action: str | None = None,
        observation: str = "features",
        **settings: Any,
    ) -> None:
        if observation not in ("features", "ids"):
            raise unknown("observation", observation, ("features", "ids"))
        if "device" in settings:
            raise InputError("this adapter gives NumPy arrays. For a `device`, use `kuaisim.make`.")
        self._seeded = "seed" in settings
        self.env = make(
            task,
            as_simulator(simulator),
            users=users,
            action=action or task_named(task).vector_action,
            autoreset=autoreset,
            **settings,
        )
        catalogue = self.env.simulator.catalogue
        self.action_space = self.env.actions.space
        self._features: Features | None = None
        if observation == "features":
            self._features = Features(catalogue, self.env.settings.slate_size)
            self.observation_space = spaces.Box(-LIMIT, LIMIT, (self._features.width,), np.float32)
        else:
            low = np.zeros(layout.WIDTH, np.int32)
            high = np.full(layout.WIDTH, MAX_REQUESTS, np.int32)
            low[layout.ITEMS] = layout.PADDING
            high[layout.USER] = catalogue.n_users
            high[layout.ITEMS] = catalogue.n_items - 1
            high[layout.FEEDBACK] = 2 ** len(catalogue.behaviours) - 1
            self.observation_space = spaces.Box(low, high, dtype=np.int32)

    def reset(self, seed: int | None, entropy: np.random.Generator) -> Array:
        """As in Gymnasium, an env that was never given a seed draws a random one."""
        if seed is None and not self._seeded:
            seed = int(entropy.integers(2**63))
        self._seeded = True
        return self.observe(self.env.reset(seed))

    def observe(self, observation: Tensor) -> Array:
        shown: Tensor = observation if self._features is None else self._features(observation)
        return shown.numpy()


def step_info(step: Step) -> dict[str, Array]:
    names = ["slate", "feedback", "immediate_reward", "session_end", "return_day"]
    if step.amounts.numel():
        names.append("amounts")
    return {name: getattr(step, name).numpy() for name in names}
