"""The Gymnasium envs. Each takes `simulator`, `action`, `observation` and the task's settings."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from kuaisim.envs.adapters.numpy import Array, NumpyAdapter, step_info
from kuaisim.simulator.simulator import SimulatorLike


class GymEnv(gymnasium.Env[Array, Array]):
    """Simulates one user at a time."""

    def __init__(
        self,
        task: str,
        simulator: SimulatorLike | None = None,
        render_mode: None = None,
        **settings: Any,
    ) -> None:
        self._adapter = NumpyAdapter(task, simulator, users=1, autoreset=False, **settings)
        self.observation_space = self._adapter.observation_space
        self.action_space = self._adapter.action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        return self._adapter.reset(seed, self.np_random)[0], {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        step = self._adapter.env.step([action])
        info = {name: values[0] for name, values in step_info(step).items()}
        observation = self._adapter.observe(step.observation)[0]
        return observation, float(step.reward), bool(step.terminated), bool(step.truncated), info


class GymVectorEnv(VectorEnv[Array, Array, Array]):
    """Simulates `num_envs` users in one batch. A user who finishes is replaced in the same step.

    Where `info["_final_obs"]` is true, `info["final_obs"]` holds the old user's last observation.
    """

    def __init__(
        self,
        task: str,
        simulator: SimulatorLike | None = None,
        num_envs: int = 1,
        render_mode: None = None,
        **settings: Any,
    ) -> None:
        self._adapter = NumpyAdapter(task, simulator, users=num_envs, autoreset=True, **settings)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs = num_envs
        self.single_observation_space = self._adapter.observation_space
        self.single_action_space = self._adapter.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        return self._adapter.reset(seed, self.np_random), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        step = self._adapter.env.step(actions)
        observation = self._adapter.observe(step.observation)
        info = step_info(step)
        info |= {f"_{name}": np.ones(self.num_envs, bool) for name in info}
        done = step.terminated | step.truncated
        if done.any():
            final = observation.copy()
            final[done.numpy()] = self._adapter.observe(step.final_observation[done])
            info |= {"final_obs": final, "_final_obs": done.numpy()}
        terminated, truncated = step.terminated.numpy(), step.truncated.numpy()
        return observation, step.reward.numpy(), terminated, truncated, info
