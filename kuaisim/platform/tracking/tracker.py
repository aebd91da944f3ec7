"""A background thread that copies results from storage to MLflow, and retries after an outage."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Condition, Thread
from types import TracebackType
from typing import Self

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException, RestException

from kuaisim.core.credentials import without_credentials
from kuaisim.core.errors import InputError, first_line, refuse_credentials
from kuaisim.core.paths import DiskFullError, Location, StorageError
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.storage.lock import wait_for_lock
from kuaisim.platform.storage.provenance import origin_tags
from kuaisim.platform.tracking.database import (
    ensure_database,
    follow_storage,
    is_database_full,
    sqlite_file,
    sqlite_uri,
)
from kuaisim.platform.tracking.mlflow_writer import AnyRun, MlflowWriter, SummaryRun

FIT_EXPERIMENT = "fidelity"
"""The experiment in which `fit` logs."""
_RETRY_SECONDS = 5
_UNESCAPED_PASSWORD = re.compile(
    r"https?://[^/:]*:[^@]*[/?#].*@|(?!http)[\w+]+://[^/:]*:[^@]*@[^/?]*@"
)


def tracking_uri(given: str | None, storage: Storage) -> str:
    """Choose the MLflow to use: the given one, the environment's, or a database in storage.

    The URI may hold a password from the environment, so show it only without credentials.
    """
    refuse_credentials(given)
    uri = given or os.environ.get("MLFLOW_TRACKING_URI") or storage.database_uri
    if _UNESCAPED_PASSWORD.match(uri) and uri != without_credentials(uri):
        raise InputError(
            "the password in MLFLOW_TRACKING_URI has a /, ?, # or @ in it, so a part of it would "
            "be taken for the host. Percent-encode it, as in %2F for /."
        )
    if storage.database is None and not is_server(uri):
        raise InputError(
            f"storage is remote ({storage.root}), and MLflow's database cannot live there. "
            "Set `tracking` or MLFLOW_TRACKING_URI to the http address of an MLflow server."
        )
    file = sqlite_file(uri)
    if file:
        place = Location.of(file)
        place.check_persistent("Set `tracking` to a server, or to a database at an absolute path.")
        if uri.startswith("sqlite:///~"):  # No shell expands it there.
            return sqlite_uri(Path(place.path))
    return uri


def is_server(uri: str) -> bool:
    """Whether MLflow is a service that keeps artifacts itself, as opposed to a database."""
    return has_pages(uri) or _is_databricks(uri) or uri.startswith(("azureml://", "arn:aws"))


def has_pages(uri: str) -> bool:
    """Whether MLflow's web interface is at this address."""
    return re.match(r"https?://[^/]", uri) is not None


def artifacts_folder(uri: str, storage: Storage, name: str) -> Path | None:
    """The folder in storage for an experiment's artifacts, or None if a server keeps them.

    Without a folder, MLflow would put a database's artifacts in the working directory.
    """
    return None if is_server(uri) else storage.artifacts(name).local


def experiment_prefix(uri: str) -> str:
    """What comes before an experiment's name in MLflow. Databricks wants a workspace path."""
    if not _is_databricks(uri):
        return ""
    return os.environ.get("KUAISIM_DATABRICKS_FOLDER", "/Shared").rstrip("/") + "/"


def connect(uri: str, storage: Storage | None = None, allow_outage: bool = False) -> MlflowClient:
    """Return a client that has been tested. With `allow_outage`, a server may be down.

    If `storage` has been moved or copied, its runs are pointed at their files in it.
    """
    file = sqlite_file(uri)
    if file:
        ensure_database(file)
    try:
        client = MlflowClient(uri)
        client.search_experiments(max_results=1)
    except Exception as error:  # noqa: BLE001 - each database driver raises different types.
        if not (allow_outage and is_server(uri) and _is_outage(error)):
            hint = (
                "Give the address of a running server or a database URI such as "
                "sqlite:///mlflow.db, in `tracking` or MLFLOW_TRACKING_URI."
            )
            if isinstance(error, MlflowException) and error.get_http_status_code() in (401, 403):
                hint = (
                    "Check your credentials, and that the server's --allowed-hosts lists this "
                    "host and port."
                )
            raise InputError(
                f"tracking: MLflow cannot be used ({first_line(error)}). {hint}"
            ) from None
    if storage and not is_server(uri):
        follow_storage(uri, storage)
    return client


@contextmanager
def reporting_mlflow_errors() -> Iterator[None]:
    """Turn a failure of MLflow's into one message. Its traceback would show the URI's password."""
    try:
        yield
    except MlflowException as error:
        raise InputError(
            f"tracking: MLflow failed ({first_line(error)}). Repeat the command once it works."
        ) from None


