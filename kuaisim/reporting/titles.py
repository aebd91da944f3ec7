"""Says in words how a board's settings differ from the defaults."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kuaisim.core.plugins.choices import PluginKind
from kuaisim.envs.leave_rules import LEAVE_RULES
from kuaisim.envs.registry import TASKS
from kuaisim.envs.return_rules import RETURN_RULES
from kuaisim.envs.scenarios.registry import SCENARIOS
from kuaisim.evaluation.evaluate import EvaluationSettings
from kuaisim.platform.tracking.mlflow_reader import LoggedRun
from kuaisim.platform.tracking.mlflow_writer import FIT_TAG
from kuaisim.simulator.fit import FitConfig

_PHRASES = {
    "slate_size": "slates of {} item(s)",
    "rho": "similarity penalty {}",
    "kappa": "state persistence {}",
    "repeats": "{} repeats",
    "positions": "{} position effects",
    "held_out_users": "a share of {} of the users held out",
    "candidates": "candidates from {}",
    "candidates.last_days": "candidates from the last {} day(s)",
    "retrieval": "{} retrieval",
    "requests": "{} request(s) per session",
    "sessions": "{} session(s) per episode",
    "lambda_": "an effect of {} of reward on returning",
    "retention_window": "a retention window of {} day(s)",
}
"""Any other setting is shown as its name and its value."""
_RULES = {"leave": LEAVE_RULES, "returns": RETURN_RULES}
_MAPPINGS = ("reward_weights", "context")
_SAID_ELSEWHERE = ("preset", "scenario", *_RULES, *_MAPPINGS)


def title(run: LoggedRun) -> str:
    """An example is "ML-1M, session task, with the boredom scenario and slates of 4 items"."""
    simulator, task, *changes = phrases(run)
    if len(changes) > 1:
        changes[-2:] = [" and ".join(changes[-2:])]
    return f"{simulator}, {task}" + f", with {', '.join(changes)}" * bool(changes)


def phrases(run: LoggedRun) -> list[str]:
    """The simulator, the task, and then each difference from the defaults."""
    changes = [*_simulator(run), *_env(run), *_evaluation(run)]
    return [run.tags["simulator"], f"{run.params['task']} task", *changes]


def contrasts(runs: Sequence[LoggedRun]) -> list[str] | None:
    """Say only what sets each run's board apart, or return None if these words cannot."""
    every = [phrases(run) for run in runs]
    shared = set(every[0]).intersection(*every)
    texts = [", ".join(it for it in own if it not in shared) or "base case" for own in every]
    return texts if len(set(texts)) == len(texts) else None


def _simulator(run: LoggedRun) -> Iterator[str]:
    if run.params["env.preset"] == "paper":
        yield "the paper preset"
    elif run.tags["model"] != FitConfig.model_fields["model"].default:
        yield f"the {run.tags['model']} model"
    point = (it.partition("=") for it in run.tags.get(FIT_TAG, "").split())
    yield from (
        f"{_words(key.rpartition('.')[2])} {value} in the fit"
        for key, _, value in point
        if key != "fit.model"
    )


def _env(run: LoggedRun) -> Iterator[str]:
    env = _under("env", run.params)
    for label in run.scenarios:
        yield f"the {_words(label)} scenario{_options(SCENARIOS, f'scenario.{label}', env)}"
    for key, kind in _RULES.items():
        if (name := env.get(f"{key}.name", env.get(key, "None"))) != "None":
            yield f"the {_words(name)} {kind.noun}{_options(kind, key, env)}"
    settings_type = TASKS[run.params["task"]].settings_type
    defaults = settings_type.parse({"preset": env["preset"]}).model_dump()
    for key, text in _changed(env, defaults).items():
        if key.partition(".")[0] not in _SAID_ELSEWHERE:
            phrase = _PHRASES.get(key, f"{_words(key)} {{}}")
            yield phrase.replace("(s)", "" if text == "1" else "s").replace("{}", text)
    for key in _MAPPINGS:
        if entries := _changed(_under(key, env), {}):
            yield f"{_words(key)} ({', '.join(f'{name} {it}' for name, it in entries.items())})"


def _evaluation(run: LoggedRun) -> Iterator[str]:
    changed = _changed(_under("evaluation", run.params), EvaluationSettings().model_dump())
    if "users" in changed:
        yield f"{int(changed['users']):,} evaluation users"
    if "seed" in changed:
        yield f"evaluation seed {changed['seed']}"


def _options(kind: PluginKind, key: str, env: Mapping[str, str]) -> str:
    """A plug-in is never imported here, since anyone's run may name it, so all its options show."""
    options = _under(key, env)
    built_in = kind.built_in.get(options.pop("name", ""))
    defaults = built_in.Options().model_dump(mode="json") if built_in else {}
    words = ", ".join(f"{_words(name)} {it}" for name, it in _changed(options, defaults).items())
    return f" ({words})" if words else ""


def _under(prefix: str, values: Mapping[str, str]) -> dict[str, str]:
    start = f"{prefix}."
    return {key.removeprefix(start): it for key, it in values.items() if key.startswith(start)}


def _changed(values: Mapping[str, str], defaults: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: _plain(text)
        for key, text in sorted(values.items())
        if _plain(text) != _plain(str(defaults.get(key)))
    }


def _plain(text: str) -> str:
    """MLflow keeps values as text, in which 1 and 1.0 differ."""
    whole = text.removesuffix(".0")
    return whole if whole.lstrip("-").isdigit() else text


def _words(name: str) -> str:
    """A plug-in's address stays as it was typed."""
    return name if ":" in name else name.replace("_", " ").replace(".", " ").strip()
