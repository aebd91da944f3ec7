"""Names a leaderboard: by how it differs from the defaults, or from the report's other ones."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kuaisim.core.plugins.loading import PluginKind
from kuaisim.envs.registry import TASKS
from kuaisim.envs.rules import LEAVE_RULES, RETURN_RULES
from kuaisim.envs.scenarios.registry import SCENARIOS
from kuaisim.evaluation.elsewhere import where_scored
from kuaisim.evaluation.evaluate import EvaluationSettings
from kuaisim.platform.tracking.mlflow_reader import LoggedRun
from kuaisim.platform.tracking.mlflow_writer import FIT_TAG
from kuaisim.simulator.fit import FitConfig

_PHRASES = {
    "slate_size": "slates of {} item(s)",
    "rho": "similarity penalty {}",
    "kappa": "state persistence {}",
    "repeats": "{} repeats",
    "history": "{} of the users' logged history",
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
    simulator, task, *changes = _phrases(run)
    if not changes:
        return f"{simulator}, {task}"
    if len(changes) > 1:
        changes[-2:] = [" and ".join(changes[-2:])]
    return f"{simulator}, {task}, with {', '.join(changes)}"


def contrasts(runs: Sequence[LoggedRun]) -> list[str] | None:
    """Title each run's leaderboard by only what sets it apart. Return None if two would tie."""
    by_run = [_phrases(run) for run in runs]
    shared = set(by_run[0]).intersection(*by_run)
    titles = []
    for phrases in by_run:
        own = [phrase for phrase in phrases if phrase not in shared]
        titles.append(", ".join(own) or "base case")
    return titles if len(set(titles)) == len(titles) else None


def leaderboard_name(run: LoggedRun, first_runs: Sequence[LoggedRun]) -> str:
    """Join the simulator's name and the settings that set the run's leaderboard apart.

    `first_runs` has one run of each leaderboard in the report. Only those of the same task,
    simulator and preset could be confused with this one, and they are its peers.
    """
    peers = [other for other in first_runs if _family(other) == _family(run)]
    words = [run.tags["simulator"]]
    if run.params["env.preset"] == "paper":
        words.append("(paper preset)")
    if run.tags.get(FIT_TAG):
        words.append(run.tags[FIT_TAG])
    if run.scenarios:
        words.append(f"with {' and '.join(run.scenarios)}")
    if _where_scored(run):
        words.append(f"scored in {_where_scored(run)}")
    # A scenario's options matter only beside peers that have the same scenarios.
    same_scenarios = [peer for peer in peers if peer.scenarios == run.scenarios]
    for key, value in _differences(run, peers).items():
        if "env.scenario" not in key or _differs(key, value, same_scenarios):
            words.append(f"{key}={value}")
    return " ".join(words)


def _differences(run: LoggedRun, peers: Sequence[LoggedRun]) -> dict[str, str]:
    """Return the run's conditions that a peer does not share, with the digests shortened."""
    conditions = _model_and_conditions(run)
    found = {key: value for key, value in conditions.items() if _differs(key, value, peers)}
    if run.tags.get(FIT_TAG):  # The point on the grid of fits names the model, if that varies.
        found.pop("model", None)
    checksum = found.pop("simulator_checksum", None)
    fitted_alike = [peer for peer in peers if _fit(peer) == _fit(run)]
    if checksum and _differs("simulator_checksum", checksum, fitted_alike):
        found["checksum"] = checksum[:8]
    found.pop("evaluation.worlds", None)
    checksum = found.pop("evaluation.simulator", None)
    scored_alike = [peer for peer in peers if _where_scored(peer) == _where_scored(run)]
    if checksum and _differs("evaluation.simulator", checksum, scored_alike):
        found["evaluation.simulator"] = checksum[:8]
    if found.get("env.candidates"):
        table_digest = found["env.candidates"]
        found["env.candidates"] = f"{run.params['env.candidates']} ({table_digest[:8]})"
    return found


def _differs(key: str, value: str, others: Sequence[LoggedRun]) -> bool:
    return any(_model_and_conditions(other).get(key) != value for other in others)


