"""Reads experiments' runs from MLflow, and groups the comparable ones into leaderboards."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kuaisim.core.errors import InputError, unknown
from kuaisim.core.seeding import digest
from kuaisim.evaluation.leaderboard import (
    LeaderboardRow,
    Score,
    kernel_notes,
    row_notes,
    standings,
    with_baselines,
)
from kuaisim.platform.tracking.mlflow_reader import LoggedRun, MlflowReader, of_latest_command
from kuaisim.policies.registry import BASELINE_NAMES
from kuaisim.reporting.current_runs import CurrentRuns, grouped, with_latest_data
from kuaisim.reporting.options import ReportOptions
from kuaisim.reporting.tables import scenario_note
from kuaisim.reporting.titles import leaderboard_name, title


@dataclass(frozen=True)
class Leaderboard:
    """Runs that share a simulator, a task, the env's settings and the evaluation's users."""

    name: str
    """How this leaderboard differs from the task's others, as `setting=value`."""
    title: str
    """How this leaderboard differs from the defaults, in words."""
    task: str
    preset: str
    conditions: dict[str, str]
    rows: list[LeaderboardRow]
    runs: dict[str, list[LoggedRun]]
    """Each label's runs. A baseline that the experiment did not list has none."""
    earlier: set[str]
    """The labels of the rows whose settings or code have since been replaced."""
    baseline: str | None
    """The row that the others are compared with. Without one, that is each tier's leader."""
    renamed_from: dict[str, str] = field(default_factory=dict)
    """Each row's label before the user renamed it."""

    def first_label(self, row: LeaderboardRow) -> str:
        return self.renamed_from.get(row.label, row.label)

    def learns(self, row: LeaderboardRow) -> bool:
        return row.label in self.runs and self.runs[row.label][0].learns

    @property
    def current_rows(self) -> list[LeaderboardRow]:
        return [row for row in self.rows if row.label not in self.earlier]


@dataclass(frozen=True)
class Report:
    names: Sequence[str]
    reader: MlflowReader
    leaderboards: list[Leaderboard]
    searches: list[list[LoggedRun]]
    """The trials of each searched label."""
    notes: list[str]
    """They say which runs are left out or out of date, and what the evaluations warned of."""
    options: ReportOptions


def experiment_names(leaderboards: Sequence[Leaderboard]) -> list[str] | None:
    """Name each leaderboard by its experiments. Return None if two would have the same name."""
    names = [
        ", ".join(sorted({run.experiment for seeds in each.runs.values() for run in seeds}))
        for each in leaderboards
    ]
    return names if len(set(names)) == len(names) else None


def read_report(
    reader: MlflowReader, names: Sequence[str], earlier: bool, options: ReportOptions
) -> Report:
    """Read the named experiments. `earlier` adds the runs whose settings or code were replaced."""
    names = list(dict.fromkeys(names))
    finished: list[LoggedRun] = []
    searched: list[LoggedRun] = []
    notes: list[str] = []
    for name in names:
        # To the reader an empty name means the newest experiment, and here it is a mistake.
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
    leaderboards = [
        _leaderboard(reader, group, first_runs, current, options.baseline) for group in groups
    ]
    leaderboards = _with_distinct_titles(leaderboards)
    if options.rename:
        leaderboards, options = _with_new_names(leaderboards, options)
    for leaderboard in leaderboards:
        where = f"{leaderboard.title}. " if len(leaderboards) > 1 else ""
        notes += [where + note for note in row_notes(leaderboard.rows)]
        scores = {row.label: row.scores for row in leaderboard.rows}
        notes += [where + note for note in kernel_notes(scores)]
    notes += _shared_label_notes(leaderboards)
    if options.baseline is not None:
        notes += _baseline_notes(leaderboards, options.baseline)

    searches = grouped(
        searched, lambda run: [run.experiment, run.row_label, run.conditions["task"]]
    )
    searches = [of_latest_command(trials) for trials in searches]
    scenarios = sorted({label for run in shown for label in run.scenarios})
    if scenarios:
        notes.append(scenario_note(scenarios))
    return Report(names, reader, leaderboards, searches, list(dict.fromkeys(notes)), options)


def _with_new_names(
    leaderboards: Sequence[Leaderboard], options: ReportOptions
) -> tuple[list[Leaderboard], ReportOptions]:
    """Rename the rows. An option may give a row by its label or by its new name."""
    labels = dict.fromkeys(row.label for leaderboard in leaderboards for row in leaderboard.rows)
    names = options.new_names(labels)
    baseline = options.baseline and names.get(options.baseline, options.baseline)
    curves = [names.get(label, label) for label in options.curves or ()]
    renamed = [_renamed(leaderboard, names, baseline) for leaderboard in leaderboards]
    return renamed, options.model_copy(update={"baseline": baseline, "curves": curves})


def _renamed(
    leaderboard: Leaderboard, names: Mapping[str, str], baseline: str | None
) -> Leaderboard:
    scores = {names[row.label]: row.scores for row in leaderboard.rows}
    return replace(
        leaderboard,
        rows=standings(leaderboard.task, scores, baseline),
        runs={names[label]: runs for label, runs in leaderboard.runs.items()},
        earlier={names[label] for label in leaderboard.earlier},
        baseline=baseline if baseline in scores else None,
        renamed_from={name: label for label, name in names.items()},
    )


