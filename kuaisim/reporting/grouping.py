"""Groups experiments' runs into boards. A board is the runs that can be ranked together."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeVar

from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.core.errors import InputError, unknown
from kuaisim.core.plugins.loading import NAME
from kuaisim.core.plugins.sources import plugins_in, source_digest
from kuaisim.core.seeding import digest
from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.leaderboard import (
    LeaderboardRow,
    Scores,
    row_notes,
    standings,
    with_references,
)
from kuaisim.platform.execution.reuse import FILE_TAG
from kuaisim.platform.execution.trial_spec import revisions_of
from kuaisim.platform.tracking.mlflow_reader import LoggedRun, MlflowReader, of_latest_command
from kuaisim.platform.tracking.mlflow_writer import FIT_TAG
from kuaisim.policies.baselines import HEURISTIC_NAMES
from kuaisim.reporting.options import ReportOptions
from kuaisim.reporting.tables import scenario_note
from kuaisim.reporting.titles import title

T = TypeVar("T")
_CODE_PREFIXES = ("plugin_sources.", "revisions.")
"""Parameters with these prefixes identify code. All the others are settings."""


class CurrentRuns:
    """The current code is the version on this disk if that was run, or else the one run last."""

    def __init__(self, runs: Sequence[LoggedRun]) -> None:
        self._local_digest = cache(_local_digest)
        self.boards: set[str] = set()
        """The ids of the runs whose env has its current code."""
        for group in grouped(runs, lambda run: [run.experiment, _settings(run.conditions)]):
            chosen = max(group, key=lambda run: self._preference(run, run.conditions))
            self.boards |= {run.run_id for run in group if run.conditions == chosen.conditions}
        self.rows: set[str] = set()
        """The ids of the runs that have their label's latest settings and code on their board."""
        for same_label in grouped(
            runs, lambda run: [run.experiment, run.row_label, run.conditions]
        ):
            last = _settings(max(same_label, key=lambda run: run.requested_at).variant)
            group = [run for run in same_label if _settings(run.variant) == last]
            chosen = max(group, key=lambda run: self._preference(run, run.variant))
            self.rows |= {run.run_id for run in group if run.variant == chosen.variant}

    def __contains__(self, run: LoggedRun) -> bool:
        return run.run_id in self.boards and run.run_id in self.rows

    def outdated_notes(self, run: LoggedRun) -> Iterator[str]:
        """Warn if even this run, the most current one, came from code that has since changed."""
        hint = f"Run {run.experiment} again to bring them up to date."
        for name, local in self._local_digests(run).items():
            if local not in run.identity.values():
                yield f"{name} has been edited since the results of {run.experiment}. {hint}"
        algorithm, task = run.params["algorithm"], run.params["task"]
        if task in TASKS:
            built_in = algorithm in ALGORITHMS or algorithm in HEURISTIC_NAMES
            # A plug-in is never imported here, since anyone's run may name it.
            present = revisions_of(algorithm if built_in else None, task)
            names = {"algorithm": algorithm, "task": f"the {task} task", "metrics": "the metrics"}
            for part, revision in present.items():
                if (then := run.revisions.get(part, 1)) < revision:
                    yield (
                        f"{run.experiment} has results from revision {then} of {names[part]}, "
                        f"and this kuaisim has revision {revision}. {hint}"
                    )

    def _preference(self, run: LoggedRun, values: Mapping[str, str]) -> tuple[int, str]:
        return len({*self._local_digests(run).values()} & {*values.values()}), run.requested_at

    def _local_digests(self, run: LoggedRun) -> dict[str, str]:
        """Hash each of the run's plug-ins that can be found from this directory."""
        names = {match[0] for text in run.params.values() for match in NAME.finditer(text)}
        recorded = any(key.startswith("plugin_sources.") for key in run.params)
        return {name: local for name in names if recorded and (local := self._local_digest(name))}


def with_latest_data(runs: Sequence[LoggedRun]) -> list[LoggedRun]:
    """Leave out each run that read a data file of which a later command read another version."""
    latest: dict[str, LoggedRun] = {}
    for run in sorted(runs, key=lambda run: run.requested_at):
        latest |= {tag: run for tag in run.tags if tag.startswith(FILE_TAG)}

    def is_outdated(run: LoggedRun) -> bool:
        return any(
            run.tags[tag] != latest[tag].tags[tag] and run.requested_at < latest[tag].requested_at
            for tag in run.tags.keys() & latest.keys()
        )

    return [run for run in runs if not is_outdated(run)]