def _model_and_conditions(run: LoggedRun) -> dict[str, str]:
    return {"model": run.tags["model"], **run.conditions}


def _family(run: LoggedRun) -> tuple[str, str, str]:
    return run.params["task"], run.tags["simulator"], run.params["env.preset"]


def _fit(run: LoggedRun) -> tuple[str, str]:
    return run.tags["model"], run.tags.get(FIT_TAG, "")


def _phrases(run: LoggedRun) -> list[str]:
    """The simulator, the task, and then each difference from the defaults."""
    changes = [*_simulator(run), *_env(run), *_evaluation(run)]
    return [run.tags["simulator"], f"{run.params['task']} task", *changes]


def _simulator(run: LoggedRun) -> Iterator[str]:
    if run.params["env.preset"] == "paper":
        yield "the paper preset"
    elif run.tags["model"] != FitConfig.model_fields["model"].default:
        yield f"the {run.tags['model']} model"
    for setting in run.tags.get(FIT_TAG, "").split():
        key, _, value = setting.partition("=")
        if key != "fit.model":
            yield f"{_words(key.rpartition('.')[2])} {value} in the fit"


def _env(run: LoggedRun) -> Iterator[str]:
    env = _under("env", run.params)
    for label in run.scenarios:
        yield f"the {_words(label)} scenario{_options(SCENARIOS, f'scenario.{label}', env)}"
    for key, kind in _RULES.items():
        name = env.get(f"{key}.name", env.get(key, "None"))
        if name != "None":
            yield f"the {_words(name)} {kind.noun}{_options(kind, key, env)}"
    settings_type = TASKS[run.params["task"]].settings_type
    defaults = settings_type.parse({"preset": env["preset"]}).model_dump()
    for key, text in _changed(env, defaults).items():
        if key.partition(".")[0] not in _SAID_ELSEWHERE:
            phrase = _PHRASES.get(key, f"{_words(key)} {{}}")
            yield phrase.replace("(s)", "" if text == "1" else "s").replace("{}", text)
    for key in _MAPPINGS:
        entries = _changed(_under(key, env), {})
        if entries:
            yield f"{_words(key)} ({', '.join(f'{name} {text}' for name, text in entries.items())})"


def _evaluation(run: LoggedRun) -> Iterator[str]:
    changed = _changed(_under("evaluation", run.params), EvaluationSettings().model_dump())
    if "users" in changed:
        yield f"{int(changed['users']):,} evaluation users"
    if "seed" in changed:
        yield f"evaluation seed {changed['seed']}"
    if _where_scored(run):
        yield f"scores from {_where_scored(run)}"


def _where_scored(run: LoggedRun) -> str | None:
    return where_scored(int(run.params.get("evaluation.worlds", 0)), run.tags.get("scored_in"))


def _options(kind: PluginKind, key: str, env: Mapping[str, str]) -> str:
    """List the changed options of a scenario or a rule.

    A user's plug-in is never imported here, since anyone's run may name it. Its defaults are
    therefore unknown, and all its options are listed.
    """
    options = _under(key, env)
    built_in = kind.built_in.get(options.pop("name", ""))
    defaults = built_in.Options().model_dump(mode="json") if built_in else {}
    words = ", ".join(
        f"{_words(name)} {text}" for name, text in _changed(options, defaults).items()
    )
    return f" ({words})" if words else ""


def _under(prefix: str, values: Mapping[str, str]) -> dict[str, str]:
    start = f"{prefix}."
    return {key.removeprefix(start): text for key, text in values.items() if key.startswith(start)}


def _changed(values: Mapping[str, str], defaults: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: _plain(text)
        for key, text in sorted(values.items())
        if _plain(text) != _plain(str(defaults.get(key)))
    }


def _plain(text: str) -> str:
    """Write 1.0 as 1. MLflow keeps values as text, in which the two would differ."""
    whole = text.removesuffix(".0")
    return whole if whole.lstrip("-").isdigit() else text


def _words(name: str) -> str:
    """Turn a setting's name into words. A plug-in's address stays as it was typed."""
    return name if ":" in name else name.replace("_", " ").replace(".", " ").strip()
