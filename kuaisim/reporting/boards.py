"""Sorting experiments' runs into those that may be ranked together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kuaisim.core.errors import InputError
from kuaisim.core.seeding import digest
from kuaisim.evaluation.heuristics import HEURISTIC_NAMES
from kuaisim.platform.tracking.mlflow_reader import LoggedRun, MlflowReader, of_latest_command
from kuaisim.reporting.current import CurrentRuns, grouped
from kuaisim.reporting.standings import Standing, standings


@dataclass(frozen=True)
class Board:
    """Runs of one simulator, task, env and evaluation cohort."""

    name: str
    """What tells it from the task's other boards."""
    task: str
    preset: str
    conditions: dict[str, str]
    rows: list[Standing]
    runs: dict[str, list[LoggedRun]]
    """By label. A reference that was not in the experiment has none."""
    earlier: set[str]
    """The labels of the rows whose settings or code have since been replaced."""


@dataclass(frozen=True)
class Report:
    names: Sequence[str]
    reader: MlflowReader
    boards: list[Board]
    searches: list[list[LoggedRun]]
    """The trials of each searched label."""
    notes: list[str]
    """What is left out, and what is out of date."""


def read_report(reader: MlflowReader, names: Sequence[str], earlier: bool = False) -> Report:
    """With `earlier`, it also has the runs of settings and code that have since been replaced."""
    names, finished, searched = list(dict.fromkeys(names)), [], []
    notes: list[str] = []
    for name in names:
        trials = reader.trials(reader.experiment(name or " "))
        done = [run for run in trials if run.tags["stage"] == "run" and run.metrics]
        if not done:
            raise InputError(f"{name} has no finished runs to rank. Finish its `run` or `sweep`.")
        finished += done
        searched += [run for run in trials if run.tags["stage"] == "search"]
        notes += _unfinished_notes(of_latest_command(trials))
    current = CurrentRuns(finished)
    shown = [run for run in finished if earlier or run in current]
    notes += [note for run in finished if run in current for note in current.outdated_notes(run)]
    if hidden := len(finished) - len(shown):
        notes.append(f"{hidden} run(s) of earlier settings or code are left out. --all shows them.")
    groups = grouped(shown, lambda run: run.conditions)
    boards = [_board(reader, group, [it[0] for it in groups], current) for group in groups]
    searches = grouped(searched, lambda run: [run.experiment, run.row, run.conditions["task"]])
    searches = [of_latest_command(trials) for trials in searches]
    return Report(names, reader, boards, searches, list(dict.fromkeys(notes)))


def _unfinished_notes(runs: Sequence[LoggedRun]) -> Iterator[str]:
    states = {"FAILED": "failed", "KILLED": "was interrupted"}
    for run in runs:
        if run.tags["stage"] == "run" and not run.metrics:
            state = states.get(run.status, "has not finished")
            yield f"{run.tags['label']} seed {run.params['seed']} {state}, and is left out."


def _board(
    reader: MlflowReader, runs: list[LoggedRun], others: Sequence[LoggedRun], current: CurrentRuns
) -> Board:
    labelled, first = _rows(runs, current), runs[0]
    rows = {
        label: {int(run.params["seed"]): reader.score(run) for run in seeds}
        for label, seeds in labelled.items()
    }
    listed = {run.params["algorithm"] for seeds in labelled.values() for run in seeds}
    latest_first = sorted(runs, key=lambda run: run.requested_at, reverse=True)
    references = next(filter(None, map(reader.heuristic_scores, latest_first)), {})
    for reference, score in references.items():
        if reference not in listed:
            rows[f"{reference} (reference)" if reference in rows else reference] = {0: score}
    task, preset, name = first.params["task"], first.params["env.preset"], _name(first, others)
    earlier = {label for label, seeds in labelled.items() if seeds[0].run_id not in current.rows}
    if not any(run.run_id in current.boards for run in runs):
        name, earlier = f"{name} (earlier code)", {*rows}
    elif any(other.run_id not in current.boards for other in others):
        name += " (current)"
    return Board(name, task, preset, first.conditions, standings(task, rows), labelled, earlier)


def _rows(runs: list[LoggedRun], current: CurrentRuns) -> dict[str, list[LoggedRun]]:
    """Each row's runs, one a seed. A label of earlier settings or code says what differed."""
    rows = {}
    for namesakes in grouped(runs, lambda run: run.row):
        latest = {run.experiment: run for run in namesakes if run.run_id in current.rows}
        current_first = sorted(namesakes, key=lambda run: run.run_id not in current.rows)
        variants = grouped(current_first, _row_key)
        is_shared = sum(group[0].run_id in current.rows for group in variants) > 1
        for first, *rest in variants:
            label = first.row + f" ({first.experiment})" * is_shared
            if first.run_id not in current.rows:
                label += f" (earlier: {_changes(first, latest[first.experiment])})"
            seeds = list({run.params["seed"]: run for run in (first, *rest)}.values())
            rows[label] = seeds if first.learns else [first]
    return rows


def _changes(earlier: LoggedRun, latest: LoggedRun) -> str:
    """What the earlier run had in place of the latest one's values."""
    then, now = earlier.variant, latest.variant
    keys = [key for key in then | now if then.get(key) != now.get(key)]
    if "algorithm" in keys:  # Its settings are other ones, so only their digest is of use.
        return f"{then['algorithm']} {digest(then)[:6]}"
    words = {"revisions.algorithm": "revision", "plugin_sources.algorithm": "source"}
    values = {"revisions.algorithm": "1"} | earlier.params | then
    return ", ".join(
        f"{words.get(key, key.removeprefix('settings.'))}={values.get(key, 'unset')}"
        for key in sorted(keys)
    )


def _row_key(run: LoggedRun) -> object:
    """The runs of a row have the same. No budget changes a reference."""
    if (algorithm := run.params["algorithm"]) in HEURISTIC_NAMES:
        return algorithm, run.identity.get("revisions.algorithm")
    return run.variant


def _name(run: LoggedRun, others: Sequence[LoggedRun]) -> str:
    """The simulator's, and whatever else differs among the boards of that task and simulator."""

    def described(it: LoggedRun) -> dict[str, str]:
        return {"model": it.tags["model"], **it.conditions}

    def kind(it: LoggedRun) -> tuple[str, ...]:
        return it.params["task"], it.tags["simulator"], it.params["env.preset"]

    own, rivals = described(run), [described(it) for it in others if kind(it) == kind(run)]
    differing = {
        key: it for key, it in own.items() if any(rival.get(key) != it for rival in rivals)
    }
    if checksum := differing.pop("simulator_checksum", None):
        alike = [it for it in rivals if it["model"] == own["model"]]
        if any(it["simulator_checksum"] != checksum for it in alike):
            differing["checksum"] = checksum[:8]
    words = [f"{key}={value}" for key, value in differing.items()]
    return " ".join(
        [run.tags["simulator"], *["(paper preset)"] * (own["env.preset"] == "paper"), *words]
    )
