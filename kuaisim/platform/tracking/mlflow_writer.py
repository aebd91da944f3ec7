"""Writing a trial, or the summary of a fit or a study, as one MLflow run."""

import hashlib
import json
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from kuaisim.core.credentials import without_credentials
from kuaisim.core.paths import Location
from kuaisim.core.seeding import digest
from kuaisim.core.temporary import temporary_folder
from kuaisim.envs.registry import task_named
from kuaisim.platform.execution.trial_spec import TrialSpec
from kuaisim.platform.storage.layout import ATTEMPT_TAG, CurvePoint, TrialFolder, TrialResult
from kuaisim.platform.storage.provenance import KERNELS_TAG
from kuaisim.platform.tracking.database import (
    FOLDER_TAG,
    TRIAL_TAG,
    folder_key,
    place_run,
    run_folder,
)
from kuaisim.platform.tracking.mlflow_model import model_files

ATTACHED_TAG = "kuaisim.attached"
"""The digest of the run's `attachments`, once they have been logged."""
FIT_TAG = "kuaisim.fit"
"""The run's point on its experiment's grid of fits, if there is such a grid."""
ROW_TAG = "kuaisim.row"
"""The label without the env's grid values, so that grid points can be shown side by side."""
REQUESTED_AT_TAG = "kuaisim.requested_at"
"""When a command last asked for the run. This separates current settings from earlier ones."""
IDENTITY_TAG = "kuaisim.identity"
"""Where the trial's identity differs from the run's parameters, as JSON. Null means left out."""
REVISIONS_TAG = "kuaisim.revisions"
"""The revisions of the last command that accepted the run's result, as JSON."""
_MODEL_TAG = "kuaisim.model"
"""Marks a run whose policy has the files that serve it. Earlier releases logged too few."""
NOTE_TAG = "kuaisim.note."
"""With a number after it, this tag holds one of the result's notes."""
SUMMARY_TAG = "kuaisim.record"
"""The id of a `SummaryRun`."""
_CONTENT_TAG = "kuaisim.content"
"""The digest of all that a `SummaryRun` holds."""
_POINTS_PER_BATCH = 10
"""MLflow splits a call of over 1,000 metrics, and an outage could then leave half a point."""
_MAX_NAME_LENGTH = 230
"""MLflow allows 250 characters. The rest is for `final/`, `_high` and a digest."""

T = TypeVar("T")
Status = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]


@dataclass(frozen=True)
class TrialRun:
    """What a trial's run should show, beyond what its folder holds."""

    name: str
    spec: TrialSpec
    folder: TrialFolder
    status: Status
    tags: Mapping[str, str] = field(default_factory=dict)
    traceback: str | None = None
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    """More artifacts, by name. They are logged again only when they change."""

    @property
    def id(self) -> str:
        return self.spec.id


@dataclass(frozen=True)
class SummaryRun:
    """A run that is logged whole, such as a fit. It replaces one of the same `id` that differs."""

    id: str
    """It must be hexadecimal."""
    name: str
    params: Mapping[str, Any]
    curve: Sequence[CurvePoint]
    """Figures that have no steps are given as a single point."""
    tags: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)


AnyRun = TrialRun | SummaryRun


