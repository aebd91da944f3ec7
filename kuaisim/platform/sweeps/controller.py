"""A sweep's search: which trial runs next, which are stopped early, and which is the best."""

import time
from collections.abc import Sequence
from dataclasses import asdict

from kuaisim.core.errors import Fault, InputError
from kuaisim.core.native.library import mixed_notes
from kuaisim.core.seeding import derive_seed, digest
from kuaisim.envs.registry import task_named
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.config.search_spaces import Values, named, short_name
from kuaisim.platform.execution.driver import Driver, Failure
from kuaisim.platform.execution.job import Job, TrialQueue
from kuaisim.platform.execution.pending_trials import run_pending
from kuaisim.platform.execution.reuse import changed_file_notes, files_changed_since
from kuaisim.platform.execution.simulator_cache import SimulatorSource
from kuaisim.platform.execution.trial_spec import PlannedTrial, TrialSpec, specs_of
from kuaisim.platform.storage.layout import CurvePoint
from kuaisim.platform.sweeps.journal import Journal, State, SweepTrial
from kuaisim.platform.sweeps.sampler import AshaStopper, Sampler
from kuaisim.platform.tracking.mlflow_writer import Status

_STATUS: dict[State, Status] = {"running": "RUNNING", "failed": "FAILED"}
_SAVE_SECONDS = 10


