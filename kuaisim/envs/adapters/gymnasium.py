"""The Gymnasium envs. Each takes `simulator`, `action`, `observation` and the task's settings."""

from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from kuaisim.core.errors import InputError, unknown
from kuaisim.envs.adapters.numpy import Array, NumpyAdapter, step_info
from kuaisim.envs.settings import CohortSize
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
        # Gymnasium's array converters take Python's scalars, and refuse NumPy's booleans.
        info = {
            name: values[0] if values.ndim > 1 else values.item()
            for name, values in step_info(step).items()
        }
        observation = self._adapter.observe(step.observation)[0]
        return observation, float(step.reward), bool(step.terminated), bool(step.truncated), info


class GymVectorEnv(VectorEnv[Array, Array, Array]):
    """Simulates `num_envs` users in one batch, with any of Gymnasium's autoreset modes.

    The default mode is Gymnasium's, on which its vector wrappers rely: the step after a user's last
    ignores that env's action, and returns the next user's first observation with a reward of 0.
    """

    def __init__(
        self,
        task: str,
        simulator: SimulatorLike | None = None,
        num_envs: int = 1,
        render_mode: None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **settings: Any,
    ) -> None:
        names = [mode.value for mode in AutoresetMode]
        if autoreset_mode not in (*AutoresetMode, *names):
            raise unknown("autoreset_mode", str(autoreset_mode), names)
        self._mode = AutoresetMode(autoreset_mode)
        # The batched env keeps every env busy, so that it can be compiled. `_restart` then decides
        # which episode an env plays next, and when that begins.
        self._adapter = NumpyAdapter(task, simulator, users=num_envs, autoreset=True, **settings)
        self.metadata = {"autoreset_mode": self._mode}
        self.num_envs = num_envs
        self.single_observation_space = self._adapter.observation_space
        self.single_action_space = self._adapter.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        # An env's next episode is the one with its number among those of its seed. Envs that share
        # a seed take turns, so each one's number grows by their count.
        self._seeds = np.full(num_envs, settings.get("seed", self.np_random.integers(2**63)))
        self._numbers = np.arange(num_envs)
        self._strides = np.full(num_envs, num_envs)
        self._finished = np.zeros(num_envs, bool)
        self._observation: Tensor | None = None

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Array, dict[str, Any]]:
        """Start an episode in every env, or in those that `options["reset_mask"]` marks.

        One seed gives the users of `kuaisim.make` with that seed. With a list, each env plays what
        a single env plays with its seed. An env with no seed goes on to its next episode.
        """
        envs = self._envs_to_reset(options)
        if seed is not None:
            self._reseed(seed, envs)
        if self._observation is None:
            self._observation = self._adapter.env.reset()
        self._observation = self._restart(envs, self._observation)
        self._finished &= ~envs
        return self._adapter.observe(self._observation.clone()), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        waiting = self._finished
        if self._mode == AutoresetMode.DISABLED and waiting.any():
            raise InputError(
                f"the episode in env {waiting.argmax()} has ended, and autoreset is disabled. "
                'Call reset(options={"reset_mask": terminated | truncated}) before step().'
            )
        step = self._adapter.env.step(actions)
        reward = step.reward.numpy()
        terminated = step.terminated.numpy()
        truncated = step.truncated.numpy()
        info = step_info(step)
        for values in (reward, terminated, truncated, *info.values()):
            values[waiting] = 0
        info |= {f"_{name}": ~waiting for name in info}
        done = terminated | truncated
        is_same_step = self._mode == AutoresetMode.SAME_STEP
        if is_same_step:
            self._observation = self._restart(done, step.final_observation)
        else:
            self._observation = self._restart(waiting, step.final_observation)
            self._finished = done
        observation = self._adapter.observe(self._observation.clone())
        if is_same_step and done.any():
            final = observation.copy()
            final[done] = self._adapter.observe(step.final_observation[torch.tensor(done)])
            info |= {"final_obs": final, "_final_obs": done}
        return observation, reward, terminated, truncated, info

    def _envs_to_reset(self, options: dict[str, Any] | None) -> Array:
        # The key stays in `options`, where `RecordEpisodeStatistics` looks for it afterwards.
        envs = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        if envs.dtype != bool or envs.shape != (self.num_envs,):
            raise InputError(
                f"reset_mask must be {self.num_envs} booleans, one for each env. It has shape "
                f"{envs.shape} and type {envs.dtype}."
            )
        if self._observation is None and not envs.all():
            raise InputError("the first reset() must start every env. Leave out reset_mask.")
        return envs

    def _reseed(self, seed: int | Sequence[int | None], envs: Array) -> None:
        if not isinstance(seed, Iterable):
            super().reset(seed=_checked_seed(seed))
            self._seeds[envs] = seed
            self._strides[envs] = self.num_envs
            self._numbers[envs] = envs.nonzero()[0]
            return
        seeds = [None if one is None else _checked_seed(one) for one in seed]
        if len(seeds) != self.num_envs:
            raise InputError(
                f"there are {len(seeds)} seeds for {self.num_envs} envs. Give one for each env, "
                "or a single number."
            )
        for index in envs.nonzero()[0]:
            if seeds[index] is not None:
                self._seeds[index] = seeds[index]
                self._numbers[index] = 0
                self._strides[index] = 1

    def _restart(self, envs: Array, observation: Tensor) -> Tensor:
        """Begin the next episode of each of these envs. The others keep their `observation`."""
        if not envs.any():
            return observation
        mask = torch.tensor(envs)
        seeds = torch.tensor(self._seeds[envs])
        numbers = torch.tensor(self._numbers[envs])
        self._numbers[envs] += self._strides[envs]
        return self._adapter.env.restart(mask, seeds, numbers).where(mask[:, None], observation)


def _checked_seed(seed: object) -> int:
    return CohortSize.parse({"users": 1, "seed": seed}).seed