class MlflowWriter:
    def __init__(
        self,
        client: MlflowClient,
        experiment: str,
        artifacts: Path | None,
        notify: Callable[[str], None],
    ) -> None:
        self._client = client
        self._experiment = experiment
        self._artifacts = artifacts
        self._notify = notify
        self._renamed: set[str] = set()
        self.run_ids: dict[str, str] = {}

    def sync(self, entry: AnyRun) -> None:
        """Log what the run lacks. If this is interrupted and repeated, nothing is logged twice."""
        if isinstance(entry, SummaryRun):
            self._sync_summary(entry)
        else:
            self._sync_trial(entry)

    def mark_failed(self, entry: AnyRun) -> None:
        """Mark a run that MLflow refused as failed, so that it does not look like one under way."""
        run_id = self.run_ids.get(entry.id)
        if run_id:
            with suppress(MlflowException):
                self._client.set_terminated(run_id, "FAILED")

    def _sync_summary(self, summary: SummaryRun) -> None:
        client = self._client
        content = digest([summary.params, summary.curve, summary.files])[:16]
        query = f"tags.`{SUMMARY_TAG}` = '{summary.id}'"
        for run in client.search_runs([self._experiment_id], query):
            if (run.info.status, run.data.tags.get(_CONTENT_TAG)) == ("FINISHED", content):
                self.run_ids[summary.id] = run.info.run_id
                return
            discard(client, run, self._artifacts)
        tags = {**summary.tags, SUMMARY_TAG: summary.id, _CONTENT_TAG: content}
        run = self._create_run(summary.name, tags)
        run_id = self.run_ids[summary.id] = run.info.run_id
        client.log_batch(run_id, params=_params(summary.params))
        self._log_curve(run_id, summary.curve)
        self._log_files(run, {name: text.encode() for name, text in summary.files.items()})
        client.set_terminated(run_id)

    def _sync_trial(self, entry: TrialRun) -> None:
        run = self._find_or_create_run(entry)
        self.run_ids[entry.id] = run.info.run_id
        self._sync_tags_and_params(run, entry)
        self._sync_metrics(run, entry)
        self._sync_files(run, entry)
        self._sync_status(run, entry)

    def _sync_tags_and_params(self, run: Run, entry: TrialRun) -> None:
        tags = {"mlflow.runName": entry.name, FOLDER_TAG: folder_key(entry.folder.path)}
        tags |= {REVISIONS_TAG: json.dumps(entry.spec.revisions), **entry.tags}
        kernels = entry.folder.kernels()
        if kernels:  # Until then, the run has those of the command.
            tags[KERNELS_TAG] = kernels
        params = []
        if not run.data.params:
            params = _params(entry.spec.record)
            tags[IDENTITY_TAG] = json.dumps(_identity_changes(entry.spec))
        changed = [
            RunTag(key, text) for key, text in tags.items() if run.data.tags.get(key) != text
        ]
        if changed or params:
            self._client.log_batch(run.info.run_id, params=params, tags=changed)

    def _sync_metrics(self, run: Run, entry: TrialRun) -> None:
        run_id = run.info.run_id
        primary_metric = task_named(entry.spec.task).primary_metric
        if f"final/{primary_metric}" in run.data.metrics:  # The run is complete.
            return
        logged = {metric.step for metric in self._client.get_metric_history(run_id, primary_metric)}
        new_points = [point for point in entry.folder.curve() if point["user_steps"] not in logged]
        self._log_curve(run_id, new_points)
        result = entry.folder.result() if entry.status == "FINISHED" else None
        if result:
            self._log_result(run, entry, result)

    def _sync_files(self, run: Run, entry: TrialRun) -> None:
        has_policy = entry.status == "FINISHED" and not entry.spec.is_evaluation_only
        if has_policy and _MODEL_TAG not in run.data.tags:
            self._log_files(run, {f"policy/{name}": file for name, file in model_files().items()})
            self._client.set_tag(run.info.run_id, _MODEL_TAG, "policy")
        attached = hashlib.sha256(b"".join(entry.attachments.values())).hexdigest()[:16]
        if entry.attachments and run.data.tags.get(ATTACHED_TAG) != attached:
            self._log_files(run, entry.attachments)
            self._client.set_tag(run.info.run_id, ATTACHED_TAG, attached)

    def _sync_status(self, run: Run, entry: TrialRun) -> None:
        if run.info.status == entry.status:
            return
        if entry.traceback is not None:
            self._log_files(run, {"error.txt": entry.traceback.encode(errors="replace")})
        if entry.status == "RUNNING":
            self._client.update_run(run.info.run_id, entry.status)
        else:
            self._client.set_terminated(run.info.run_id, entry.status)

    @cached_property
    def _experiment_id(self) -> str:
        found = self._client.get_experiment_by_name(self._experiment)
        if found is not None and found.lifecycle_stage == "active":
            return str(found.experiment_id)
        if found is not None:  # Restoring it would revive runs whose artifacts may be gone.
            retire(self._client, found)
        location = self._artifacts.as_uri() if self._artifacts else None
        return str(self._client.create_experiment(self._experiment, location))

    def _find_or_create_run(self, entry: TrialRun) -> Run:
        """Return the run of the folder's current attempt, and delete those of earlier attempts."""
        spec = entry.spec
        origin = entry.folder.tags()
        ours = None
        query = f"tags.`{TRIAL_TAG}` = '{spec.id}'"
        for run in self._client.search_runs([self._experiment_id], query):
            is_attempt = run.data.tags.get(ATTEMPT_TAG) == origin.get(ATTEMPT_TAG)
            if ours is None and is_attempt and not is_elsewhere(run, self._artifacts):
                ours = run
            elif run.data.tags.get(FOLDER_TAG) == folder_key(entry.folder.path):
                discard(self._client, run, self._artifacts)
        tags = {**origin, TRIAL_TAG: spec.id, "algorithm": spec.algorithm, "task": spec.task}
        tags["learns"] = str(not spec.is_evaluation_only).lower()
        tags[FOLDER_TAG] = folder_key(entry.folder.path)
        return ours or self._create_run(entry.name, tags)

    def _create_run(self, name: str, tags: dict[str, str]) -> Run:
        run = self._client.create_run(self._experiment_id, tags=tags, run_name=name)
        if self._artifacts and is_elsewhere(run, self._artifacts):
            place_run(self._client.tracking_uri, run.info.run_id, self._artifacts)
            return self._client.get_run(run.info.run_id)
        return run

    def _log_files(self, run: Run, files: Mapping[str, bytes]) -> None:
        """Log artifacts at the run's present path. The client would use a cached one."""
        with temporary_folder() as scratch:
            for name, content in files.items():
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).write_bytes(content)
            repository = get_artifact_repository(run.info.artifact_uri, self._client.tracking_uri)
            repository.log_artifacts(str(scratch))

    def _log_curve(self, run_id: str, points: Sequence[CurvePoint]) -> None:
        now = int(time.time() * 1000)
        for first in range(0, len(points), _POINTS_PER_BATCH):
            metrics = [
                Metric(name, value, now, point["user_steps"])
                for point in points[first : first + _POINTS_PER_BATCH]
                for name, value in self._with_accepted_names(point["values"]).items()
            ]
            self._client.log_batch(run_id, metrics=metrics)

    def _with_accepted_names(self, values: Mapping[str, T]) -> dict[str, T]:
        """The same values, under names that MLflow accepts. Each change is announced once."""
        names = accepted_names(values)
        for name, accepted in names.items():
            if name != accepted and name not in self._renamed:
                self._renamed.add(name)
                self._notify(
                    f"MLflow does not accept the name {name!r}, and shows it as {accepted!r}."
                )
        return {names[name]: value for name, value in values.items()}

    def _log_result(self, run: Run, entry: TrialRun, result: TrialResult) -> None:
        """Log a finished trial. The final metrics come last, as they mark the run as complete."""
        run_id = run.info.run_id
        folder = entry.folder.path
        self._log_files(run, {name: _shareable(folder / name) for name in folder.files()})
        for number, note in enumerate(result.notes, 1):
            self._client.set_tag(run_id, f"{NOTE_TAG}{number:02}", note)
        values = {"train/seconds": result.seconds}
        for name, estimate in self._with_accepted_names(result.metrics).items():
            values[f"final/{name}"] = estimate["mean"]
            values[f"final/{name}_low"] = estimate["low"]
            values[f"final/{name}_high"] = estimate["high"]
        self._log_curve(run_id, [CurvePoint(user_steps=entry.spec.user_steps, values=values)])


