"""Tells the runs of the current settings, code and data files from those that they replaced."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import TypeVar

from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.core.plugins.loading import NAME
from kuaisim.core.plugins.sources import plugins_in, source_digest
from kuaisim.core.seeding import digest
from kuaisim.envs.registry import TASKS
from kuaisim.platform.execution.reuse import FILE_TAG
from kuaisim.platform.execution.trial_spec import revisions_of
from kuaisim.platform.tracking.mlflow_reader import LoggedRun
from kuaisim.policies.registry import BASELINE_NAMES

T = TypeVar("T")
_CODE_PREFIXES = ("plugin_sources.", "revisions.")
"""Parameters with these prefixes identify code. All the others are settings."""


class CurrentRuns:
    """The current code is the version on this disk if that was run, or else the one run last."""

    def __init__(self, runs: Sequence[LoggedRun]) -> None:
        self._local_digest = cache(_local_digest)
        self._current_envs: set[str] = set()
        for same_env in grouped(runs, lambda run: [run.experiment, _settings(run.conditions)]):
            chosen = max(same_env, key=lambda run: self._preference(run, run.conditions))
            same_code = [run for run in same_env if run.conditions == chosen.conditions]
            self._current_envs |= {run.run_id for run in same_code}
        self._current_rows: set[str] = set()
        by_label = grouped(runs, lambda run: [run.experiment, run.row_label, run.conditions])
        for same_label in by_label:
            latest = _settings(max(same_label, key=lambda run: run.requested_at).variant)
            same_settings = [run for run in same_label if _settings(run.variant) == latest]
            chosen = max(same_settings, key=lambda run: self._preference(run, run.variant))
            same_code = [run for run in same_settings if run.variant == chosen.variant]
            self._current_rows |= {run.run_id for run in same_code}

    def __contains__(self, run: LoggedRun) -> bool:
        return self.has_env(run) and self.has_row(run)

    def has_env(self, run: LoggedRun) -> bool:
        """Whether the run's env has its current code."""
        return run.run_id in self._current_envs

    def has_row(self, run: LoggedRun) -> bool:
        """Whether the run has its label's latest settings and current code, on its leaderboard."""
        return run.run_id in self._current_rows

    def outdated_notes(self, run: LoggedRun) -> Iterator[str]:
        """Warn if even this run, the most current one, came from code that has since changed."""
        hint = f"Run {run.experiment} again to bring them up to date."
        for name, local in self._local_digests(run).items():
            if local not in run.identity.values():
                yield f"{name} has been edited since the results of {run.experiment}. {hint}"
        algorithm = run.params["algorithm"]
        task = run.params["task"]
        if task in TASKS:
            built_in = algorithm in ALGORITHMS or algorithm in BASELINE_NAMES
            # A plug-in is never imported here, since anyone's run may name it.
            present = revisions_of(algorithm if built_in else None, task)
            names = {"algorithm": algorithm, "task": f"the {task} task", "metrics": "the metrics"}
            for part, revision in present.items():
                then = run.revisions.get(part, 1)
                if then < revision:
                    yield (
                        f"{run.experiment} has results from revision {then} of {names[part]}, "
                        f"and this kuaisim has revision {revision}. {hint}"
                    )

    def _preference(self, run: LoggedRun, values: Mapping[str, str]) -> tuple[int, str]:
        """Prefer the run with the most plug-ins that match this disk's, and then the latest."""
        matching = set(self._local_digests(run).values()) & set(values.values())
        return len(matching), run.requested_at

    def _local_digests(self, run: LoggedRun) -> dict[str, str]:
        """Hash each of the run's plug-ins that can be found from this directory."""
        if not any(key.startswith("plugin_sources.") for key in run.params):
            return {}
        names = {match[0] for text in run.params.values() for match in NAME.finditer(text)}
        digests = {name: self._local_digest(name) for name in names}
        return {name: local for name, local in digests.items() if local}


def with_latest_data(runs: Sequence[LoggedRun]) -> list[LoggedRun]:
    """Leave out each run that read a data file, if a later command read another version of it."""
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
    """Group the values by a key, which may hold lists and dicts. The order is kept."""
    groups = defaultdict(list)
    for value in values:
        groups[digest(key(value))].append(value)
    return list(groups.values())


def _local_digest(name: str) -> str | None:
    return source_digest(name) if plugins_in(name) else None


def _settings(values: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in values.items() if not key.startswith(_CODE_PREFIXES)}