def _with_distinct_titles(leaderboards: Sequence[Leaderboard]) -> list[Leaderboard]:
    """Leaderboards can differ in what a title leaves out, such as two fits of one log."""
    titles = [leaderboard.title for leaderboard in leaderboards]
    distinct = []
    for leaderboard in leaderboards:
        if titles.count(leaderboard.title) > 1:
            distinct.append(replace(leaderboard, title=f"{leaderboard.title} [{leaderboard.name}]"))
        else:
            distinct.append(leaderboard)
    return distinct


def _shared_label_notes(leaderboards: Sequence[Leaderboard]) -> Iterator[str]:
    algorithms = defaultdict(set)
    for leaderboard in leaderboards:
        for row in leaderboard.rows:
            algorithms[leaderboard.task, row.label].add(row.algorithm)
    for (_, label), names in algorithms.items():
        if len(names) > 1:
            first, second = sorted(names)[:2]
            yield (
                f"The label {label} is {first} on one leaderboard and {second} on another, so a "
                "table across the leaderboards mixes algorithms in that row."
            )


def _baseline_notes(leaderboards: Sequence[Leaderboard], baseline: str) -> list[str]:
    if not any(leaderboard.baseline for leaderboard in leaderboards):
        labels = dict.fromkeys(
            row.label for leaderboard in leaderboards for row in leaderboard.rows
        )
        raise unknown("baseline", baseline, labels)
    return [
        f"{leaderboard.title} has no row {baseline}, so its rows are compared with its leader."
        for leaderboard in leaderboards
        if leaderboard.baseline is None
    ]


def _unfinished_notes(runs: Sequence[LoggedRun], done: Sequence[LoggedRun]) -> Iterator[str]:
    states = {"FAILED": "failed", "KILLED": "was interrupted"}
    for run in runs:
        if run.tags["stage"] == "run" and not run.metrics:
            state = states.get(run.status, "has not finished")
            label = run.tags["label"]
            yield f"{label} seed {run.params['seed']} {state}, and is left out."
            variants = [other.variant for other in done if other.tags["label"] == label]
            if variants and run.variant not in variants:
                yield f"The row of {label} is therefore of earlier settings or code."


def _leaderboard(
    reader: MlflowReader,
    runs: list[LoggedRun],
    first_runs: Sequence[LoggedRun],
    current: CurrentRuns,
    baseline: str | None,
) -> Leaderboard:
    """Rank comparable runs. `first_runs` has one run of each leaderboard in the report."""
    first = runs[0]
    task = first.params["task"]
    runs_by_label = _runs_by_label(runs, current)
    listed = {
        label: {int(run.params["seed"]): reader.score(run) for run in seeds}
        for label, seeds in runs_by_label.items()
    }
    scores = with_baselines(listed, _latest_baseline_scores(reader, runs))

    earlier = {label for label, seeds in runs_by_label.items() if not current.has_row(seeds[0])}
    same_experiment = [run for run in first_runs if run.experiment == first.experiment]
    if not any(current.has_env(run) for run in runs):
        suffix = " (earlier code)"
        earlier = set(scores)
    elif not all(current.has_env(run) for run in same_experiment):
        suffix = " (current)"
    else:
        suffix = ""
    return Leaderboard(
        name=leaderboard_name(first, first_runs) + suffix,
        title=title(first) + suffix,
        task=task,
        preset=first.params["env.preset"],
        conditions=first.conditions,
        rows=standings(task, scores, baseline),
        runs=runs_by_label,
        earlier=earlier,
        baseline=baseline if baseline in scores else None,
    )


def _latest_baseline_scores(reader: MlflowReader, runs: Sequence[LoggedRun]) -> dict[str, Score]:
    for run in sorted(runs, key=lambda run: run.requested_at, reverse=True):
        scores = reader.baseline_scores(run)
        if scores:
            return scores
    return {}


def _runs_by_label(runs: list[LoggedRun], current: CurrentRuns) -> dict[str, list[LoggedRun]]:
    """Keep one run for each seed of a row. The label of an earlier row says what has changed."""
    rows = {}
    for same_label in grouped(runs, lambda run: run.row_label):
        latest = {run.experiment: run for run in same_label if current.has_row(run)}
        current_first = sorted(same_label, key=lambda run: not current.has_row(run))
        variants = grouped(current_first, _row_key)
        is_shared = sum(current.has_row(group[0]) for group in variants) > 1
        for first, *rest in variants:
            label = first.row_label
            if is_shared:  # Several experiments use this label, for different settings.
                label += f" ({first.experiment})"
            if not current.has_row(first):
                label += f" (earlier: {_describe_changes(first, latest[first.experiment])})"
            # Of two runs with one seed, the current one comes first and is kept.
            seeds = [same[0] for same in grouped((first, *rest), lambda run: run.params["seed"])]
            # A policy that does not learn scores the same on every seed, so keep its latest run.
            rows[label] = seeds if first.learns else [max(seeds, key=lambda run: run.requested_at)]
    return rows


def _describe_changes(earlier: LoggedRun, latest: LoggedRun) -> str:
    """List the earlier run's values that differ from the latest run's."""
    first_revision = {"revisions.algorithm": "1"}  # A run records only a later one.
    then = first_revision | earlier.params
    now = first_revision | latest.params
    keys = [key for key in earlier.variant | latest.variant if then.get(key) != now.get(key)]
    if not keys:
        return "another release"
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
    """Runs with equal keys share a row. The training budget does not affect a baseline."""
    algorithm = run.params["algorithm"]
    if algorithm in BASELINE_NAMES:
        return algorithm, run.identity.get("revisions.algorithm")
    return run.variant
