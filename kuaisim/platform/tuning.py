"""Running jobs as Tune trials. Tune keeps no state that matters: storage has it all."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from ray import tune
from ray.tune.search import Searcher

from kuaisim.errors import InputError
from kuaisim.platform.capacity import JOIN_SECONDS, Capacity, not_shared
from kuaisim.platform.cluster import environment
from kuaisim.platform.storage import Point
from kuaisim.platform.trial import Job, Trial

_RESTARTS = 5
"""Of one trial in one command, after it lost a process, a node or its storage."""
_TUNE_VARIABLES = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The newer output prints tables even at verbose=0.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Or Ctrl-C becomes a normal return.
}


class Agenda(ABC):
    """Which jobs to run, and what to make of them."""

    lookahead = 200
    """The most jobs that wait for resources. They are what makes a cluster scale up."""

    @abstractmethod
    def next_job(self) -> Job | None:
        """None when there are no more."""

    @abstractmethod
    def progressed(self, job: Job, user_steps: int, points: Sequence[Point]) -> bool:
        """Whether the job should go on. After a restart, points come again."""

    @abstractmethod
    def ended(self, job: Job) -> None:
        """It finished, or was told not to go on."""

    @abstractmethod
    def failed(self, job: Job, error: str) -> None:
        """`error` is a traceback."""

    def out_of_time(self) -> bool:
        return False


def run_jobs(agenda: Agenda, capacity: Capacity, max_concurrent: int | None) -> None:
    """Until none is left, whichever fail."""
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # The agenda reports failures.
    live: dict[str, Job] = {}
    referee = _Referee(agenda, live, capacity)
    with (
        TemporaryDirectory(prefix="kuaisim-", ignore_cleanup_errors=True) as scratch,
        environment(**_TUNE_VARIABLES, TUNE_MAX_PENDING_TRIALS_PG=str(agenda.lookahead)),
    ):
        tune.Tuner(
            Trial,
            tune_config=tune.TuneConfig(
                search_alg=_Supply(agenda, live),
                num_samples=-1,
                max_concurrent_trials=max_concurrent,
                reuse_actors=True,
                trial_dirname_creator=attrgetter("trial_id"),
            ),
            run_config=tune.RunConfig(
                storage_path=scratch,
                verbose=0,
                stop=referee,
                callbacks=[_Losses(agenda, live)],
                failure_config=tune.FailureConfig(max_failures=_RESTARTS),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    if referee.refusal is not None:
        raise referee.refusal


class _Relay:
    """A part that Tune asks for. `live` is the jobs that have not ended, by Tune's trial id."""

    def __init__(self, agenda: Agenda, live: dict[str, Job]) -> None:
        super().__init__()
        self._agenda, self._live = agenda, live

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its parts, and neither a client nor a terminal can be."""
        return {}

    def __deepcopy__(self, memo: object) -> Self:
        return self


class _Supply(_Relay, Searcher):
    def suggest(self, trial_id: str) -> Any:
        if (job := self._agenda.next_job()) is None:
            return Searcher.FINISHED
        self._live[trial_id] = job
        return {"job": job}

    def on_trial_complete(self, *args: Any, **kwargs: Any) -> None:
        """The agenda has already been told."""


class _Referee(_Relay, tune.Stopper):
    def __init__(self, agenda: Agenda, live: dict[str, Job], capacity: Capacity) -> None:
        super().__init__(agenda, live)
        self._capacity, self._heard = capacity, time.monotonic()
        self.refusal: InputError | None = None
        """What ends the whole command. Raised inside Tune, it would come out wrapped."""

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        try:
            return self._ends(trial_id, result)
        except InputError as error:
            self.refusal = error
            return True

    def _ends(self, trial_id: str, result: dict[str, Any]) -> bool:
        job, self._heard = self._live[trial_id], time.monotonic()
        if "unseen_on" in result:  # The node joined after the driver had checked the others.
            raise not_shared(job.folder.path, result["unseen_on"])
        if "error" in result:
            self._agenda.failed(job, result["error"])
        else:
            wanted = self._agenda.progressed(job, result["user_steps"], result["points"])
            if wanted and not result["done"]:
                return False
            self._agenda.ended(job)
        del self._live[trial_id]
        return True

    def stop_all(self) -> bool:
        """Also once the cluster has long been too small for all that is left."""
        if time.monotonic() - self._heard > JOIN_SECONDS:
            self._heard, jobs = time.monotonic(), list(self._live.values())
            problems = [self._capacity.shortfall(job.resources().bundles) for job in jobs]
            if jobs and all(problems):
                for job, problem in zip(jobs, problems, strict=True):
                    self._agenda.failed(job, f"nodes were lost: {problem}")
                return True
        return self.refusal is not None or self._agenda.out_of_time()


class _Losses(_Relay, tune.Callback):
    """Hears of a trial that has used up its restarts."""

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        # The driver's own copy: `trial.get_error` reads one that is not yet in Tune's storage.
        if job := self._live.pop(trial.trial_id, None):
            self._agenda.failed(job, Path(trial.error_file).read_text())