class SweepController(TrialQueue):
    """Proposes a search's trials to Ray Tune, and records their scores.

    The labels take turns, so that a limit on time is shared between them.
    """

    def __init__(
        self,
        driver: Driver,
        experiment: Experiment,
        source: SimulatorSource,
        samplers: dict[str, Sampler],
        rerun: bool,
    ) -> None:
        self._driver = driver
        self._experiment = experiment
        self._source = source
        self._samplers = samplers
        self._rerun = rerun
        self._task = task_named(experiment.task)
        self._sign = -1 if self._task.lower_is_better else 1
        # Propose one trial at a time. Optuna then sees every score so far, and a limit on time
        # cuts off the last trials, although Tune starts its pending ones in any order.
        if experiment.sweep.search == "optuna" or experiment.sweep.minutes:
            self.lookahead = 1
        every = experiment.evaluation.every
        self._stoppers = {label: AshaStopper(experiment.user_steps, every) for label in samplers}

        self._train_starts()
        folder = driver.storage.experiment(experiment.name) / "sweeps"
        self._journal_file = folder / f"{self._journal_key()}.json"
        stored = None if rerun else Journal.read(self._journal_file)
        if stored and any(self._has_changed_files(trial.trial) for trial in stored.trials):
            stored = None  # The search followed scores that no longer hold.
        if stored and any(driver.has_other_start(self._spec(trial)) for trial in stored.trials):
            stored = None
        self._earlier_seconds = stored.seconds if stored else 0.0
        self._started_at: float | None = None
        self._saved_at = 0.0
        self.trials = stored.trials if stored else []
        self._specs = {trial.trial: self._spec(trial) for trial in self.trials}
        self._running: dict[str, SweepTrial] = {}
        for trial in self.trials:
            # Divergence would only repeat. Any other failure may have been fixed.
            can_continue = trial.state in ("paused", "failed") and not trial.diverged
            if can_continue and not self.out_of_time():
                trial.state = "running"
                trial.error = None
        self._reused: list[TrialSpec] = []
        self._waiting = [trial for trial in self.trials if self._restore(trial)]
        if not (rerun or stored):
            bases = (experiment.representatives(label)[0] for label in samplers)
            driver.note_superseded([self._spec_of(base) for base in bases])

    def run(self) -> None:
        """Search until the limit on trials or on time. Ray starts only if a trial must train."""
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
            for trial in (*self._running.values(), *self._waiting):
                self._end(trial, "paused")
        self._save()
        self._driver.note_reused("trials of the search", self._reused)
        kernels = (self._driver.folder(spec).kernels() for spec in self._specs.values())
        self._driver.note(mixed_notes("trials of the search", filter(None, kernels)))

    def failures(self) -> list[Failure]:
        return [
            self._driver.failure(trial.name, trial.label, self._specs[trial.trial], trial.error)
            for trial in self.trials
            if trial.error
        ]

    def best(self, label: str | None = None) -> SweepTrial | None:
        """The best-scoring trial among those that got furthest. A failed trial has no score."""
        scored = [
            trial
            for trial in self.trials
            if label in (None, trial.label) and trial.score is not None
        ]
        return max(
            scored, key=lambda trial: (trial.user_steps, self._signed_score(trial)), default=None
        )

    def values(self, trial: SweepTrial) -> Values:
        keys = self._experiment.spaces(trial.label)
        return {key: trial.values[short_name(key)] for key in keys}

    def seed(self, label: str | None = None) -> int:
        """The search's training seed for a label, or without a label its evaluation seed.

        The final runs use other seeds, so that the search's luck does not flatter them.
        """
        keys = ["sweep"] if label is None else ["sweep", label]
        return derive_seed(self._experiment.sweep.seed, *keys) % 2**31

    def next_job(self) -> Job | None:
        if not (self._waiting or self._enqueue()):
            return None
        trial = self._waiting.pop(0)
        self._running[trial.trial] = trial
        return self._driver.prepare_job(self._specs[trial.trial])

    def progressed(self, spec: TrialSpec, user_steps: int, points: Sequence[CurvePoint]) -> bool:
        trial = self._running[spec.id]
        self._driver.reporter.show(trial.name, spec, user_steps, points)
        continues = self._update_score(trial, points)
        if points:
            self._track(trial)
        if continues and (points or time.monotonic() - self._saved_at > _SAVE_SECONDS):
            self._save()
        return continues

    def ended(self, spec: TrialSpec) -> None:
        self._end(self._running.pop(spec.id))
        self._save()

    def failed(self, spec: TrialSpec, fault: Fault) -> None:
        trial = self._running.pop(spec.id)
        trial.state = "failed"
        trial.score = None
        trial.error = fault.summary
        trial.diverged = fault.diverged
        self._driver.folder(spec).tidy()
        self._driver.store_traceback(spec, fault)
        self._save()
        self._driver.track(trial.name, spec, "FAILED", self._tags(trial), fault.traceback)

    def out_of_time(self) -> bool:
        minutes = self._experiment.sweep.minutes
        return minutes is not None and self._elapsed >= 60 * minutes

    @property
    def _elapsed(self) -> float:
        if self._started_at is None:
            return self._earlier_seconds
        return self._earlier_seconds + time.monotonic() - self._started_at

    def _train_starts(self) -> None:
        """Train the labels that the searched ones start from, once for each search."""
        starts = []
        for label in self._samplers:
            for single in self._experiment.representatives(label):
                spec = self._spec_of(single)
                while spec.start is not None:
                    starts.append(PlannedTrial(spec.settings["init"], spec.start, {}))
                    spec = spec.start
        if not starts:
            return
        if self._experiment.spaces():
            raise InputError(
                f"env: every trial of this search would need its own {starts[0].label} to start "
                "from. Give the env single values, or give `init` a saved policy's folder."
            )
        queue = run_pending(self._driver, starts, self._rerun, stage="start")
        for trial in starts:
            if queue.result(trial.spec) is None:
                error = queue.failure(trial).error
                raise InputError(f"{trial.label}, which the search starts from, failed: {error}")

    def _enqueue(self) -> bool:
        """Propose trials until one has to train, and queue it. Return False if none is left."""
        while not self._waiting:
            trial = self._propose()
            if trial is None:
                return False
            spec = self._spec(trial)
            trial.trial = spec.id
            is_duplicate = spec.id in self._specs
            self._specs[spec.id] = spec
            self.trials.append(trial)
            if is_duplicate:  # Other values that mean the same, such as 1 and "1".
                trial.state = "stopped"
                continue
            if (
                self._rerun
                or self._has_changed_files(spec.id)
                or self._driver.has_other_start(spec)
            ):
                self._driver.folder(spec).clear()
            if self._restore(trial):
                self._waiting.append(trial)
        self._save()
        return True

    def _has_changed_files(self, trial_id: str) -> bool:
        """Whether a data file that the trial's plug-ins read has changed. If so, tell the user."""
        changed = files_changed_since(self._driver.storage.trial(self._experiment.name, trial_id))
        self._driver.note(changed_file_notes(changed))
        return bool(changed)

    def _propose(self) -> SweepTrial | None:
        by_label = {
            label: [trial for trial in self.trials if trial.label == label]
            for label in self._samplers
        }
        for label in sorted(by_label, key=lambda label: len(by_label[label])):
            tried = [
                (
                    self.values(trial),
                    None if trial.state == "running" else self._signed_score(trial),
                )
                for trial in by_label[label]
            ]
            values = self._samplers[label].propose(tried)
            if values is not None:
                return SweepTrial(label, len(tried) + 1, named(values))
        return None

    def _restore(self, trial: SweepTrial) -> bool:
        """Update a trial from its folder, and return whether it still has to train."""
        folder = self._driver.folder(self._specs[trial.trial])
        finished = folder.result() is not None
        # Replay to ASHA the points that it has judged before. A finished trial can no longer be
        # stopped, so all its points count.
        known = [
            point for point in folder.curve() if finished or point["user_steps"] <= trial.user_steps
        ]
        self._update_score(trial, known)
        if trial.state == "running":
            if not finished:
                return True
            self._end(trial)
        else:
            self._track(trial)
        if trial.score is not None:
            self._reused.append(self._specs[trial.trial])
        return False

    def _update_score(self, trial: SweepTrial, points: Sequence[CurvePoint]) -> bool:
        """Record new points of the curve, and return whether ASHA lets the trial continue."""
        stopper = self._stoppers[trial.label]
        continues = True
        for point in points:
            steps = point["user_steps"]
            score = point["values"][self._task.primary_metric]
            if not stopper.keeps(trial.trial, steps, self._sign * score):
                continues = False
            if trial.state == "running" and steps >= max(1, trial.user_steps):
                trial.user_steps = steps
                trial.score = score
        return continues or not self._experiment.sweep.asha

    def _end(self, trial: SweepTrial, unfinished: State = "stopped") -> None:
        folder = self._driver.folder(self._specs[trial.trial])
        trial.state = "finished" if folder.result() else unfinished
        folder.tidy()
        self._track(trial)

    def _signed_score(self, trial: SweepTrial) -> float | None:
        return None if trial.score is None else self._sign * trial.score

    def _track(self, trial: SweepTrial) -> None:
        spec = self._specs[trial.trial]
        status = _STATUS.get(trial.state, "FINISHED")
        if trial.state != "paused" or self._driver.folder(spec).curve():
            self._driver.track(trial.name, spec, status, self._tags(trial), trial.error)

    def _tags(self, trial: SweepTrial) -> dict[str, str]:
        early = str(trial.state in ("stopped", "paused")).lower()
        return {"label": trial.label, "stage": "search", "stopped_early": early}

    def _spec(self, trial: SweepTrial) -> TrialSpec:
        return self._spec_of(self._experiment.only(trial.label, self.values(trial)))

    def _spec_of(self, single: Experiment) -> TrialSpec:
        """Make the trial of an experiment's first label, with the seeds of the search."""
        label = next(iter(single.algorithms))
        evaluation = single.evaluation.model_copy(update={"seed": self.seed()})
        single = single.model_copy(update={"seeds": [self.seed(label)], "evaluation": evaluation})
        return specs_of(single, label, self._source.simulator, self._source.scored_in)[0]

    def _journal_key(self) -> str:
        """A digest of the search without its limits, so that raising a limit continues it."""
        experiment = self._experiment
        labels = {
            label: [
                [
                    (short_name(key), asdict(space))
                    for key, space in experiment.spaces(label).items()
                ],
                [self._spec_of(single).id for single in experiment.representatives(label)],
            ]
            for label in self._samplers
        }
        sweep = experiment.sweep.identifying_values()
        del sweep["trials"], sweep["minutes"]
        return digest([labels, sweep])[:16]

    def _save(self) -> None:
        Journal(self._elapsed, self.trials).write(self._journal_file)
        self._saved_at = time.monotonic()
