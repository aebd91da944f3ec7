"""Running the trials for which storage has no reusable result."""

import time
from collections.abc import Mapping, Sequence

from kuaisim.core.errors import Fault, InputError
from kuaisim.core.plugins.sources import files_read_by, plugins_in
from kuaisim.core.seeding import digest
from kuaisim.evaluation.evaluate import Evaluation
from kuaisim.platform.config.search_spaces import describe
from kuaisim.platform.execution.driver import Driver, Failure
from kuaisim.platform.execution.job import Job, TrialQueue, points_of
from kuaisim.platform.execution.reuse import (
    changed_file_notes,
    file_tags,
    files_changed_since,
    is_other_code,
    is_reusable,
    record_files,
)
from kuaisim.platform.execution.trial_spec import PlannedTrial, TrialSpec
from kuaisim.platform.storage.layout import CurvePoint, TrialResult
from kuaisim.platform.tracking.mlflow_writer import FIT_TAG, ROW_TAG, Status
from kuaisim.policies.resolve import digest_of


class PendingTrials(TrialQueue):
    """The trials with no reusable result. With `rerun`, that is all of them.

    A learner trains in its folder, so creating this clears the folder of one that is redone. The
    result of a policy that is only evaluated stays until a new one can replace it.

    A trial that starts from another's policy is looked at only once that other has finished.
    """

    def __init__(
        self, driver: Driver, trials: Sequence[PlannedTrial], rerun: bool, stage: str = "run"
    ) -> None:
        """`stage` is the tag of their MLflow runs. A report ranks only those of `run`."""
        self._driver = driver
        self._rerun = rerun
        self._stage = stage
        self._trials: dict[str, PlannedTrial] = {}
        for trial in trials:
            self._trials.setdefault(trial.spec.id, trial)
        specs = [trial.spec for trial in self._trials.values()]
        for spec in specs:  # Copy the candidates now, so that a later edit affects no trial.
            driver.env(spec)
        self.missing: dict[str, TrialSpec] = {}
        self._errors: dict[str, str] = {}
        self._outdated: set[str] = set()
        self._enqueue([spec for spec in specs if spec.start is None])

    def _enqueue(self, specs: Sequence[TrialSpec]) -> None:
        """Queue those of these trials that have to train, and clear the outdated ones' folders."""
        driver = self._driver
        missing = [
            spec
            for spec in specs
            if self._rerun
            or not is_reusable(spec, driver.folder(spec))
            or driver.has_other_start(spec)
        ]
        self.missing |= {spec.id: spec for spec in missing}
        self._queue = [spec for spec in missing if not spec.is_evaluation_only][::-1]
        if self._queue:  # Check before any result is deleted.
            driver.choose_backend(self._queue)
            driver.check_capacity(self._queue[0])
        reused = [spec for spec in specs if spec.id not in self.missing]
        driver.note_reused("trials", reused)
        for spec in reused:
            self._track(spec.id, "FINISHED")
        self._outdated |= set(self.missing) if self._rerun else self._note_changes(missing)
        for spec in self._queue:
            if spec.id in self._outdated:
                driver.folder(spec).clear()

    def run(self) -> None:
        self._evaluate_policies()
        self._train()
        specs = [trial.spec for trial in self._trials.values()]
        for depth in sorted({spec.depth for spec in specs} - {0}):
            self._enqueue([spec for spec in specs if spec.depth == depth and self._can_start(spec)])
            self._train()

    def _train(self) -> None:
        if self._queue:
            self._driver.backend.run(self)

    def _can_start(self, spec: TrialSpec) -> bool:
        assert spec.start is not None
        if self.result(spec.start) is not None:
            return True
        self._errors[spec.id] = f"it starts from {spec.settings['init']}, which did not finish"
        return False

    def next_job(self) -> Job | None:
        return self._driver.prepare_job(self._queue.pop()) if self._queue else None

    def progressed(self, spec: TrialSpec, user_steps: int, points: Sequence[CurvePoint]) -> bool:
        if points:
            self._track(spec.id, "RUNNING")
        self._driver.reporter.show(self._trials[spec.id].name, spec, user_steps, points)
        return True

    def ended(self, spec: TrialSpec) -> None:
        self._track(spec.id, "FINISHED")

    def failed(self, spec: TrialSpec, fault: Fault) -> None:
        self._errors[spec.id] = fault.summary
        self._driver.store_traceback(spec, fault)
        self._track(spec.id, "FAILED", fault.traceback)

    def result(self, spec: TrialSpec) -> TrialResult | None:
        """Return the trial's result, but not an earlier one that this command failed to repeat."""
        if (spec.is_evaluation_only or spec.start) and spec.id in self._errors:
            return None
        return self._driver.folder(spec).result()

    def failure(self, trial: PlannedTrial) -> Failure:
        error = self._errors.get(trial.spec.id, "it did not get to run")
        return self._driver.failure(trial.name, trial.label, trial.spec, error)

    def attach(self, spec: TrialSpec, files: Mapping[str, bytes]) -> None:
        self._track(spec.id, "FINISHED", files=files)

    def _note_changes(self, missing: Sequence[TrialSpec]) -> set[str]:
        """Say what has changed, and return the ids of the trials whose data files or start have."""
        driver, outdated = self._driver, set()
        driver.note_superseded([spec for spec in missing if not driver.folder(spec).result()])
        for spec in missing:
            changed = files_changed_since(driver.folder(spec))
            if changed:
                driver.note(changed_file_notes(changed))
                outdated.add(spec.id)
            if driver.has_other_start(spec):
                init = spec.settings["init"]
                driver.note(
                    [f"{init} has a new policy, so the trials that start from it are redone."]
                )
                outdated.add(spec.id)
        return outdated

    def _evaluate_policies(self) -> None:
        """Evaluate the policies that do not learn. That needs no backend."""
        latest: dict[str, Evaluation] = {}  # A label's seeds are adjacent, and all score the same.
        for spec in (each for each in self.missing.values() if each.is_evaluation_only):
            key, started_at = digest(spec.identity | {"seed": None}), time.monotonic()
            try:
                if key not in latest:
                    latest = {key: self._evaluate(spec)}
            except Exception as error:  # noqa: BLE001 - a user's rule or ranker can raise anything.
                self._evaluation_failed(spec, Fault.of(error))
                continue
            found, seconds = latest[key], time.monotonic() - started_at
            curve = points_of(found, spec.evaluation_steps, {})
            if spec.id in self._outdated:
                self._driver.folder(spec).clear()
            self._driver.folder(spec).traceback.delete()
            if not self._is_stored(spec, found):  # An equal result keeps its MLflow run.
                folder = self._driver.begin_attempt(spec)
                folder.record(curve, found.per_user, found.kernels)
                folder.finish(
                    TrialResult(
                        spec.record, curve, found.metrics, seconds, [], found.notes, found.kernels
                    )
                )
            record_files(self._driver.folder(spec), files_read_by(spec.record))
            self._driver.reporter.show(self._trials[spec.id].name, spec, spec.user_steps, curve)
            self.ended(spec)

    def _evaluation_failed(self, spec: TrialSpec, fault: Fault) -> None:
        if self._driver.folder(spec).result() is None:
            self._driver.begin_attempt(spec)
            self.failed(spec, fault)
        else:  # The earlier result and its MLflow run stay as they are.
            self._errors[spec.id] = f"{fault.summary} (its earlier result is kept in storage)"
            self._driver.store_traceback(spec, fault)

    def _evaluate(self, spec: TrialSpec) -> Evaluation:
        name = spec.algorithm
        evaluation = self._driver.evaluate(name, spec, self._rerun)
        # Code is pinned for the whole command, but a table or a saved policy is read only now.
        is_file = "algorithm" in spec.plugin_sources and not plugins_in(name)
        if is_file and digest_of(name) != spec.plugin_sources["algorithm"]:
            raise InputError(f"{name} has changed since the command began. Run the command again.")
        return evaluation

    def _is_stored(self, spec: TrialSpec, evaluation: Evaluation) -> bool:
        folder = self._driver.folder(spec)
        stored = folder.result()
        if stored is None or is_other_code(folder.tags()):
            return False
        if stored.kernels != evaluation.kernels:
            return False
        if (stored.metrics, stored.notes) != (evaluation.metrics, evaluation.notes):
            return False
        return folder.read_per_user(spec.user_steps).equals(evaluation.per_user)

    def _track(
        self,
        trial_id: str,
        status: Status,
        error: str | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        trial = self._trials[trial_id]
        tags = {"label": trial.label, "stage": self._stage, ROW_TAG: trial.row_label}
        fit = {key: value for key, value in trial.env_point.items() if key.startswith("fit.")}
        if fit:
            tags[FIT_TAG] = " ".join(describe(fit))
        if status == "FINISHED":
            tags |= file_tags(self._driver.folder(trial.spec))
        self._driver.track(trial.name, trial.spec, status, tags, error, files)


def run_pending(
    driver: Driver, trials: Sequence[PlannedTrial], rerun: bool, stage: str = "run"
) -> PendingTrials:
    queue = PendingTrials(driver, trials, rerun, stage)
    queue.run()
    return queue
