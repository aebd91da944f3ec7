"""Two policies' episodes with the same users, request by request, as plain data for a page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2
import torch
from pydantic import Field

from kuaisim.core.devices import CPU
from kuaisim.core.seeding import one_thread
from kuaisim.core.settings import Settings
from kuaisim.data.attributes import Attributes
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.registry import task_named
from kuaisim.envs.scenarios.base import TopicScenario
from kuaisim.evaluation.evaluate import evaluation_env, paired
from kuaisim.extras.watch.recorder import HiddenStep, Recording, record
from kuaisim.extras.watch.states import numbers, of_episode, quantities
from kuaisim.policies.resolve import PolicyLike
from kuaisim.simulator.returns import CHURN
from kuaisim.simulator.simulator import SimulatorLike, as_simulator

USERS = 8


class _Options(Settings):
    users: int = Field(ge=1, le=100)


@one_thread()
@torch.no_grad()
def watch(
    a: PolicyLike,
    b: PolicyLike,
    simulator: SimulatorLike,
    task: str,
    *,
    users: int = USERS,
    seed: int | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Record the first `users` episodes that `compare` plays, with the env's hidden state.

    The result holds only what JSON can. Its ids are text, because JavaScript rounds large integers.
    """
    env_type, users = task_named(task), _Options.parse({"users": users}).users
    loaded = as_simulator(simulator).to(CPU)
    played = max(users, 2)  # An evaluation has at least two.
    policies, conditions = paired([a, b], loaded, task, settings | {"users": played, "seed": seed})
    recordings, notes = [], []
    for policy in policies:
        env, _, warnings = evaluation_env(
            policy, loaded, task, users=played, seed=conditions["seed"], **conditions["env"]
        )
        recordings.append(record(env, policy.acting_in(env)))
        notes += warnings + policy.notes()
        if env.replaced_items:
            notes.append("Items that were not among the user's candidates have been replaced.")

    catalogue, defaults = loaded.catalogue, env_type.settings_on(loaded, {}).model_dump()
    shown = [
        each.trajectories.slates[:, :users][each.trajectories.shown[:, :users]]
        for each in recordings
    ]
    items, titles = torch.cat(shown).unique().tolist(), catalogue.item_titles
    return {
        "task": task,
        "simulator": loaded.name,
        "users": users,
        "seed": conditions["seed"],
        "env": conditions["env"],
        "changed": [key for key, value in conditions["env"].items() if value != defaults[key]],
        "notes": list(dict.fromkeys(notes)),
        "behaviours": catalogue.behaviours.model_dump(mode="json"),
        "amounts": list(loaded.amounts),
        "attributes": catalogue.item_attributes.columns,
        "topic_attributes": _topic_attributes(env),
        "items": {
            str(catalogue.item_ids[item]): _features(catalogue.item_attributes, item)
            for item in items
        },
        "titles": {
            str(catalogue.item_ids[item]): titles[item]
            for item in items
            if titles is not None and titles[item]
        },
        "episodes": list(_episodes(recordings, env, users)),
    }


def _episodes(
    recordings: Sequence[Recording], env: TaskEnv, count: int
) -> Iterator[dict[str, Any]]:
    catalogue = env.simulator.catalogue
    pairs = list(zip(*(quantities(recording, env) for recording in recordings), strict=True))
    for episode, user in enumerate(recordings[0].trajectories.users[:count].tolist()):
        requests = [list(_requests(recording, episode)) for recording in recordings]
        yield {
            "user_id": str(catalogue.user_ids[user]),
            "profile": _features(catalogue.user_attributes, user),
            "requests": requests,
            "hidden": [of_episode(pair, episode, [*map(len, requests)]) for pair in pairs],
        }


def _requests(recording: Recording, episode: int) -> Iterator[dict[str, Any]]:
    played, session = recording.trajectories, 0
    for request, step in enumerate(recording.steps[: int(played.shown[:, episode].sum())]):
        at = request, episode
        slate, day = played.slates[at].tolist(), int(played.return_days[at])
        history, shifts = step.history[episode].tolist(), step.logit_shifts
        satisfaction = step.satisfaction if day else None
        yield {
            "session": session,
            "items": [str(played.catalogue.item_ids[item]) for item in slate],
            "repeats": [item in history + slate[:slot] for slot, item in enumerate(slate)],
            "feedback": played.feedback[at].int().tolist(),
            "amounts": None if played.amounts is None else numbers(played.amounts[at]),
            "logit_shifts": None if shifts is None else numbers(shifts[episode]),
            "l_reward": numbers(played.l_rewards[at]),
            "reward": numbers(played.rewards[at]),
            "ended_by": _ended_by(step, episode) if played.session_ends[at] else None,
            "return_day": day,
            "churned": day == CHURN,
            "satisfaction": None if satisfaction is None else numbers(satisfaction[episode]),
        }
        session += int(played.session_ends[at])


def _ended_by(step: HiddenStep, episode: int) -> str:
    assert step.rule_leaves is not None
    assert step.leaves is not None
    if step.rule_leaves[episode]:
        return "length" if step.leave_before is None else "leave_rule"
    return "scenario" if step.leaves[episode] else "length"


def _features(attributes: Attributes, row: int) -> dict[str, list[str]]:
    features: dict[str, list[str]] = {}
    for code in filter(None, attributes.codes[row].tolist()):
        name, _, value = attributes.names[code - 1].partition("=")
        features.setdefault(name, []).append(value)
    return features


def _topic_attributes(env: TaskEnv) -> list[str]:
    scenarios = env.scenarios.scenarios.values()
    return sorted(
        {
            scenario.options.attribute
            for scenario in scenarios
            if isinstance(scenario, TopicScenario)
        }
    )


def render(recorded: Mapping[str, Any]) -> str:
    """`recorded` is the result of `episodes.watch`, with the names under `policies`."""
    loader = jinja2.PackageLoader(__package__, "")
    templates = jinja2.Environment(loader=loader, autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates.get_template("page.html").render(data=recorded)
