"""Doing the trials that storage does not have yet."""

from collections.abc import Mapping, Sequence

from kuaisim.platform.driver import Driver, Failure, cause
from kuaisim.platform.mirror import ROW_TAG, Status
from kuaisim.platform.plan import Planned, TrialSpec
from kuaisim.platform.storage import Point
from kuaisim.platform.trial import Job
from kuaisim.platform.tuning import Agenda


class Missing(Agenda):
    """The trials that have no result, the long ones first."""

    def __init__(self, driver: Driver, trials: Sequence[Planned], rerun: bool) -> None:
        self._driver = driver
        self._trials: dict[str, Planned] = {}
        for trial in trials:
            self._trials.setdefault(trial.spec.id, trial)
        self.missing = {
            trial_id: spec
            for trial_id, (_, spec, _) in self._trials.items()
            if rerun or driver.folder(spec).result() is None
        }
        self._errors: dict[str, str] = {}
        for spec in {spec.is_fixed: spec for spec in self.missing.values()}.values():
            driver.check_fits(spec)
        for trial_id, (_, spec, _) in self._trials.items():
            if rerun:
                driver.folder(spec).clear()
            elif trial_id not in self.missing:
                self._track(trial_id, "FINISHED")
        self._queue = iter(sorted(self.missing.values(), key=lambda spec: spec.is_fixed))

    def next_job(self) -> Job | None:
        spec = next(self._queue, None)
        return self._driver.start(spec) if spec else None

    def progressed(self, job: Job, user_steps: int, points: Sequence[Point]) -> bool:
        if points:
            self._track(job.spec.id, "RUNNING")
        self._driver.watcher.show(self._trials[job.spec.id].name, job.spec, user_steps, points)
        return True

    def ended(self, job: Job) -> None:
        self._track(job.spec.id, "FINISHED")

    def failed(self, job: Job, error: str) -> None:
        self._errors[job.spec.id] = cause(error)
        self._track(job.spec.id, "FAILED", error)

    def failure(self, trial: Planned) -> Failure:
        """Of a trial that still has no result."""
        error = self._errors.get(trial.spec.id, "it did not get to run")
        return Failure(trial.name, trial.label, trial.spec.seed, trial.spec.id, error)

    def attach(self, spec: TrialSpec, files: Mapping[str, bytes]) -> None:
        """To a finished trial's run."""
        self._track(spec.id, "FINISHED", files=files)

    def _track(
        self,
        trial_id: str,
        status: Status,
        error: str | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        trial = self._trials[trial_id]
        tags = {"label": trial.label, "stage": "run", ROW_TAG: trial.row}
        self._driver.track(trial.name, trial.spec, status, tags, error, files)


def complete(driver: Driver, trials: Sequence[Planned], rerun: bool) -> Missing:
    agenda = Missing(driver, trials, rerun)
    if agenda.missing:
        driver.work_through(agenda)
    return agenda
