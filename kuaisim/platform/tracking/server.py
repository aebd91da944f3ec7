"""Serving MLflow's web interface on localhost, and making links to an experiment's pages."""

import os
import socket
import sys
from dataclasses import dataclass
from typing import NoReturn
from urllib.parse import urlencode

from kuaisim.core.credentials import without_credentials
from kuaisim.core.errors import InputError
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.tracking import saved_view
from kuaisim.platform.tracking.mlflow_reader import MlflowReader, of_latest_command
from kuaisim.platform.tracking.tracker import has_pages, is_server, reporting_mlflow_errors

HOST = "127.0.0.1"
PORT = 5000


@dataclass(frozen=True)
class Addresses:
    curves: str
    side_by_side: str | None
    """Plots of the primary metric against each setting that varies. None if no setting does."""


@reporting_mlflow_errors()
def addresses(reader: MlflowReader, name: str | None, port: int = PORT) -> Addresses:
    """Link to the runs of an experiment's latest command, and save their views in MLflow."""
    experiment = reader.experiment(name)
    uri = without_credentials(reader.uri)
    if is_server(uri) and not has_pages(uri):
        raise InputError(f"{uri} serves its own pages. Open {experiment.name} in its workspace.")
    server = uri.rstrip("/") if is_server(uri) else f"http://{HOST}:{port}"
    page = f"{server}/#/experiments/{experiment.experiment_id}/runs"
    query = {"workflowType": "machine_learning", "compareRunsMode": "CHART"}
    trials = reader.trials(experiment)
    if not trials:
        return Addresses(f"{page}?{urlencode(query)}", None)

    latest = of_latest_command(trials)
    stage = "search" if any(run.tags["stage"] == "search" for run in latest) else "run"
    latest = [run for run in latest if run.tags["stage"] == stage]

    def saved(key: str, view: str) -> str:
        reader.client.set_experiment_tag(experiment.experiment_id, saved_view.tag(key), view)
        return f"{page}?{urlencode(query | {'viewStateShareKey': key})}"

    curves = saved("kuaisim", saved_view.curves(latest))
    settings = saved_view.settings(latest)
    return Addresses(curves, saved("kuaisim-settings", settings) if settings else None)


def addresses_if_up(uri: str, name: str) -> Addresses | None:
    try:
        return addresses(MlflowReader(uri), name)
    except InputError:
        return None


def serve(uri: str, storage: Storage, port: int) -> NoReturn:
    """Replace this process with MLflow's server, so that signals reach the server.

    With one worker and no background jobs, it needs under 0.5 GB.
    """
    arguments = ["--host", HOST, "--port", str(port), "--workers", "1"]
    arguments += ["--artifacts-destination", str(storage.root / "served-artifacts")]
    variables = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    variables["MLFLOW_BACKEND_STORE_URI"] = uri  # Any user can read a process's arguments.
    sys.stdout.flush()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.execve(sys.executable, [sys.executable, "-m", "mlflow", "server", *arguments], variables)


def check_free(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        raise InputError(f"port {port} is in use. Choose another with --port.") from None
