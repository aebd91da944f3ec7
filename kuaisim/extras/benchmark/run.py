"""Runs an algorithm on the benchmark's settings, or all their rows for the published file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field

import kuaisim
from kuaisim.algorithms.settings import LOG, data_of, init_of
from kuaisim.core.errors import InputError
from kuaisim.core.plugins.user_modules import pinned
from kuaisim.envs.registry import TASKS
from kuaisim.extras.benchmark.results import Published, PublishedSetting, Row, rows_of
from kuaisim.extras.benchmark.settings import Setting, conditions
from kuaisim.platform.config.experiment import Experiment, lineage
from kuaisim.platform.execution.driver import Failure, ProgressReporter
from kuaisim.platform.execution.run import ExperimentResult, run_experiment
from kuaisim.policies.resolve import is_saved
from kuaisim.reporting.aggregate import ends_of

Progress = Callable[[str], AbstractContextManager[ProgressReporter]]
"""Makes the reporter of an experiment that has this primary metric."""


@dataclass(frozen=True)
class Entry:
    """The user's results on one task."""

    row: Row
    references: list[Row]
    """The rows that do not learn, as they were evaluated here."""
    gaps: dict[str, tuple[str, str] | None]
    """The references at the ends of the gap, on each setting that ran."""
    aggregated: list[str]
    """The settings that the aggregate needs."""
    differences: dict[str, list[str]] = field(default_factory=dict)
    """Each reason why it is not comparable with the published rows, with its settings."""
    notes: dict[str, list[str]] = field(default_factory=dict)
    """Each warning of its evaluations that the other rows lack, with its settings."""


def run_all(
    experiments: Mapping[str, Experiment], progress: Progress, rerun: bool
) -> dict[str, ExperimentResult]:
    """Run one experiment after another, on one Ray and with one version of the user's code."""
    results = {}
    with pinned(), ExitStack() as ray_stack:
        for number, (name, experiment) in enumerate(experiments.items(), 1):
            with progress(TASKS[experiment.task].primary_metric) as reporter:
                reporter.notify(f"Setting {number} of {len(experiments)}: {name}")
                results[name] = run_experiment(experiment, reporter, rerun, ray_stack)
    return results


def failures_of(results: Mapping[str, ExperimentResult]) -> list[tuple[str, Failure]]:
    return [(name, failure) for name, result in results.items() for failure in result.failures]


def entries_of(
    label: str,
    settings: Sequence[Setting],
    experiments: Mapping[str, Experiment],
    results: Mapping[str, ExperimentResult],
    published: Published | None,
) -> Iterator[Entry]:
    """Yield the label's entry on each task. A setting on which a trial failed does not count."""
    for task in TASKS:
        of_task = [setting for setting in settings if setting.task == task]
        done = [each for each in of_task if each.name in results]
        done = [each for each in done if not results[each.name].failures]
        if not done:
            continue
        finished = {setting.name: results[setting.name] for setting in done}
        aggregated = [each.name for each in of_task if _is_aggregated(each, finished, published)]
        rows = rows_of(task, finished, aggregated)
        entry = Entry(
            row=next(row for row in rows if row.label == label),
            references=[row for row in rows if not row.learns and row.label != label],
            gaps={name: ends_of(result.leaderboard) for name, result in finished.items()},
            aggregated=aggregated,
        )
        for setting in done:
            experiment, result = experiments[setting.name], results[setting.name]
            reasons = [
                *(text[0].lower() + text[1:].removesuffix(".") for text in result.mismatches),
                *_changes(setting, experiment, published),
                *_outside_budget(setting, experiment, label),
            ]
            # Other data or overrides may move the references too, which would tell nothing new.
            reasons = reasons or [*_other_references(setting, entry.references, published)]
            for reason in reasons:
                entry.differences.setdefault(reason, []).append(setting.name)
            notes = {row.label: row.notes for row in result.leaderboard}
            for note in notes.pop(label):
                if not all(note in others for others in notes.values()):
                    entry.notes.setdefault(note, []).append(setting.name)
        yield entry


def _is_aggregated(
    setting: Setting, results: Mapping[str, ExperimentResult], published: Published | None
) -> bool:
    if published and setting.name in published.settings:
        return published.settings[setting.name].aggregated
    if setting.name in results:
        return not setting.is_transfer and ends_of(results[setting.name].leaderboard) is not None
    return not setting.is_transfer and setting.gap is not None


def _changes(
    setting: Setting, experiment: Experiment, published: Published | None
) -> Iterator[str]:
    """Say how the experiment differs from the one behind the published rows."""
    if published and setting.name in published.settings:
        expected = published.settings[setting.name].conditions
    else:
        expected = conditions(setting.defined)
    found = conditions(experiment)
    for key in expected | found:
        if found.get(key) != expected.get(key):
            yield f"{key} is {found.get(key, 'unset')}, not {expected.get(key, 'unset')}"
    if experiment.simulator != setting.defined.simulator:
        yield "the simulator was given, and not fitted as the setting says"


def _outside_budget(setting: Setting, experiment: Experiment, label: str) -> Iterator[str]:
    """Say what the row has learned from, besides the log and its own user-steps."""
    labels = lineage(experiment.algorithms, label)
    entries = {name: experiment.entry(name) for name in labels}
    first = entries[labels[-1]]
    if is_saved(first.algorithm):
        yield "it is a saved policy, whose training is outside the budget"
    if init_of(first.settings):
        yield "it starts from a saved policy, whose training is outside the budget"
    defined = lineage(setting.rows, label) if label in setting.rows else [label]
    for name, entry in entries.items():
        data = data_of(entry.settings)
        if data not in (None, LOG):
            yield "it learns from collected trajectories, which are outside the budget"
        elif data is None and name not in defined:
            yield f"it starts from {name}, whose user-steps are outside the budget"


def _other_references(
    setting: Setting, references: Sequence[Row], published: Published | None
) -> Iterator[str]:
    """Name the references whose score here lies outside their published interval."""
    name = setting.name
    here = {row.label: row.results[name].mean for row in references if name in row.results}
    outside = []
    for row in published.rows if published else ():
        there = row.results.get(name)
        if there and row.label in here and not there.covers(here[row.label]):
            outside.append(f"{row.label} scores {here[row.label]:.3f}, not {there.mean:.3f}")
    if outside:
        yield f"the references do not match the published ones ({'; '.join(outside)})"


def publish(settings: Sequence[Setting], progress: Progress) -> Published:
    """Make the published rows from every row of every setting. Only what is missing is run."""
    for setting in settings:
        is_other_fit = setting.experiment.simulator != setting.defined.simulator
        if is_other_fit or conditions(setting.experiment) != conditions(setting.defined):
            raise InputError(f"an override changes {setting.name}. Edit its file instead.")
    results = run_all({each.name: each.experiment for each in settings}, progress, rerun=False)
    faults = [f"{name}: {each.name} failed: {each.error}" for name, each in failures_of(results)]
    faults += [f"{name}: {text}" for name in results for text in results[name].mismatches]
    if faults:
        raise InputError("\n".join(["nothing was published.", *faults]))
    about = {
        setting.name: PublishedSetting(
            conditions=conditions(setting.defined),
            gap=ends_of(results[setting.name].leaderboard),
            aggregated=_is_aggregated(setting, results, None),
        )
        for setting in settings
    }
    rows = []
    for task in TASKS:
        of_task = {name: result for name, result in results.items() if result.task == task}
        rows += rows_of(task, of_task, [name for name in of_task if about[name].aggregated])
    return Published(kuaisim=kuaisim.__version__, settings=about, rows=rows)
