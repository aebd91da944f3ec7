"""The folders and files of the results. They hold all that a command needs in order to resume."""

import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import quote
from uuid import uuid4

import pandas as pd

from kuaisim.core.credentials import without_credentials
from kuaisim.core.errors import InputError
from kuaisim.core.native.library import TORCH
from kuaisim.core.paths import Location, StorageError
from kuaisim.envs.metrics import Metrics
from kuaisim.platform.storage.provenance import CODE_TAG
from kuaisim.policies.saved import FORMAT as POLICY_FORMAT

ATTEMPT_TAG = "kuaisim.attempt"
"""A random id that ties a trial's folder to the MLflow run of the same attempt."""
SCORING_TAG = "kuaisim.scored_in"
SIMULATOR_TAG = "kuaisim.simulator"


class CurvePoint(TypedDict):
    user_steps: int
    values: dict[str, float]


@dataclass(frozen=True)
class TrialResult:
    trial: dict[str, Any]
    curve: list[CurvePoint]
    metrics: Metrics
    seconds: float
    runners: list[str]
    """The node on which each env runner was at the end of the trial."""
    notes: list[str] = field(default_factory=list)
    """What the final evaluation said about the meaning of its numbers."""
    kernels: str = TORCH
    """The paths that trained and evaluated it. Releases that recorded none had only PyTorch."""


@dataclass(frozen=True)
class Document:
    """A versioned JSON file."""

    file: Location
    kind: str
    hint: str
    """What the error message advises if the file is damaged."""
    version: int = 1

    def write(self, **content: Any) -> None:
        header = {"format": f"kuaisim-{self.kind}", "version": self.version}
        self.file.write(json.dumps(header | content, indent=1).encode())

    def read(self, *keys: str, **defaults: Any) -> dict[str, Any] | None:
        """Read `keys`, or return None if there is no file. Older files may lack the `defaults`."""
        content = self.file.read()
        if content is None:
            return None
        try:
            document = json.loads(content)
            if document["version"] <= self.version:
                return {key: (defaults | document)[key] for key in (*keys, *defaults)}
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.file} is damaged. {self.hint}") from None
        raise InputError(
            f"{self.file} has format kuaisim-{self.kind} version {document['version']}, and this "
            f"kuaisim reads up to version {self.version}. Upgrade kuaisim."
        )


@dataclass(frozen=True)
class TrialFolder:
    """One trial's files. `result.json` is written last, so it marks the trial as finished."""

    path: Location

    @property
    def policy(self) -> Location:
        return self.path / "policy"

    @property
    def checkpoint(self) -> Location:
        """The latest checkpoint, which is kept only until the trial ends."""
        return self.path / "checkpoint"

    @property
    def traceback(self) -> Location:
        """The traceback of the latest attempt, if that attempt failed."""
        return self.path / "error.txt"

    def open(self, tags: Mapping[str, str]) -> None:
        """Begin an attempt with these MLflow tags, unless the same code has one under way.

        A new attempt replaces any finished result, and its MLflow run replaces that result's.
        """
        is_finished = self._document("result").file.is_file()
        if is_finished or self.tags().get(CODE_TAG) != tags[CODE_TAG] or not self.curve():
            self.clear()
            self._document("origin").write(tags={**tags, ATTEMPT_TAG: uuid4().hex})
        self.traceback.delete()

    def tags(self) -> dict[str, str]:
        return dict((self._document("origin").read("tags") or {}).get("tags", {}))

    def is_attempt(self, attempt: str | None) -> bool:
        """Whether the folder holds the attempt with this id. A damaged file is not an error."""
        origin = self._document("origin").file
        return attempt is not None and attempt.encode() in (origin.read() or b"")

    def clear(self) -> None:
        """Delete the result first, so that a half-deleted trial does not count as finished."""
        self._document("result").file.delete()
        self.path.delete()

    def record(self, curve: list[CurvePoint], per_user: pd.DataFrame, kernels: str) -> None:
        """Store the curve so far, its kernels, and the per-user evaluation of its last point."""
        self._per_user(curve[-1]["user_steps"]).write(per_user.to_parquet())
        self._document("progress").write(curve=curve, kernels=kernels)

    def curve(self) -> list[CurvePoint]:
        stored = self._document("progress").read("curve") or self._document("result").read("curve")
        return stored["curve"] if stored else []

    def kernels(self) -> str | None:
        """The paths that computed the curve, or None if there is no curve yet."""
        for kind in ("progress", "result"):
            stored = self._document(kind).read(kernels=TORCH)
            if stored:
                return str(stored["kernels"])
        return None

    def finish(self, result: TrialResult) -> None:
        self._document("result").write(**asdict(result))
        self._document("progress").file.delete()
        self.tidy()

    def tidy(self) -> None:
        """Delete the checkpoint, and any files that a killed process left half-written."""
        self.checkpoint.delete()
        for folder in (self.path, self.path / "evaluations"):
            folder.delete_partials()

    def result(self) -> TrialResult | None:
        fields = TrialResult.__dataclass_fields__
        stored = self._document("result").read(*fields, notes=[], kernels=TORCH)
        return TrialResult(**without_credentials(stored)) if stored else None

    def checked_policy(self) -> Location:
        try:
            POLICY_FORMAT.read(self.policy)
        except StorageError:
            raise
        except InputError:
            raise self._damaged(self.policy) from None
        return self.policy

    def read_per_user(self, user_steps: int) -> pd.DataFrame:
        content = self._per_user(user_steps).read()
        try:
            return pd.read_parquet(io.BytesIO(content or b""))
        except (OSError, ValueError):
            raise self._damaged(self._per_user(user_steps)) from None

    def _per_user(self, user_steps: int) -> Location:
        return self.path / "evaluations" / f"{user_steps}.parquet"

    def _document(self, kind: str) -> Document:
        return Document(self.path / f"{kind}.json", kind, self._hint)

    @property
    def _hint(self) -> str:
        return f"Delete {self.path} to redo that trial."

    def _damaged(self, file: Location) -> InputError:
        return InputError(f"{file} is missing or damaged. {self._hint}")


