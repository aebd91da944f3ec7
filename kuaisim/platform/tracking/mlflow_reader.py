"""Reading an experiment's runs back from MLflow."""

import io
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
from mlflow.entities import Experiment, Run, ViewType
from mlflow.exceptions import MlflowException

from kuaisim.core.credentials import without_credentials
from kuaisim.core.errors import InputError, first_line, unknown
from kuaisim.core.native.library import TORCH
from kuaisim.core.paths import Location
from kuaisim.core.statistics import Estimate
from kuaisim.core.temporary import temporary_folder
from kuaisim.envs.metrics import Metrics
from kuaisim.evaluation.leaderboard import Score
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.storage.provenance import KERNELS_TAG
from kuaisim.platform.tracking.database import TRIAL_TAG, sqlite_file
from kuaisim.platform.tracking.mlflow_writer import (
    ATTACHED_TAG,
    IDENTITY_TAG,
    NOTE_TAG,
    REQUESTED_AT_TAG,
    REVISIONS_TAG,
    ROW_TAG,
    accepted_names,
)
from kuaisim.platform.tracking.tracker import (
    FIT_EXPERIMENT,
    artifacts_folder,
    connect,
    experiment_prefix,
    reporting_mlflow_errors,
    tracking_uri,
)

_CONDITION_PREFIXES = (
    "simulator_checksum",
    "task",
    "env_id",
    "env.",
    "evaluation.users",
    "evaluation.seed",
    "evaluation.metrics",
    "evaluation.worlds",
    "evaluation.simulator",
    "plugin_sources.leave",
    "plugin_sources.returns",
    "plugin_sources.env.",
    "plugin_sources.evaluation.",
    "revisions.task",
    "revisions.metrics",
)


@dataclass(frozen=True)
class LoggedRun:
    """A trial's run. MLflow keeps every parameter as text."""

    experiment: str
    run_id: str
    tags: dict[str, str]
    params: dict[str, str]
    latest: dict[str, float]
    """Each metric's last value."""
    status: str

    @property
    def row_label(self) -> str:
        return self.tags.get(ROW_TAG) or self.tags["label"]

    @property
    def requested_at(self) -> str:
        return self.tags.get(REQUESTED_AT_TAG, "")

    @property
    def learns(self) -> bool:
        return self.tags.get("learns") != "false"

    @property
    def notes(self) -> list[str]:
        """What the final evaluation said about the meaning of its numbers."""
        return [text for key, text in sorted(self.tags.items()) if key.startswith(NOTE_TAG)]

    @cached_property
    def identity(self) -> dict[str, str]:
        """The parameters that make the trial's id. Equal trials have the same in every release."""
        changed = self.params | json.loads(self.tags.get(IDENTITY_TAG, "{}"))
        return {key: text for key, text in changed.items() if text is not None}

    @property
    def revisions(self) -> dict[str, int]:
        """The latest revisions for which the result is known to hold. A missing part has 1."""
        return dict(json.loads(self.tags.get(REVISIONS_TAG, "{}")))

    @property
    def conditions(self) -> dict[str, str]:
        """The parameters that must be equal for runs to be ranked together."""
        return {
            key: text for key, text in self.identity.items() if key.startswith(_CONDITION_PREFIXES)
        }

    @property
    def scenarios(self) -> list[str]:
        keys = (key.split(".") for key in self.identity if key.startswith("env.scenario."))
        return sorted({parts[2] for parts in keys})

    @property
    def variant(self) -> dict[str, str]:
        """The parameters that all the seeds of one leaderboard row share."""
        may_differ = ("seed", "evaluation.every")
        return {key: text for key, text in self.identity.items() if key not in may_differ}

    @property
    def metrics(self) -> Metrics:
        """The final metrics, which are empty if the trial has not finished."""
        final = self.latest
        return {
            key.removeprefix("final/"): Estimate(
                mean=mean, low=final[f"{key}_low"], high=final[f"{key}_high"]
            )
            for key, mean in sorted(final.items())
            if key.startswith("final/") and {f"{key}_low", f"{key}_high"} <= final.keys()
        }


