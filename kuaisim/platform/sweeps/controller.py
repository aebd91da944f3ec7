"""A sweep's search, as Tune trials. A journal in storage lets any later command continue it."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from kuaisim.core.errors import Fault
from kuaisim.core.seeding import derive_seed, digest
from kuaisim.envs.registry import task_named
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.config.search_spaces import Values, named, short_name
from kuaisim.platform.execution.driver import Driver, Failure
from kuaisim.platform.execution.job import Job, TrialQueue
from kuaisim.platform.execution.reuse import changed_file_notes, files_changed_since
from kuaisim.platform.execution.trial_spec import TrialSpec, specs_of
from kuaisim.platform.storage.layout import CurvePoint, Document
from kuaisim.platform.sweeps.sampler import AshaStopper, Sampler
from kuaisim.platform.tracking.mlflow_writer import Status
from kuaisim.simulator.simulator import Simulator

State = Literal["running", "finished", "stopped", "paused", "failed"]
"""ASHA stops a trial for good. The limit on time pauses it, until that limit is raised."""
_STATUS: dict[State, Status] = {"running": "RUNNING", "failed": "FAILED"}
_SAVE_SECONDS = 10


@dataclass
class Candidate:
    label: str
    number: int
    values: dict[str, Any]
    trial: str = ""
    state: State = "running"
    user_steps: int = 0
    score: float | None = None
    """The primary metric at `user_steps`, on the evaluation seed of the search."""
    error: str | None = None

    @property
    def name(self) -> str:
        return f"{self.label} trial {self.number}"


class SweepController(TrialQueue):
    """The labels take turns, so that a limit on time is shared between them."""

    def __init__(
        self,
        driver: Driver,
        experiment: Experiment,
        simulator: Simulator,
        samplers: dict[str, Sampler],
        rerun: bool,
    ) -> None:
        self._experiment, self._simulator = experiment, simulator
        self._driver, self._samplers = driver, samplers
        self._task = task_named(experiment.task)
        self._sign = -1 if self._task.lower_is_better else 1
        # A trial that is proposed early sees fewer scores, and Tune starts trials in any order.
        if experiment.sweep.search == "optuna" or experiment.sweep.minutes:
            self.lookahead = 1
        every = experiment.evaluation.every
        self._stoppers = {label: AshaStopper(experiment.user_steps, every) for label in samplers}

        file = driver.storage.experiment(experiment.name) / "sweeps" / f"{self._journal_key()}.json"
        self._journal = Document(file, "sweep", "Delete it: the finished trials are kept.")
        stored = None if rerun else self._journal.read("seconds", "trials")
        if stored and any(self._has_changed_files(trial["trial"]) for trial in stored["trials"]):
            stored = None  # The search followed scores that no longer hold.
        self._seconds: float = stored["seconds"] if stored else 0
        self._started_at: float | None = None
        self._saved_at, self._rerun = 0.0, rerun
        self.candidates = [Candidate(**trial) for trial in stored["trials"]] if stored else []
        self._specs = {it.trial: self._spec(it.label, self.values(it)) for it in self.candidates}
        self._running: dict[str, Candidate] = {}
        for candidate in self.candidates:
            # Divergence would only repeat. Any other failure may have been fixed.
            diverged = "diverged" in (candidate.error or "")
            if candidate.state in ("paused", "failed") and not diverged and not self.out_of_time():
                candidate.state, candidate.error = "running", None
        self._reused: list[TrialSpec] = []
        self._waiting = [it for it in self.candidates if self._restore(it)]
        if not (rerun or stored):
            bases = (experiment.representatives(label)[0] for label in samplers)
            driver.note_superseded([self._spec_of(base) for base in bases])

    def run(self) -> None:
        any_spec = self._spec_of(self._experiment.representatives(next(iter(self._samplers)))[0])
        if self._rerun:  # Check before any result is deleted.
            self._driver.check_capacity(any_spec)
        if not self.out_of_time() and (self._waiting or self._enqueue()):
            self._driver.check_capacity(any_spec)
            self._started_at = time.monotonic()
            try:
                self._driver.backend.run(self)
            finally:
                self._save()
        if self.out_of_time():
            for candidate in (*self._running.values(), *self._waiting):
                self._end(candidate, "paused")
        self._save()
        self._driver.note_reused("trials of the search", self._reused)

    def failures(self) -> list[Failure]:
        return [
            self._driver.failure(it.name, it.label, self._specs[it.trial], it.error)
            for it in self.candidates
            if it.error
        ]

    def best(self, label: str | None = None) -> Candidate | None:
        """The best-scoring trial among those that got furthest. A failed trial has no score."""
        scored = [
            it for it in self.candidates if label in (None, it.label) and it.score is not None
        ]
        return max(scored, key=lambda it: (it.user_steps, self._signed_score(it)), default=None)

    def values(self, candidate: Candidate) -> Values:
        keys = self._experiment.spaces(candidate.label)
        return {key: candidate.values[short_name(key)] for key in keys}

    def seed(self, *label: str) -> int:
        """A label's training seed, or else the evaluation seed. The final runs use other seeds."""
        return derive_seed(self._experiment.sweep.seed, "sweep", *label) % 2**31

    def next_job(self) -> Job | None:
        if not (self._waiting or self._enqueue()):
            return None
        candidate = self._waiting.pop(0)
        self._running[candidate.trial] = candidate
        return self._driver.prepare_job(self._specs[candidate.trial])

    def progressed(self, spec: TrialSpec, user_steps: int, points: Sequence[CurvePoint]) -> bool:
        candidate = self._running[spec.id]
        self._driver.reporter.show(candidate.name, spec, user_steps, points)
        continues = self._update_score(candidate, points)
        if points:
            self._track(candidate)
        if continues and (points or time.monotonic() - self._saved_at > _SAVE_SECONDS):
            self._save()
        return continues

    def ended(self, spec: TrialSpec) -> None:
        self._end(self._running.pop(spec.id))
        self._save()

    def failed(self, spec: TrialSpec, fault: Fault) -> None:
        candidate, driver = self._running.pop(spec.id), self._driver
        candidate.state, candidate.score, candidate.error = "failed", None, fault.summary
        driver.folder(spec).tidy()
        driver.store_traceback(spec, fault)
        self._save()
        driver.track(candidate.name, spec, "FAILED", self._tags(candidate), fault.traceback)

    def out_of_time(self) -> bool:
        minutes = self._experiment.sweep.minutes
        return minutes is not None and self._elapsed >= 60 * minutes

    @property
    def _elapsed(self) -> float:
        return self._seconds + (time.monotonic() - self._started_at if self._started_at else 0)

    def _enqueue(self) -> bool:
        """Queue a new candidate, and return whether one was left. Finished ones are reused."""
        while not self._waiting:
            if (candidate := self._propose()) is None:
                return False
            spec = self._spec(candidate.label, self.values(candidate))
            candidate.trial, is_duplicate = spec.id, spec.id in self._specs
            self._specs[spec.id] = spec
            self.candidates.append(candidate)
            if is_duplicate:  # Other values that mean the same, such as 1 and "1".
                candidate.state = "stopped"
                continue
            if self._rerun or self._has_changed_files(spec.id):
                self._driver.folder(spec).clear()
            if self._restore(candidate):
                self._waiting.append(candidate)
        self._save()
        return True

    def _has_changed_files(self, trial_id: str) -> bool:
        """Whether a data file that the trial's plug-ins read has changed. If so, tell the user."""
        changed = files_changed_since(self._driver.storage.trial(self._experiment.name, trial_id))
        self._driver.note(changed_file_notes(changed))
        return bool(changed)

    def _propose(self) -> Candidate | None:
        by_label = {
            label: [it for it in self.candidates if it.label == label] for label in self._samplers
        }
        for label in sorted(by_label, key=lambda label: len(by_label[label])):
            tried = [
                (self.values(it), None if it.state == "running" else self._signed_score(it))
                for it in by_label[label]
            ]
            if (values := self._samplers[label].propose(tried)) is not None:
                return Candidate(label, len(tried) + 1, named(values))
        return None

    def _restore(self, candidate: Candidate) -> bool:
        """Update a candidate from its folder, and return whether it still has to train."""
        folder = self._driver.folder(self._specs[candidate.trial])
        finished = folder.result() is not None
        # ASHA has already judged these, or it is too late to.
        known = [
            it for it in folder.curve() if finished or it["user_steps"] <= candidate.user_steps
        ]
        self._update_score(candidate, known)
        if candidate.state == "running":
            if not finished:
                return True
            self._end(candidate)
        else:
            self._track(candidate)
        if candidate.score is not None:
            self._reused.append(self._specs[candidate.trial])
        return False

    def _update_score(self, candidate: Candidate, points: Sequence[CurvePoint]) -> bool:
        """Record new points of the curve, and return whether ASHA lets the trial continue."""
        continues, stopper = True, self._stoppers[candidate.label]
        for point in points:
            steps, score = point["user_steps"], point["values"][self._task.primary_metric]
            continues &= stopper.keeps(candidate.trial, steps, self._sign * score)
            if candidate.state == "running" and steps >= max(1, candidate.user_steps):
                candidate.user_steps, candidate.score = steps, score
        return continues or not self._experiment.sweep.asha

    def _end(self, candidate: Candidate, unfinished: State = "stopped") -> None:
        folder = self._driver.folder(self._specs[candidate.trial])
        candidate.state = "finished" if folder.result() else unfinished
        folder.tidy()
        self._track(candidate)

    def _signed_score(self, candidate: Candidate) -> float | None:
        return None if candidate.score is None else self._sign * candidate.score

    def _track(self, candidate: Candidate) -> None:
        spec, status = self._specs[candidate.trial], _STATUS.get(candidate.state, "FINISHED")
        if candidate.state != "paused" or self._driver.folder(spec).curve():
            self._driver.track(candidate.name, spec, status, self._tags(candidate), candidate.error)

    def _tags(self, candidate: Candidate) -> dict[str, str]:
        early = str(candidate.state in ("stopped", "paused")).lower()
        return {"label": candidate.label, "stage": "search", "stopped_early": early}

    def _spec(self, label: str, values: Values) -> TrialSpec:
        return self._spec_of(self._experiment.only(label, values))

    def _spec_of(self, single: Experiment) -> TrialSpec:
        evaluation = single.evaluation.model_copy(update={"seed": self.seed()})
        single = single.model_copy(
            update={"seeds": [self.seed(*single.algorithms)], "evaluation": evaluation}
        )
        return specs_of(single, self._simulator)[0]

    def _journal_key(self) -> str:
        """A digest of the search without its limits, so that raising a limit continues it."""
        experiment = self._experiment
        labels = {
            label: [
                [(short_name(key), asdict(it)) for key, it in experiment.spaces(label).items()],
                [self._spec_of(single).id for single in experiment.representatives(label)],
            ]
            for label in self._samplers
        }
        sweep = experiment.sweep.identifying_values()
        del sweep["trials"], sweep["minutes"]
        return digest([labels, sweep])[:16]

    def _save(self) -> None:
        self._journal.write(seconds=self._elapsed, trials=[asdict(it) for it in self.candidates])
        self._saved_at = time.monotonic()
