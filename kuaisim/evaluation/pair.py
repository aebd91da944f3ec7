"""Two policies under the same conditions, so that their episodes are paired."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kuaisim.evaluation.evaluate import PolicyLike, Resolved, evaluation_env, resolve
from kuaisim.policies.trained import Policy
from kuaisim.simulator.simulator import Simulator


class Pair(NamedTuple):
    policies: list[Resolved]
    conditions: dict[str, Any]
    """They are as in `Evaluation.conditions`."""
    settings: dict[str, Any]
    """The env's settings for both policies, and any `action` that was given."""


def pair(
    a: PolicyLike, b: PolicyLike, simulator: Simulator, task: str, given: Mapping[str, Any]
) -> Pair:
    """`given` holds arguments of `evaluate`. The rest are one policy's defaults.

    That policy is the first that was trained on this task, or else the first trained one.
    """
    given = dict(given)
    observation = given.pop("observation", None)
    policies = [resolve(policy, simulator, task, observation) for policy in (a, b)]
    leading = min(policies, key=lambda it: _precedence(it, task))
    conditions = evaluation_env(leading, simulator, task, **given).conditions
    action = {"action": given["action"]} if "action" in given else {}
    return Pair(policies, conditions, conditions["env"] | action)


def _precedence(policy: Resolved, task: str) -> int:
    return int(policy.origin["task"] != task) if isinstance(policy, Policy) else 2