class MlflowReader:
    def __init__(self, uri: str, storage: Storage | None = None) -> None:
        self.uri = uri
        self.client = connect(uri, storage)
        self._prefix = experiment_prefix(uri)
        self._storage = storage

    @classmethod
    def of(cls, storage: Storage, tracking: str | None) -> "MlflowReader":
        uri = tracking_uri(tracking, storage)
        file = sqlite_file(uri)
        if file and not file.is_file():
            is_default = uri == storage.database_uri
            place, option = (storage.root, "--storage") if is_default else (file, "--tracking")
            raise InputError(
                f"{place} holds no runs. Run an experiment first, or give its {option}."
            )
        return cls(uri, storage)

    @classmethod
    def if_any(cls, storage: Storage, tracking: str | None) -> "MlflowReader | None":
        """Like `of`, but return None if no MLflow is given and storage has no database."""
        named = tracking or os.environ.get("MLFLOW_TRACKING_URI")
        has_database = storage.database is not None and storage.database.is_file()
        return cls.of(storage, tracking) if named or has_database else None

    @reporting_mlflow_errors()
    def names(self) -> list[str]:
        """The names of the experiments, the newest first."""
        experiments = self.client.search_experiments(order_by=["creation_time DESC"])
        names = [experiment.name for experiment in experiments]
        return [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)]

    @reporting_mlflow_errors()
    def named(self, name: str) -> Experiment | None:
        """Look up an experiment, even a deleted one."""
        return self.client.get_experiment_by_name(self._prefix + name)

    def experiment(self, name: str | None) -> Experiment:
        """Find an active experiment. The default is the newest, preferably not that of the fits."""
        if not name:
            names = self.names()
            preferred = [other for other in names if other not in (FIT_EXPERIMENT, "Default")]
            name = next(iter(preferred or names), "")
        found = self.named(name) if name else None
        if found is None or found.lifecycle_stage != "active":
            raise unknown(
                "experiment", name, [other for other in self.names() if other != "Default"]
            )
        return found

    def trials(self, experiment: Experiment) -> list[LoggedRun]:
        """The experiment's trial runs, the oldest first.

        Credentials are removed from them, since earlier releases logged some.
        """
        name = experiment.name.removeprefix(self._prefix)
        return [
            LoggedRun(
                name,
                run.info.run_id,
                _without_credentials(run.data.tags),
                _without_credentials(run.data.params),
                run.data.metrics,
                run.info.status,
            )
            for run in self.runs(experiment)
            if TRIAL_TAG in run.data.tags and run.data.params
        ]

    @reporting_mlflow_errors()
    def curve(self, run: LoggedRun, metric: str) -> dict[int, float]:
        points = self.client.get_metric_history(run.run_id, metric)
        return {point.step: point.value for point in points}

    def score(self, run: LoggedRun) -> Score:
        per_user = self._artifact(run, f"evaluations/{run.params['user_steps']}.parquet")
        algorithm = run.params["algorithm"]
        offline = "execution.data" in run.params
        table = pd.read_parquet(per_user)
        kernels = run.tags.get(KERNELS_TAG, TORCH)
        return Score(run.row_label, algorithm, run.metrics, table, offline, run.notes, kernels)

    def baseline_scores(self, run: LoggedRun) -> dict[str, Score]:
        """The task's baselines under this run's conditions. An interrupted command logs none."""
        if ATTACHED_TAG not in run.tags:
            return {}
        metrics = {  # They get the names that the runs' own metrics have in MLflow.
            name: {accepted: found[key] for key, accepted in accepted_names(found).items()}
            for name, found in json.load(self._artifact(run, "references.json")).items()
        }
        per_user = pd.read_parquet(self._artifact(run, "references.parquet"))
        kernels = per_user.attrs.get("kernels", dict.fromkeys(metrics, TORCH))
        return {
            name: Score(
                name, name, metrics[name], pd.DataFrame(per_user.xs(name)), kernels=kernels[name]
            )
            for name in metrics
        }

    @reporting_mlflow_errors()
    def runs(self, experiment: Experiment, view: int = ViewType.ACTIVE_ONLY) -> list[Run]:
        order = ["attributes.start_time"]
        token = None
        found: list[Run] = []
        while True:
            page = self.client.search_runs(
                [experiment.experiment_id], run_view_type=view, order_by=order, page_token=token
            )
            found += page
            token = page.token
            if not token:
                return found

    def _artifact(self, run: LoggedRun, name: str) -> io.BytesIO:
        """Read a run's file, from storage if it is there.

        MLflow's own path may be out of date, since a read-only database cannot record a move.
        """
        folder = self._storage and artifacts_folder(self.uri, self._storage, run.experiment)
        content = folder and Location.of(folder / run.run_id / "artifacts" / name).read()
        if content:
            return io.BytesIO(content)
        with temporary_folder() as scratch:
            try:
                file = self.client.download_artifacts(run.run_id, name, str(scratch))
            except (OSError, MlflowException) as error:
                raise InputError(
                    f"cannot read {name} of the run {run.run_id} ({first_line(error)}). Delete "
                    "that run in MLflow, and run its experiment again to log it from storage."
                ) from None
            return io.BytesIO(Path(file).read_bytes())


def _without_credentials(values: Mapping[str, str]) -> dict[str, str]:
    """Remove credentials. `IDENTITY_TAG` is cleaned value by value, so that it is still JSON."""
    cleaned: dict[str, str] = without_credentials(values)
    if IDENTITY_TAG in values:
        cleaned[IDENTITY_TAG] = json.dumps(without_credentials(json.loads(values[IDENTITY_TAG])))
    return cleaned


def is_active(run: Run) -> bool:
    return bool(run.info.lifecycle_stage == "active")


def of_latest_command(runs: list[LoggedRun]) -> list[LoggedRun]:
    latest = max(run.requested_at for run in runs)
    return [run for run in runs if run.requested_at == latest]


def baseline_files(baselines: Mapping[str, Score]) -> dict[str, bytes]:
    """The baselines' scores as artifacts for each run, so that a report needs only MLflow."""
    metrics = {name: score.metrics for name, score in baselines.items()}
    per_user = pd.concat({name: score.per_user for name, score in baselines.items()})
    per_user.attrs["kernels"] = {name: score.kernels for name, score in baselines.items()}
    return {
        "references.json": json.dumps(metrics).encode(),
        "references.parquet": per_user.to_parquet(),
    }
