"""Turning a heuristic baseline into a policy that can be saved and served."""

from typing import Any

import torch

from kuaisim.algorithms.fixed import EXPORTED
from kuaisim.core.devices import CPU
from kuaisim.core.errors import InputError, unknown
from kuaisim.core.seeding import one_thread
from kuaisim.evaluation.evaluate import default_task, evaluation_env
from kuaisim.policies.baselines import HEURISTIC_NAMES, HEURISTICS
from kuaisim.policies.fixed_rankings import FIXED_RANKINGS
from kuaisim.policies.trained import Policy
from kuaisim.simulator.simulator import SimulatorLike, as_simulator


@one_thread()
@torch.no_grad()
def export(name: str, simulator: SimulatorLike, task: str | None = None, **settings: Any) -> Policy:
    """Return a heuristic baseline as a policy, which needs no simulator to recommend.

    Args:
        name: `popular`, `best_rate`, `best_fixed`, `uniform` or `click_only`.
        simulator: A simulator or its folder.
        task: The task that decides the reward. By default it is `session`, if that has the
            baseline, and otherwise `retention`.
        **settings: The env's settings, such as `reward_weights`.

    Returns:
        A `Policy`.

    Example:
        ```python
        kuaisim.export("best_rate", "sims/kuairand").save("policies/best_rate")
        ```
    """
    if name not in EXPORTED:
        if name in HEURISTIC_NAMES:
            raise InputError(
                f"{name} needs the simulator to act, so it cannot be exported. These can: "
                f"{', '.join(EXPORTED)}."
            )
        raise unknown("heuristic baseline", name, EXPORTED)
    loaded, task, kind = as_simulator(simulator).to(CPU), task or default_task(name), EXPORTED[name]
    env, conditions, _ = evaluation_env(name, loaded, task, **settings)
    if name not in HEURISTICS[task].policies:
        raise InputError(f"{name} is not a baseline of the {task} task. Leave the task out.")
    if not isinstance(conditions["env"]["candidates"], str | dict | None):
        raise InputError("candidates: a saved policy needs a file. Save the DataFrame as one.")
    if name in FIXED_RANKINGS:
        values, skips_history = FIXED_RANKINGS[name](env)
        fixed = kind.settings_type.parse({"skips_history": skips_history})
    else:
        values, fixed = HEURISTICS[task].policies[name](env, env.reset())[0], kind.settings_type()
    algorithm = kind(fixed, kind.problem_for(fixed, loaded.catalogue, task, conditions["env"]))
    origin = {"simulator": loaded.checksum, "task": task, "env": conditions["env"]}
    origin["evaluation"] = {key: conditions[key] for key in ("users", "seed")}
    return Policy.assemble(name, algorithm, {"values": values}, origin)