def ids_in(folder: Location) -> list[str]:
    """The names in the folder that are ids made by kuaisim, as opposed to a user's names."""
    return [name for name in folder.names() if re.fullmatch("[0-9a-f]{16}", name)]


def is_name(name: str) -> bool:
    """Whether the name is that of a folder directly inside storage."""
    return bool(name) and not name.startswith(".") and not {*name} & {"/", "\\", "\0"}


def not_shared(folder: Location, host: str) -> InputError:
    return InputError(
        f"node {host} cannot see {folder}, and a run on several nodes needs shared storage. Set "
        "`storage` or KUAISIM_STORAGE to a URI such as s3://bucket/runs, or to a folder that every "
        "node mounts."
    )


class Storage:
    """The root folder of all experiments. A relative path is under KUAISIM_STORAGE, if set."""

    def __init__(self, path: str) -> None:
        root = Location.of(path)
        if root.local is not None and not root.local.is_absolute():
            root = Location.of(os.environ.get("KUAISIM_STORAGE", "")) / os.path.normpath(root.path)
        self.root = root.resolve()
        self.root.check_persistent(
            "Set `storage`, or KUAISIM_STORAGE on the cluster, to a shared folder or a URI."
        )

    @property
    def database(self) -> Path | None:
        """The default MLflow database. It is None for remote storage, which cannot hold one."""
        return (self.root / "mlflow.db").local

    @property
    def database_uri(self) -> str:
        return f"sqlite:///{quote(str(self.database))}"

    def experiment(self, name: str) -> Location:
        return self.root / name

    def artifacts(self, experiment: str) -> Location:
        """The folder of MLflow's artifacts, when it uses a database and no server."""
        return self.root / experiment / "artifacts"

    def trial(self, experiment: str, trial_id: str) -> TrialFolder:
        return TrialFolder(self.root / experiment / "trials" / trial_id)

    def trial_ids(self, experiment: str) -> list[str]:
        return sorted(ids_in(self.root / experiment / "trials"))

    def finished_trials(self, experiment: str) -> Iterator[dict[str, Any]]:
        """Yield the settings of each trial whose result can be read."""
        for trial_id in self.trial_ids(experiment):
            try:
                result = self.trial(experiment, trial_id).result()
            except StorageError:
                raise
            except InputError:  # A damaged trial matters only to a command that asks for it.
                continue
            if result:
                yield result.trial

    def task_result(self, study: str, task_id: str) -> Document:
        file = self.root / study / "cells" / f"{task_id}.json"
        return Document(file, "cell", "Delete it to redo that task.")

    def task_traceback(self, study: str, task_id: str) -> Location:
        return self.root / study / "cells" / f"{task_id}.error.txt"

    def candidates(self, experiment: str, digest: str) -> Location:
        """The folder that holds the copy of a table of candidates with this digest."""
        return self.root / experiment / "candidates" / digest

    def simulator(self, key: str) -> Location:
        """The folder of a simulator that was fitted for `data`, or copied for the workers."""
        return self.root / "simulators" / key

    def fit_origin(self, key: str) -> Document:
        """Who fitted that simulator, and with what code."""
        return Document(self.root / "simulators" / f"{key}.json", "origin", "Delete it.")
