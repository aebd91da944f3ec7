"""Each trial as one MLflow run."""

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run

import kuaisim
from kuaisim.errors import InputError
from kuaisim.platform.plan import TrialSpec
from kuaisim.platform.storage import Point, Result, Storage

TRIAL_TAG = "kuaisim.trial"


def tracking_uri(given: str | None, storage: Storage) -> str:
    return given or os.environ.get("MLFLOW_TRACKING_URI") or storage.database_uri


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def connect(uri: str) -> MlflowClient:
    """A client that is known to work."""
    try:
        client = MlflowClient(uri)
        client.search_experiments(max_results=1)
    except Exception as error:  # noqa: BLE001 - each store and database driver has its own.
        raise InputError(
            f"tracking: MLflow cannot be used ({str(error).strip().splitlines()[0][:200]}). "
            "Give the address of a running server or a database URI such as sqlite:///mlflow.db, "
            "in `tracking` or MLFLOW_TRACKING_URI."
        ) from None
    return client


class Tracker:
    """Storage holds the results, and MLflow mirrors them: a lost run is logged again from there."""

    def __init__(self, uri: str, storage: Storage, experiment: str, simulator_name: str) -> None:
        self._client = connect(uri)
        self._storage, self._experiment, self._simulator_name = storage, experiment, simulator_name
        found = self._client.get_experiment_by_name(experiment)
        if found is None:
            # A server keeps artifacts itself. A database would put them in the working directory.
            location = None if is_server(uri) else storage.artifacts(experiment).as_uri()
            self._id = self._client.create_experiment(experiment, location)
        else:
            self._id = found.experiment_id
            if found.lifecycle_stage == "deleted":
                self._client.restore_experiment(self._id)

    def begin(self, label: str, spec: TrialSpec) -> str:
        """Open the trial's run, in place of any earlier attempt's. Returns its id."""
        for run in self._runs(spec):
            self._client.delete_run(run.info.run_id)
        tags = {
            TRIAL_TAG: spec.id,
            "kuaisim.version": kuaisim.__version__,
            "label": label,
            "algorithm": spec.algorithm,
            "task": spec.task,
            "simulator": self._simulator_name,
        }
        run = self._client.create_run(self._id, tags=tags, run_name=_run_name(label, spec))
        params = [Param(key, str(value)) for key, value in _flatten(asdict(spec))]
        self._client.log_batch(run.info.run_id, params=params)
        return str(run.info.run_id)

    def log(self, run_id: str, points: Iterable[Point]) -> None:
        now = int(time.time() * 1000)
        metrics = [
            Metric(name, value, now, point["user_steps"])
            for point in points
            for name, value in point["values"].items()
        ]
        if metrics:
            self._client.log_batch(run_id, metrics=metrics)

    def finish(self, run_id: str, spec: TrialSpec, result: Result) -> None:
        values = {"train/seconds": result.seconds}
        for name, estimate in result.metrics.items():
            values[f"final/{name}"] = estimate["mean"]
            values[f"final/{name}_low"] = estimate["low"]
            values[f"final/{name}_high"] = estimate["high"]
        self.log(run_id, [Point(user_steps=spec.user_steps, values=values)])
        self._client.log_artifacts(run_id, str(self._storage.trial(self._experiment, spec.id).path))
        self._client.set_terminated(run_id, "FINISHED")

    def abandon(self, run_id: str, error: str | None) -> None:
        """Close the run of a trial that failed, or with no `error`, was interrupted."""
        if error is not None:
            self._client.log_text(run_id, error, "error.txt")
        self._client.set_terminated(run_id, "KILLED" if error is None else "FAILED")

    def mirror(self, label: str, spec: TrialSpec, result: Result) -> str:
        """The id of a finished trial's run, which is made or renamed if need be."""
        for run in self._runs(spec):
            if run.info.status == "FINISHED":
                if run.data.tags.get("label") != label:
                    self._client.set_tag(run.info.run_id, "label", label)
                    self._client.update_run(run.info.run_id, name=_run_name(label, spec))
                return str(run.info.run_id)
        run_id = self.begin(label, spec)
        self.log(run_id, result.curve)
        self.finish(run_id, spec, result)
        return run_id

    def _runs(self, spec: TrialSpec) -> list[Run]:
        return list(self._client.search_runs([self._id], f"tags.`{TRIAL_TAG}` = '{spec.id}'"))


def _run_name(label: str, spec: TrialSpec) -> str:
    return f"{label} seed {spec.seed}"


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