def grouped(values: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    groups = defaultdict(list)
    for value in values:
        groups[digest(key(value))].append(value)
    return list(groups.values())


def _local_digest(name: str) -> str | None:
    return source_digest(name) if plugins_in(name) else None


def _settings(values: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in values.items() if not key.startswith(_CODE_PREFIXES)}


@dataclass(frozen=True)
class Board:
    """Its runs have the same simulator, task, env settings and evaluation users."""

    name: str
    """It says how this board differs from the task's other boards."""
    title: str
    """It says in words how this board differs from the defaults."""
    task: str
    preset: str
    conditions: dict[str, str]
    rows: list[LeaderboardRow]
    scores: dict[str, Scores]
    """The evaluations behind each row."""
    runs: dict[str, list[LoggedRun]]
    """Each label's runs. A heuristic baseline that the experiment did not list has none."""
    earlier: set[str]
    """The labels of the rows whose settings or code have since been replaced."""
    baseline: str | None
    """The row that the others are compared with. Without one, that is each tier's leader."""


@dataclass(frozen=True)
class Report:
    names: Sequence[str]
    reader: MlflowReader
    boards: list[Board]
    searches: list[list[LoggedRun]]
    """The trials of each searched label."""
    notes: list[str]
    """They say which runs are left out or out of date, and what the evaluations warned of."""
    options: ReportOptions


def read_report(
    reader: MlflowReader, names: Sequence[str], earlier: bool, options: ReportOptions
) -> Report:
    """Read the named experiments. `earlier` adds the runs whose settings or code were replaced."""
    names, finished, searched = list(dict.fromkeys(names)), [], []
    notes: list[str] = []
    for name in names:
        trials = reader.trials(reader.experiment(name or " "))
        done = [run for run in trials if run.tags["stage"] == "run" and run.metrics]
        if not done:
            raise InputError(f"{name} has no finished runs to rank. Finish its `run` or `sweep`.")
        up_to_date = with_latest_data(done)
        if len(up_to_date) < len(done):
            notes.append(
                f"{len(done) - len(up_to_date)} run(s) of {name} are left out, because a data file "
                "that their plug-in read has changed. Run them again."
            )
        finished += up_to_date
        searched += [run for run in trials if run.tags["stage"] == "search"]
        notes += _unfinished_notes(of_latest_command(trials), done)
    current = CurrentRuns(finished)
    shown = [run for run in finished if earlier or run in current]
    notes += [note for run in finished if run in current for note in current.outdated_notes(run)]
    if len(grouped(finished, _row_identity)) > len(grouped(shown, _row_identity)):
        notes.append("Runs of earlier settings or code are left out. --all shows them.")
    groups = grouped(shown, lambda run: run.conditions)
    first_runs = [group[0] for group in groups]
    boards = [_board(reader, group, first_runs, current, options.baseline) for group in groups]
    boards = _with_distinct_titles(boards)
    for board in boards:
        where = f"{board.title}. " if len(boards) > 1 else ""
        notes += [where + note for note in row_notes(board.rows)]
    notes += _shared_label_notes(boards)
    if options.baseline is not None:
        notes += _baseline_notes(boards, options.baseline)
    searches = grouped(
        searched, lambda run: [run.experiment, run.row_label, run.conditions["task"]]
    )
    searches = [of_latest_command(trials) for trials in searches]
    if scenarios := sorted({label for run in shown for label in run.scenarios}):
        notes.append(scenario_note(scenarios))
    return Report(names, reader, boards, searches, list(dict.fromkeys(notes)), options)


def _with_distinct_titles(boards: Sequence[Board]) -> list[Board]:
    """Boards can differ in what a title leaves out, such as two fits of one log."""
    titles = [board.title for board in boards]
    return [
        replace(it, title=f"{it.title} [{it.name}]") if titles.count(it.title) > 1 else it
        for it in boards
    ]


def _shared_label_notes(boards: Sequence[Board]) -> Iterator[str]:
    rows = [(board.task, row) for board in boards for row in board.rows]
    for same in grouped(rows, lambda it: [it[0], it[1].label]):
        if len(algorithms := sorted({row.algorithm for _, row in same})) > 1:
            yield (
                f"The label {same[0][1].label} is {' on one board and '.join(algorithms[:2])} on "
                "another, so a table across the boards mixes algorithms in that row."
            )


def _baseline_notes(boards: Sequence[Board], baseline: str) -> list[str]:
    if not any(board.baseline for board in boards):
        labels = dict.fromkeys(row.label for board in boards for row in board.rows)
        raise unknown("baseline", baseline, labels)
    return [
        f"{board.title} has no row {baseline}, so its rows are compared with its leader."
        for board in boards
        if board.baseline is None
    ]


def _unfinished_notes(runs: Sequence[LoggedRun], done: Sequence[LoggedRun]) -> Iterator[str]:
    states = {"FAILED": "failed", "KILLED": "was interrupted"}
    for run in runs:
        if run.tags["stage"] == "run" and not run.metrics:
            state = states.get(run.status, "has not finished")
            yield f"{run.tags['label']} seed {run.params['seed']} {state}, and is left out."
            variants = [it.variant for it in done if it.tags["label"] == run.tags["label"]]
            if variants and run.variant not in variants:
                yield f"The row of {run.tags['label']} is therefore of earlier settings or code."


def _board(
    reader: MlflowReader,
    runs: list[LoggedRun],
    first_runs: Sequence[LoggedRun],
    current: CurrentRuns,
    baseline: str | None,
) -> Board:
    """`first_runs` has one run of every board in the report, so that this one's name can differ."""
    by_label, first = _runs_by_label(runs, current), runs[0]
    listed = {
        label: {int(run.params["seed"]): reader.score(run) for run in seeds}
        for label, seeds in by_label.items()
    }
    latest_first = sorted(runs, key=lambda run: run.requested_at, reverse=True)
    heuristics = next(filter(None, map(reader.heuristic_scores, latest_first)), {})
    rows = with_references(listed, heuristics)
    task, preset = first.params["task"], first.params["env.preset"]
    state = ""
    earlier = {label for label, seeds in by_label.items() if seeds[0].run_id not in current.rows}
    if not any(run.run_id in current.boards for run in runs):
        state, earlier = " (earlier code)", {*rows}
    elif any(
        it.run_id not in current.boards for it in first_runs if it.experiment == first.experiment
    ):
        state = " (current)"
    return Board(
        name=_board_name(first, first_runs) + state,
        title=title(first) + state,
        task=task,
        preset=preset,
        conditions=first.conditions,
        rows=standings(task, rows, baseline),
        scores=rows,
        runs=by_label,
        earlier=earlier,
        baseline=baseline if baseline in rows else None,
    )


def _runs_by_label(runs: list[LoggedRun], current: CurrentRuns) -> dict[str, list[LoggedRun]]:
    """Keep one run for each seed of a row. The label of an earlier row says what has changed."""
    rows = {}
    for same_label in grouped(runs, lambda run: run.row_label):
        latest = {run.experiment: run for run in same_label if run.run_id in current.rows}
        current_first = sorted(same_label, key=lambda run: run.run_id not in current.rows)
        variants = grouped(current_first, _row_key)
        is_shared = sum(group[0].run_id in current.rows for group in variants) > 1
        for first, *rest in variants:
            label = first.row_label + f" ({first.experiment})" * is_shared
            if first.run_id not in current.rows:
                label += f" (earlier: {_describe_changes(first, latest[first.experiment])})"
            # Of two runs with one seed, the current one comes first and is kept.
            seeds = [same[0] for same in grouped((first, *rest), lambda run: run.params["seed"])]
            # A fixed policy scores the same on every seed, but only its latest score is fresh.
            rows[label] = seeds if first.learns else [max(seeds, key=lambda run: run.requested_at)]
    return rows


def _describe_changes(earlier: LoggedRun, latest: LoggedRun) -> str:
    """List the earlier run's values that differ from the latest run's."""
    then, now = ({"revisions.algorithm": "1"} | run.params for run in (earlier, latest))
    keys = [key for key in earlier.variant | latest.variant if then.get(key) != now.get(key)]
    if "algorithm" in keys:  # Two algorithms' settings do not compare, so show a digest.
        return f"{then['algorithm']} {digest(earlier.variant)[:6]}"
    words = {"revisions.algorithm": "revision", "plugin_sources.algorithm": "source"}
    return ", ".join(
        f"{words.get(key, key.removeprefix('settings.'))}={then.get(key, 'unset')}"
        for key in sorted(keys)
    )


def _row_identity(run: LoggedRun) -> object:
    return run.conditions, run.row_label, _row_key(run)


def _row_key(run: LoggedRun) -> object:
    """Runs with equal keys share a row. The training budget does not affect a heuristic."""
    if (algorithm := run.params["algorithm"]) in HEURISTIC_NAMES:
        return algorithm, run.identity.get("revisions.algorithm")
    return run.variant


def _board_name(run: LoggedRun, first_runs: Sequence[LoggedRun]) -> str:
    """Join the simulator's name and whatever differs among that simulator's boards of the task."""

    def described(it: LoggedRun) -> dict[str, str]:
        return {"model": it.tags["model"], **it.conditions}

    def family(it: LoggedRun) -> tuple[str, ...]:
        return it.params["task"], it.tags["simulator"], it.params["env.preset"]

    def fit_of(it: LoggedRun) -> object:
        return family(it), it.tags["model"], it.tags.get(FIT_TAG, "")

    this, peers = described(run), [described(it) for it in first_runs if family(it) == family(run)]
    differing = {key: it for key, it in this.items() if any(peer.get(key) != it for peer in peers)}
    if fit_point := run.tags.get(FIT_TAG, ""):
        differing.pop("model", None)
    if checksum := differing.pop("simulator_checksum", None):
        alike = [it for it in first_runs if fit_of(it) == fit_of(run)]
        if any(it.conditions["simulator_checksum"] != checksum for it in alike):
            differing["checksum"] = checksum[:8]
    if table_digest := differing.get("env.candidates"):
        differing["env.candidates"] = f"{run.params['env.candidates']} ({table_digest[:8]})"
    # Scenarios are always named. Their options matter only between boards with the same ones.
    scenarios = run.scenarios
    same = [
        described(it) for it in first_runs if (family(it), it.scenarios) == (family(run), scenarios)
    ]
    words = [
        f"{key}={value}"
        for key, value in differing.items()
        if "env.scenario" not in key or any(peer.get(key) != value for peer in same)
    ]
    if scenarios:
        words.insert(0, f"with {' and '.join(scenarios)}")
    preset = ["(paper preset)"] if this["env.preset"] == "paper" else []
    return " ".join([run.tags["simulator"], *preset, *filter(None, [fit_point]), *words])
