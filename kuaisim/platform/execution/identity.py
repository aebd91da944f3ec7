"""A trial's identity: everything that decides its result, in a form that later releases keep.

Three rules keep the ids of stored trials from changing without cause. A setting that was added
later is left out while it has its `Neutral` value. A revision of 1 is left out. And a trial that a
revision does not affect keeps the identity that it had before that revision.
"""

from collections.abc import Callable, Mapping
from typing import Any

from kuaisim.algorithms.registry import algorithm_named
from kuaisim.core.plugin_sources import plugins_in
from kuaisim.core.plugins import is_plugin
from kuaisim.envs import metrics
from kuaisim.envs.registry import task_named
from kuaisim.evaluation import heuristics
from kuaisim.evaluation.external_rankers import is_evaluation_only, is_score_table

Identity = dict[str, Any]
_RULE_KEYS = {"env.leave": "leave", "env.returns": "returns"}
"""The keys under which release 0.1.0 recorded these two."""


def revisions_of(algorithm: str | None, task: str) -> dict[str, int]:
    """The present revision of each part of the code that decides a trial's result."""
    if algorithm is None or is_evaluation_only(algorithm):
        revision = heuristics.REVISIONS.get(algorithm or "", 1)
    else:
        revision = algorithm_named(algorithm).revision
    return {"algorithm": revision, "task": task_named(task).revision, "metrics": metrics.REVISION}


def user_code(trial: Mapping[str, Any]) -> dict[str, str]:
    """The plug-ins and score tables that a trial's description names, by their keys."""
    nested = plugins_in({group: trial[group] for group in ("env", "settings", "evaluation")})
    names = {_RULE_KEYS.get(key, key): name for key, name in nested.items()}
    if is_plugin(algorithm := trial["algorithm"]) or is_score_table(algorithm):
        names["algorithm"] = algorithm
    return names


def identity_of(values: Identity, revisions: Mapping[str, int]) -> Identity:
    """`values` is the trial's description, without its neutral settings."""
    revisions = dict(revisions)
    while unaffected := _UNAFFECTED.get((values["algorithm"], revisions["algorithm"])):
        if (earlier := unaffected(values)) is None:
            break
        values, revisions["algorithm"] = earlier, revisions["algorithm"] - 1
    raised = {part: number for part, number in revisions.items() if number != 1}
    return values | ({"revisions": raised} if raised else {})


def _hac_outside_the_paper_preset(values: Identity) -> Identity | None:
    return None if values["env"]["preset"] == "paper" else values


def _undiscounted_cem_on_one_learner(values: Identity) -> Identity | None:
    """Revision 1 never discounted, and recorded its unused default as `gamma`."""
    if values["settings"]["gamma"] != 1 or values["learners"] != 1:
        return None
    return values | {"settings": values["settings"] | {"gamma": 0.9}}


def _sac_without_a_next_value(values: Identity) -> Identity | None:
    return None if values["settings"]["gamma"] else values


_UNAFFECTED: dict[tuple[str, int], Callable[[Identity], Identity | None]] = {
    ("hac", 2): _hac_outside_the_paper_preset,
    ("cem", 2): _undiscounted_cem_on_one_learner,
    ("sac", 2): _sac_without_a_next_value,
}
"""For an algorithm and a revision, a function that returns a trial's values under the previous
revision, or None if the revision changes its numbers. An unlisted revision affects every trial."""
