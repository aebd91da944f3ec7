"""MLflow's web interface, on this machine alone."""

import os
import socket
import sys
from typing import NoReturn
from urllib.parse import urlencode

from kuaisim.errors import InputError, unknown
from kuaisim.platform.storage import Storage
from kuaisim.platform.tracking import FITS, connect, is_server, tracking_uri

HOST = "127.0.0.1"


def locate(name: str | None, storage: Storage, tracking: str | None, port: int) -> tuple[str, str]:
    """The tracking URI, and the address of an experiment's curves: by default the latest one's."""
    uri = tracking_uri(tracking, storage)
    if uri == storage.database_uri and not (storage.root / "mlflow.db").is_file():
        raise InputError(
            f"{storage.root} holds no runs. Run an experiment first, or give its --storage."
        )
    found = connect(uri).search_experiments(order_by=["creation_time DESC"])
    experiments = {experiment.name: experiment.experiment_id for experiment in found}
    name = name or min(experiments, key=lambda it: it in (FITS, "Default"), default="")
    if name not in experiments:
        raise unknown("experiment", name, experiments)
    if not is_server(uri):
        _check_free(port)
    server = uri.rstrip("/") if is_server(uri) else f"http://{HOST}:{port}"
    query = urlencode({"workflowType": "machine_learning", "compareRunsMode": "CHART"})
    return uri, f"{server}/#/experiments/{experiments[name]}/runs?{query}"


def serve(uri: str, storage: Storage, port: int) -> NoReturn:
    """Become the server, so that signals reach it. One worker and no jobs keep it under 0.5 GB."""
    arguments = ["--backend-store-uri", uri, "--host", HOST, "--port", str(port), "--workers", "1"]
    arguments += ["--artifacts-destination", str(storage.root / "served-artifacts")]
    variables = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    sys.stdout.flush()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.execve(sys.executable, [sys.executable, "-m", "mlflow", "server", *arguments], variables)


def _check_free(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        raise InputError(f"port {port} is in use. Choose another with --port.") from None
