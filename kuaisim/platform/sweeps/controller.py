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
    """One trial of the search."""

    label: str
    number: int
    values: dict[str, Any]
    trial: str = ""
    state: State = "running"
    user_steps: int = 0
    score: float | None = None
    """The headline metric at `user_steps`, on the search's own evaluation seed."""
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
        searches: dict[str, Sampler],
        rerun: bool,
    ) -> None:
        self._experiment, self._simulator = experiment, simulator
        self._driver, self._searches = driver, searches
        self._task = task_named(experiment.task)
        self._sign = -1 if self._task.lower_is_better else 1
        # A draw made early knows fewer scores, and Tune starts waiting trials in any order.
        if experiment.sweep.search == "optuna" or experiment.sweep.minutes:
            self.lookahead = 1
        every = experiment.evaluation.every
        self._halvings = {label: AshaStopper(experiment.user_steps, every) for label in searches}

        file = driver.storage.experiment(experiment.name) / "sweeps" / f"{self._key()}.json"
        self._journal = Document(file, "sweep", "Delete it: the finished trials are kept.")
        stored = None if rerun else self._journal.read("seconds", "trials")
        self._seconds: float = stored["seconds"] if stored else 0
        self._began: float | None = None
        self._saved, self._rerun = 0.0, rerun
        self.candidates = [Candidate(**trial) for trial in stored["trials"]] if stored else []
        self._specs = {it.trial: self._spec(it.label, self.values(it)) for it in self.candidates}
        self._live: dict[str, Candidate] = {}
        for candidate in self.candidates:
            # Divergence would only repeat. Any other failure may have been mended.
            unsettled = candidate.state in ("paused", "failed")
            if unsettled and "diverged" not in (candidate.error or "") and not self.out_of_time():
                candidate.state, candidate.error = "running", None
        self._reused: list[TrialSpec] = []
        self._waiting = [it for it in self.candidates if self._catch_up(it)]
        if not (rerun or stored):
            firsts = (experiment.corners(label)[0] for label in searches)
            driver.note_superseded([self._only_spec(first) for first in firsts])

    def run(self) -> None:
        any_spec = self._only_spec(self._experiment.corners(next(iter(self._searches)))[0])
        if self._rerun:  # Before anything is cleared.
            self._driver.check_fits(any_spec)
        if not self.out_of_time() and (self._waiting or self._add()):
            self._driver.check_fits(any_spec)
            self._began = time.monotonic()
            try:
                self._driver.backend.run(self)
            finally:
                self._save()
        if self.out_of_time():
            for candidate in (*self._live.values(), *self._waiting):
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
        """The best score among the trials that got furthest. A failed one has none."""
        scored = [
            it for it in self.candidates if label in (None, it.label) and it.score is not None
        ]
        return max(scored, key=lambda it: (it.user_steps, self._merit(it)), default=None)

    def values(self, candidate: Candidate) -> Values:
        keys = self._experiment.spaces(candidate.label)
        return {key: candidate.values[short_name(key)] for key in keys}

    def seed(self, *label: str) -> int:
        """Of a label's training, or of every evaluation: apart from those that are reported."""
        return derive_seed(self._experiment.sweep.seed, "sweep", *label) % 2**31

    def next_job(self) -> Job | None:
        if not (self._waiting or self._add()):
            return None
        candidate = self._waiting.pop(0)
        self._live[candidate.trial] = candidate
        return self._driver.start(self._specs[candidate.trial])

    def progressed(self, spec: TrialSpec, user_steps: int, points: Sequence[CurvePoint]) -> bool:
        candidate = self._live[spec.id]
        self._driver.reporter.show(candidate.name, spec, user_steps, points)
        wanted = self._score(candidate, points)
        if points:
            self._track(candidate)
        if wanted and (points or time.monotonic() - self._saved > _SAVE_SECONDS):
            self._save()
        return wanted

    def ended(self, spec: TrialSpec) -> None:
        self._end(self._live.pop(spec.id))
        self._save()

    def failed(self, spec: TrialSpec, fault: Fault) -> None:
        candidate, driver = self._live.pop(spec.id), self._driver
        candidate.state, candidate.score, candidate.error = "failed", None, fault.summary
        driver.folder(spec).tidy()
        driver.keep(spec, fault)
        self._save()
        driver.track(candidate.name, spec, "FAILED", self._tags(candidate), fault.traceback)

    def out_of_time(self) -> bool:
        minutes = self._experiment.sweep.minutes
        return minutes is not None and self._elapsed >= 60 * minutes

    @property
    def _elapsed(self) -> float:
        return self._seconds + (time.monotonic() - self._began if self._began else 0)

    def _add(self) -> bool:
        """Queue a new candidate, if one is left. One that storage already has costs nothing."""
        while not self._waiting:
            if (candidate := self._propose()) is None:
                return False
            spec = self._spec(candidate.label, self.values(candidate))
            candidate.trial, twin = spec.id, spec.id in self._specs
            self._specs[spec.id] = spec
            self.candidates.append(candidate)
            if twin:  # Other values that mean the same, such as 1 and "1".
                candidate.state = "stopped"
                continue
            if self._rerun:
                self._driver.folder(spec).clear()
            if self._catch_up(candidate):
                self._waiting.append(candidate)
        self._save()
        return True

    def _propose(self) -> Candidate | None:
        own = {
            label: [it for it in self.candidates if it.label == label] for label in self._searches
        }
        for label in sorted(own, key=lambda label: len(own[label])):
            ended = [None if it.state == "running" else self._merit(it) for it in own[label]]
            tried = list(zip(map(self.values, own[label]), ended, strict=True))
            if (values := self._searches[label].propose(tried)) is not None:
                return Candidate(label, len(tried) + 1, named(values))
        return None

    def _catch_up(self, candidate: Candidate) -> bool:
        """With what its folder holds. Returns whether it has more to do."""
        folder = self._driver.folder(self._specs[candidate.trial])
        finished = folder.result() is not None
        # ASHA has already judged these, or it is too late to.
        known = [
            it for it in folder.curve() if finished or it["user_steps"] <= candidate.user_steps
        ]
        self._score(candidate, known)
        if candidate.state == "running":
            if not finished:
                return True
            self._end(candidate)
        else:
            self._track(candidate)
        if candidate.score is not None:
            self._reused.append(self._specs[candidate.trial])
        return False

    def _score(self, candidate: Candidate, points: Sequence[CurvePoint]) -> bool:
        """Take in new points. Returns whether ASHA would go on."""
        wanted, halving = True, self._halvings[candidate.label]
        for point in points:
            steps, score = point["user_steps"], point["values"][self._task.primary_metric]
            wanted &= halving.keeps(candidate.trial, steps, self._sign * score)
            if candidate.state == "running" and steps >= max(1, candidate.user_steps):
                candidate.user_steps, candidate.score = steps, score
        return wanted or not self._experiment.sweep.asha

    def _end(self, candidate: Candidate, unfinished: State = "stopped") -> None:
        folder = self._driver.folder(self._specs[candidate.trial])
        candidate.state = "finished" if folder.result() else unfinished
        folder.tidy()
        self._track(candidate)

    def _merit(self, candidate: Candidate) -> float | None:
        return None if candidate.score is None else self._sign * candidate.score

    def _track(self, candidate: Candidate) -> None:
        spec, status = self._specs[candidate.trial], _STATUS.get(candidate.state, "FINISHED")
        if candidate.state != "paused" or self._driver.folder(spec).curve():
            self._driver.track(candidate.name, spec, status, self._tags(candidate), candidate.error)

    def _tags(self, candidate: Candidate) -> dict[str, str]:
        early = str(candidate.state in ("stopped", "paused")).lower()
        return {"label": candidate.label, "stage": "search", "stopped_early": early}

    def _spec(self, label: str, values: Values) -> TrialSpec:
        return self._only_spec(self._experiment.only(label, values))

    def _only_spec(self, single: Experiment) -> TrialSpec:
        evaluation = single.evaluation.model_copy(update={"seed": self.seed()})
        single = single.model_copy(
            update={"seeds": [self.seed(*single.algorithms)], "evaluation": evaluation}
        )
        return specs_of(single, self._simulator)[0]

    def _key(self) -> str:
        """Of all that decides the search but its limits, so that raising one continues it."""
        experiment = self._experiment
        labels = {
            label: [
                [(short_name(key), asdict(it)) for key, it in experiment.spaces(label).items()],
                [self._only_spec(corner).id for corner in experiment.corners(label)],
            ]
            for label in self._searches
        }
        sweep = experiment.sweep.identifying_values()
        del sweep["trials"], sweep["minutes"]
        return digest([labels, sweep])[:16]

    def _save(self) -> None:
        self._journal.write(seconds=self._elapsed, trials=[asdict(it) for it in self.candidates])
        self._saved = time.monotonic()
