"""Turning a policy that is the same for every user into one that can be saved and served."""

from typing import Any

import torch

from kuaisim.algorithms.exported import EXPORTED
from kuaisim.core.devices import CPU
from kuaisim.core.errors import InputError
from kuaisim.core.seeding import one_thread
from kuaisim.evaluation.evaluate import evaluation_env
from kuaisim.policies.resolve import PolicyLike, default_task, resolve
from kuaisim.policies.saved import SavedPolicy
from kuaisim.simulator.simulator import SimulatorLike, as_simulator


@one_thread()
@torch.no_grad()
def export(
    name: PolicyLike, simulator: SimulatorLike, task: str | None = None, **settings: Any
) -> SavedPolicy:
    """Return a baseline or a table of scores as a policy that needs no simulator to recommend.

    Args:
        name: `popular`, `best_rate`, `best_fixed`, `trending`, `uniform`, `click_only`, or a table
            of only `item_id` and `score`. A saved policy is returned as it is.
        simulator: A simulator or its folder.
        task: The task that decides the reward. By default it is `session`, if that has the
            baseline, and otherwise `retention`.
        **settings: The env's settings, such as `reward_weights`.

    Returns:
        A `SavedPolicy`.

    Example:
        ```python
        kuaisim.export("best_rate", "sims/kuairand").save("policies/best_rate")
        ```
    """
    loaded = as_simulator(simulator).to(CPU)
    task = task or default_task(name)
    policy = resolve(name, loaded, task)
    if isinstance(policy, SavedPolicy):
        return policy
    env, conditions, _ = evaluation_env(policy, loaded, task, **settings)
    if not isinstance(conditions["env"]["candidates"], str | dict | None):
        raise InputError("candidates: a saved policy needs a file. Save the DataFrame as one.")
    constant = policy.constant(env)
    kind = EXPORTED[constant.algorithm]
    fixed = kind.settings_type.parse(constant.settings)
    problem = kind.problem_for(fixed, loaded.catalogue, task, conditions["env"])
    origin = {"simulator_checksum": loaded.checksum, "task": task, "env": conditions["env"]}
    origin["evaluation"] = {key: conditions[key] for key in ("users", "seed")}
    weights = {"values": constant.values}
    return SavedPolicy.assemble(constant.algorithm, kind(fixed, problem), weights, origin)