class Tracker:
    """Logs runs in a thread, so that training never waits for MLflow.

    What cannot be logged now is logged later, from storage.
    """

    def __init__(
        self, uri: str, storage: Storage, name: str, notify: Callable[[str], None]
    ) -> None:
        client = connect(uri, storage, allow_outage=True)
        artifacts = artifacts_folder(uri, storage, name)
        self._writer = MlflowWriter(client, experiment_prefix(uri) + name, artifacts, notify)
        self.uri = uri
        self._notify = notify
        self._is_local = storage.root.local is not None
        self._pending: dict[str, AnyRun] = {}
        self._refusals: dict[str, str] = {}
        self._changed = Condition()
        self._closing = False
        self._down = False
        self._thread = Thread(target=self._sync_until_closed, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()
        if isinstance(error, DiskFullError):  # Its message covers MLflow's database too.
            return
        behind = len(self._pending) - len(self.refused)
        if behind:
            self._notify(
                f"MLflow is behind on {behind} run(s). Their results are in storage, "
                "and the same command logs them once MLflow answers."
            )
        for run, _ in self.refused:
            self._writer.mark_failed(run)
        for reason, count in Counter(reason for _, reason in self.refused).items():
            self._notify(f"MLflow refused {count} run(s): {reason}.")

    @property
    def refused(self) -> list[tuple[AnyRun, str]]:
        """The runs that MLflow lacks for a reason other than an outage, each with its reason."""
        reasons = self._refusals
        return [(run, reasons[key]) for key, run in self._pending.items() if key in reasons]

    @property
    def is_up(self) -> bool:
        return not self._down

    def update(self, run: AnyRun) -> None:
        with self._changed:
            self._pending[run.id] = run
            self._changed.notify()

    def run_id(self, trial: str) -> str | None:
        """The id of a trial's MLflow run, or None until MLflow has been reached."""
        return self._writer.run_ids.get(trial)

    def _sync_until_closed(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending or self._closing)
                is_last = self._closing
                runs = self._pending
                self._pending = {}
            remaining = self._sync(runs, is_last)
            with self._changed:
                self._pending = remaining | self._pending
                if is_last:
                    return
                if remaining:
                    self._changed.wait_for(lambda: self._closing, _RETRY_SECONDS)

    def _sync(self, runs: dict[str, AnyRun], is_last: bool) -> dict[str, AnyRun]:
        """Log the runs, and return those that could not be logged."""
        remaining = dict(runs)
        for key, run in runs.items():
            if key in self._refusals and not is_last:  # It gets one more try, at the end.
                continue
            self._refusals.pop(key, None)
            try:
                self._writer.sync(run)
                del remaining[key]
            except Exception as error:  # noqa: BLE001 - no fault of MLflow's may stop training.
                if not _is_outage(error):
                    self._refusals[key] = first_line(error)
                    continue
                # An outage is announced once, and a full disk gets a message of its own.
                if not (self._down or is_database_full(error)):
                    self._notify(f"Cannot log to MLflow for now: {first_line(error)}.")
                if not (isinstance(error, StorageError) and self._is_local):
                    break  # The others would each wait for the same answer.
        self._down = bool(remaining.keys() - self._refusals.keys())
        return remaining


def log_summary(
    summary: SummaryRun,
    name: str,
    storage: Storage,
    tracking: str | None,
    notify: Callable[[str], None],
) -> str | None:
    """Log one run to the experiment `name`, without a driver. Return its id if it was logged."""
    uri = tracking_uri(tracking, storage)
    with wait_for_lock(storage.experiment(name)), Tracker(uri, storage, name, notify) as tracker:
        tracker.update(replace(summary, tags={**origin_tags(None), **summary.tags}))
    return tracker.run_id(summary.id)


def _is_databricks(uri: str) -> bool:
    return uri == "databricks" or uri.startswith("databricks://")


def _is_outage(error: Exception) -> bool:
    """Whether the error is transient: MLflow, or the network, is down or overloaded."""
    if isinstance(error, MlflowException):
        # MLflow also gives a status of 500 to the errors that its client finds by itself. A failed
        # request has no type of its own, so only its message tells it from those.
        is_remote = isinstance(error, RestException) or error.message.startswith("API request")
        status = error.get_http_status_code() if is_remote or error.__cause__ else 400
    elif isinstance(error, StorageError | ConnectionError) or hasattr(error, "response"):
        # An upload of artifacts raises the errors of `requests`, which may hold a response.
        status = getattr(getattr(error, "response", None), "status_code", 503)
    else:
        return False
    return bool(status >= 500 or status == 429)
