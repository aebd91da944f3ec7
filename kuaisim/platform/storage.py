"""Where experiments keep their results."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import quote

import pandas as pd
from filelock import FileLock, Timeout

from kuaisim.algorithms.policy import FORMAT as POLICY_FORMAT
from kuaisim.bundle import local_path, write_atomically
from kuaisim.envs.metrics import Metrics
from kuaisim.errors import InputError

RESULT_VERSION = 1


class Point(TypedDict):
    """Of a learning curve."""

    user_steps: int
    values: dict[str, float]


@dataclass(frozen=True)
class Result:
    """A finished trial."""

    trial: dict[str, Any]
    curve: list[Point]
    metrics: Metrics
    seconds: float


@dataclass(frozen=True)
class TrialFolder:
    """`result.json` is written last: a trial is finished when it is there."""

    path: Path

    @property
    def policy(self) -> Path:
        return self.path / "policy"

    def per_user(self, user_steps: int) -> Path:
        return self.path / "evaluations" / f"{user_steps}.parquet"

    def clear(self) -> None:
        self._result.unlink(missing_ok=True)
        shutil.rmtree(self.path, ignore_errors=True)
        self.per_user(0).parent.mkdir(parents=True, exist_ok=True)

    def finish(self, result: Result) -> None:
        document = {"format": "kuaisim-result", "version": RESULT_VERSION, **asdict(result)}
        write_atomically(self._result, json.dumps(document, indent=1).encode())

    def result(self) -> Result | None:
        if not self._result.exists():
            return None
        try:
            document = json.loads(self._result.read_bytes())
            if document["version"] <= RESULT_VERSION:
                return Result(**{name: document[name] for name in Result.__dataclass_fields__})
        except (ValueError, KeyError, TypeError):
            raise self._damaged(self._result) from None
        raise InputError(
            f"{self._result} has format kuaisim-result version {document['version']}, and this "
            f"kuaisim reads up to version {RESULT_VERSION}. Upgrade kuaisim."
        )

    def checked_policy(self) -> Path:
        try:
            POLICY_FORMAT.read(self.policy)
        except InputError:
            raise self._damaged(self.policy) from None
        return self.policy

    def read_per_user(self, user_steps: int) -> pd.DataFrame:
        try:
            return pd.read_parquet(self.per_user(user_steps))
        except (OSError, ValueError):
            raise self._damaged(self.per_user(user_steps)) from None

    @property
    def _result(self) -> Path:
        return self.path / "result.json"

    def _damaged(self, file: Path) -> InputError:
        return InputError(f"{file} is missing or damaged. Delete {self.path} to redo that trial.")


class Storage:
    """One folder for any number of experiments. A relative one is under KUAISIM_STORAGE, if set."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        base = local_path(os.environ.get("KUAISIM_STORAGE", ""))
        self.root = (base / local_path(path)).resolve()

    @property
    def database(self) -> Path:
        return self.root / "mlflow.db"

    @property
    def database_uri(self) -> str:
        return f"sqlite:///{quote(str(self.database))}"

    def artifacts(self, experiment: str) -> Path:
        return self.root / experiment / "artifacts"

    def trial(self, experiment: str, trial_id: str) -> TrialFolder:
        return TrialFolder(self.root / experiment / "trials" / trial_id)

    def tune(self, experiment: str) -> Path:
        return self.root / experiment / "tune"

    def fitted(self, key: str) -> Path:
        """For a simulator that an experiment's `data` asked for."""
        return self.root / "simulators" / key

    @contextmanager
    def claim(self, experiment: str) -> Iterator[None]:
        """Two drivers would clear each other's trials, so the second is refused."""
        folder = self.root / experiment
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"storage: cannot write to {folder} ({error.strerror}). Choose another."
            ) from None
        try:
            lock = FileLock(folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"{experiment} is being run by another process. Wait for it, or change `name`."
            ) from None
        with lock:
            yield
