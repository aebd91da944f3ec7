"""What storage and MLflow hold of each experiment."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import PurePosixPath

from mlflow.entities import Experiment, Run, ViewType

from kuaisim.core.paths import Location
from kuaisim.platform.storage.layout import ATTEMPT_TAG, Storage, is_name
from kuaisim.platform.storage.lock import is_locked
from kuaisim.platform.storage.provenance import CODE_TAG
from kuaisim.platform.tracking.database import FOLDER_TAG, TRIAL_TAG, folder_key
from kuaisim.platform.tracking.mlflow_reader import MlflowReader, is_active
from kuaisim.platform.tracking.mlflow_writer import SUMMARY_TAG

_RESULT_FILE = re.compile(
    r"((trials|candidates)/[0-9a-f]{16}|artifacts/[0-9a-f]{32})(/.+)?"
    r"|(sweeps|cells)/\.?[0-9a-f]{16}\.[\w.]+"
)
_AUXILIARY_FILE = re.compile(
    r"best\.yaml|\.lock|\.lease|\.probe-\w+|\.(best\.yaml|\.lease)\.\w+\.partial"
)
_DEMO_LOG = re.compile(r"demo/synthetic/data/\w+\.csv")


@dataclass(frozen=True)
class Summary:
    name: str
    finished: int
    """How many trials, or tasks of a study, have their results."""
    unfinished: int
    """How many trials began but have no result: they were interrupted, failed or stopped early."""
    bytes: int
    mlflow_runs: int | None
    """None if there is no MLflow to ask."""
    running: bool


class StoredExperiment:
    """An experiment's files and MLflow runs. Its folder may also hold files of the user's."""

    def __init__(self, name: str, storage: Storage, reader: MlflowReader | None) -> None:
        self.name = name
        self.storage = storage
        self.reader = reader
        self.folder: Location = storage.experiment(name)

    @cached_property
    def _listing(self) -> dict[str, int]:
        return {} if self.folder.is_file() else self.folder.files()

    @cached_property
    def _all_files(self) -> dict[str, int]:
        found = self._listing
        # A link counts as one empty file, since what it leads to may be shared or the user's own.
        links = self.links_among(found)
        return {links.get(path, path): 0 if path in links else size for path, size in found.items()}

    def links_among(self, paths: Iterable[str]) -> dict[str, str]:
        """Map each path that is reached through a symbolic link to that link.

        The experiment's folder, and those directly in it, may be links to another disk. They are
        followed, and do not count here.
        """
        root = self.folder.local
        if root is None:
            return {}
        is_link = cache(lambda path: (root / path).is_symlink())
        found = {}
        for path in map(PurePosixPath, paths):
            deeper_folders = path.parents[::-1][2:]
            link = next(filter(is_link, [*deeper_folders, path]), None)
            if link:
                found[str(path)] = str(link)
        return found

    @cached_property
    def files(self) -> dict[str, int]:
        """The size of each file that kuaisim wrote, by its path in the folder."""
        if not any(map(_RESULT_FILE.fullmatch, self._all_files)) and ".lock" not in self._all_files:
            return {}
        others = {run.info.run_id for run in self.all_runs} - {run.info.run_id for run in self.runs}
        return {
            path: size
            for path, size in self._all_files.items()
            if (_RESULT_FILE.fullmatch(path) and path.split("/")[1] not in others)
            or _AUXILIARY_FILE.fullmatch(path)
            or _DEMO_LOG.fullmatch(f"{self.name}/{path}")
        }

    @property
    def user_files(self) -> list[str]:
        return sorted(self._all_files.keys() - self.files.keys())

    @cached_property
    def experiment(self) -> Experiment | None:
        return self.reader.named(self.name) if self.reader else None

    @cached_property
    def all_runs(self) -> list[Run]:
        """Every MLflow run under this name, whoever logged it, including the deleted ones."""
        if self.reader is None or self.experiment is None:
            return []
        return list(self.reader.runs(self.experiment, ViewType.ALL))

    @cached_property
    def runs(self) -> list[Run]:
        """The runs that were logged from this storage. Others may share MLflow and the name."""
        return [run for run in self.all_runs if self._is_ours(run)]

    @property
    def exists(self) -> bool:
        return bool(self.files or any(map(is_active, self.runs)))

    def summary(self) -> Summary:
        trials = {path.split("/")[1] for path in self.files if path.startswith("trials/")}
        results = (f"trials/{trial}/result.json" for trial in trials)
        finished = sum(path in self._listing for path in results)
        tasks = sum(path.startswith("cells/") and path.endswith(".json") for path in self.files)
        return Summary(
            name=self.name,
            finished=finished + tasks,
            unfinished=len(trials) - finished,
            bytes=sum(self.files.values()),
            mlflow_runs=sum(map(is_active, self.runs)) if self.reader else None,
            running=is_locked(self.folder),
        )

    def _is_ours(self, run: Run) -> bool:
        tags = run.data.tags
        is_default_database = self.reader and self.reader.uri == self.storage.database_uri
        if TRIAL_TAG not in tags:  # A fit or a study's summary does not name its storage.
            return bool(is_default_database and SUMMARY_TAG in tags and CODE_TAG in tags)
        folder = self.storage.trial(self.name, tags[TRIAL_TAG])
        if tags.get(FOLDER_TAG) == folder_key(folder.path):
            return True
        # Another node may have logged it, to the database that this storage holds.
        return bool(is_default_database and folder.is_attempt(tags.get(ATTEMPT_TAG)))


def experiments_in(storage: Storage, reader: MlflowReader | None) -> list[StoredExperiment]:
    names = {name for name in storage.root.names() if _may_hold_results(storage.experiment(name))}
    if reader:
        names.update(reader.names())
    found = (StoredExperiment(name, storage, reader) for name in sorted(names) if is_name(name))
    return [experiment for experiment in found if experiment.exists]


def _may_hold_results(folder: Location) -> bool:
    """A quick test that avoids a walk through the unrelated folders of a shared directory."""
    markers = {"trials", "sweeps", "cells", "artifacts", ".lock"}
    return not folder.is_file() and bool(markers & {*folder.names()})
