"""The RLlib multi-agent env, in which each user of a cohort is an agent."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.tune.registry import register_env

from kuaisim.core.errors import InputError
from kuaisim.core.seeding import derive_seed
from kuaisim.envs.adapters.numpy import NumpyAdapter, step_info
from kuaisim.envs.registry import TASKS

ByAgent = dict[Any, Any]


class CohortEnv(MultiAgentEnv):
    """A fixed cohort of agents `user_0`, `user_1`... Each ends when its user leaves.

    The env config holds `simulator`, and may hold `users` (64), `seed`, `action`, `observation`
    and the task's settings. Leavers are not replaced, since RLlib's algorithms crash on new
    agents. RLlib's `episode_return_mean` is the sum over the cohort. As RLlib requires, an agent
    is in `agents` up to and including the step in which it ends.
    """

    def __init__(self, task: str, config: Mapping[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        settings = {"simulator": None, "users": 64, **config}
        plugins = settings.pop("plugins", None)
        if plugins is not None:  # The `SentPlugins` of kuaisim's own trials.
            plugins.install()
        # RLlib checks each copy by resetting it with seed 42. If that alone chose the users,
        # every runner would meet the same ones.
        self._identity = (
            settings.get("seed", 0),
            getattr(config, "worker_index", 0),
            getattr(config, "vector_index", 0),
        )
        if "seed" in settings:
            settings["seed"] = derive_seed(*self._identity)
        self._adapter = NumpyAdapter(task, autoreset=False, **settings)
        self.possible_agents = [f"user_{index}" for index in range(self._adapter.env.users)]
        self._indices = {agent: index for index, agent in enumerate(self.possible_agents)}
        self.agents = self._active_agents = list(self.possible_agents)
        self.observation_spaces = dict.fromkeys(self.agents, self._adapter.observation_space)
        self.action_spaces = dict.fromkeys(self.agents, self._adapter.action_space)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[ByAgent, ByAgent]:
        super().reset(seed=seed)
        self.agents = self._active_agents = list(self.possible_agents)
        if seed is not None and any(self._identity):
            seed = derive_seed(seed, *self._identity)
        observations = self._adapter.reset(seed, self.np_random)
        return dict(zip(self.agents, observations, strict=True)), {}

    def step(  # type: ignore[override]
        self, action_dict: ByAgent
    ) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        agents = self._active_agents
        indices = [self._indices[agent] for agent in agents]
        step = self._adapter.env.step(self._stack(action_dict, indices))
        active = step.active.tolist()
        self.agents = agents
        self._active_agents = [agent for agent in agents if active[self._indices[agent]]]

        def by_agent(values: Any) -> ByAgent:
            return {agent: values[index] for agent, index in zip(agents, indices, strict=True)}

        terminated = by_agent(step.terminated.tolist())
        truncated = by_agent(step.truncated.tolist())
        any_truncated = any(truncated.values())
        columns = step_info(step)
        infos = {
            agent: {name: values[index] for name, values in columns.items()}
            for agent, index in zip(agents, indices, strict=True)
        }
        return (
            by_agent(self._adapter.observe(step.observation)),
            by_agent(step.reward.tolist()),
            terminated | {"__all__": not self._active_agents and not any_truncated},
            truncated | {"__all__": not self._active_agents and any_truncated},
            infos,
        )

    def _stack(self, action_dict: ByAgent, indices: list[int]) -> Any:
        """Stack the agents' actions into one array, with zeros for the users who have left."""
        space = self._adapter.action_space
        for agent in self._active_agents:
            if agent not in action_dict or np.shape(action_dict[agent]) != space.shape:
                raise InputError(
                    f"{agent} needs an action of shape {space.shape}. Give one until it ends."
                )
        given = np.array([action_dict[agent] for agent in self._active_agents])
        actions = np.zeros((len(self._indices), *space.shape), given.dtype)
        actions[indices] = given.reshape(-1, *space.shape)
        return actions


def register_rllib() -> None:
    """Register each task with RLlib as a multi-agent env, under its Gymnasium id.

    Each user is an agent. The env config holds `simulator`, and may hold `users` (64 by default),
    `seed`, `action`, `observation` and the env's settings.

    Example:
        ```python
        from ray.rllib.algorithms.ppo import PPOConfig

        kuaisim.register_rllib()
        env_config = {"simulator": kuaisim.load_simulator("sims/kuairand"), "users": 16}
        config = PPOConfig().environment("KuaiSim/Session-v0", env_config=env_config)
        config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        ```
    """
    for name, task in TASKS.items():
        register_env(task.env_id, partial(CohortEnv, name))