def discard(client: MlflowClient, run: Run, artifacts: Path | None) -> None:
    """Delete a run and its artifacts. MLflow alone would only hide it, and free no space.

    Local artifacts are deleted only from the folder `artifacts`, never from another storage. A
    server's are deleted only for a trial, which storage can log again.
    """
    if run.info.lifecycle_stage == "active":
        client.delete_run(run.info.run_id)
    if artifacts is not None:
        Location.of(artifacts / run.info.run_id).delete()
    elif TRIAL_TAG in run.data.tags and not run.info.artifact_uri.startswith("file:"):
        with suppress(MlflowException, NotImplementedError):  # Not every service allows it.
            get_artifact_repository(run.info.artifact_uri, client.tracking_uri).delete_artifacts()


def retire(client: MlflowClient, experiment: Experiment) -> None:
    """Delete an experiment under another name, since MLflow keeps a deleted one's name taken."""
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)  # Only then can it be renamed.
    name = f"{experiment.name} (deleted {experiment.experiment_id})"
    client.rename_experiment(experiment.experiment_id, name)
    client.delete_experiment(experiment.experiment_id)


def is_elsewhere(run: Run, artifacts: Path | None) -> bool:
    """Whether the run's artifacts are in another storage than the one that has this folder."""
    folder = run_folder(run.info.artifact_uri)
    return artifacts is not None and folder is not None and folder.parent != artifacts


def accepted_names(names: Collection[str]) -> dict[str, str]:
    """Map each name to a distinct one that MLflow accepts: `ndcg@10` becomes `ndcg_at_10`.

    One invalid name would fail a whole batch of metrics or parameters.
    """
    cleaned = {name: _cleaned(name) for name in names}
    uses = Counter(cleaned.values())
    return {
        name: clean if clean == name or uses[clean] == 1 else f"{clean}_{digest(name)[:6]}"
        for name, clean in cleaned.items()
    }


def _cleaned(name: str) -> str:
    """MLflow also reads a name as a path, which must be relative and in normal form."""
    text = re.sub(r"[^/\w.\- :]", "_", name.replace("@", "_at_"))[:_MAX_NAME_LENGTH]
    return "/".join(re.sub(r"^\.?$|^\.\.", "_", part) for part in text.split("/"))


def _shareable(file: Location) -> bytes:
    """A trial's file, without the credentials that an earlier release may have stored in it."""
    content = file.read() or b""
    if not file.path.endswith(("/result.json", "/manifest.json")):
        return content
    stored = json.loads(content)
    cleaned = without_credentials(stored)
    if cleaned == stored:
        return content
    if cleaned.pop("checksum", None):
        cleaned["checksum"] = digest(cleaned)
    return json.dumps(cleaned, indent=1).encode()


def _identity_changes(spec: TrialSpec) -> dict[str, str | None]:
    params = _as_text(spec.record)
    identity = _as_text(spec.identity)
    return {key: identity.get(key) for key in params if identity.get(key) != params[key]}


def _params(values: Mapping[str, Any]) -> list[Param]:
    return [Param(key, text) for key, text in _as_text(values).items()]


def _as_text(values: Mapping[str, Any]) -> dict[str, str]:
    flat = dict(_flattened(values))
    return {accepted: flat[key] for key, accepted in accepted_names(flat).items()}


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", str(value)
