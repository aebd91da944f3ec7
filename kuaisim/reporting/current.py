"""Tells an experiment's current runs from those that an edit has superseded."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import TypeVar

from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.core.plugin_sources import plugins_in, source_digest
from kuaisim.core.plugins import NAME
from kuaisim.core.seeding import digest
from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.heuristics import HEURISTIC_NAMES
from kuaisim.platform.execution.identity import revisions_of
from kuaisim.platform.execution.reuse import FILE_TAG
from kuaisim.platform.tracking.mlflow_reader import LoggedRun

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
