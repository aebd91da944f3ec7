"""The driver's use of Ray. Importing it is slow, so the driver does so only when it has to."""

import logging
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, chdir
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, Self, cast

from ray import tune
from ray.tune.search import Searcher

from kuaisim.core.errors import Fault, InputError
from kuaisim.core.paths import Location
from kuaisim.core.temporary import temporary_folder
from kuaisim.platform.cluster import connect
from kuaisim.platform.cluster.capacity import (
    JOIN_SECONDS,
    Capacity,
    check_shared,
    gpu_nodes,
    gpus_per_learner,
)
from kuaisim.platform.cluster.connect import environment
from kuaisim.platform.config.run_config import Resources
from kuaisim.platform.execution.job import (
    MAX_RESTARTS,
    BackendName,
    Job,
    StepResult,
    TrialQueue,
    restart_note,
)
from kuaisim.platform.execution.trainable import TrialTrainable, resources_of

_TUNE_VARIABLES = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # Or a plug-in's relative paths would start somewhere else.
    "RAY_AIR_NEW_OUTPUT": "0",  # The newer output prints tables even at verbose=0.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Or Ctrl-C becomes a normal return.
}


def run_jobs(
    queue: TrialQueue, capacity: Capacity, max_concurrent: int | None, notify: Callable[[str], None]
) -> None:
    """Run every job in the queue. One job's failure does not stop the others."""
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # The queue reports failures.
    running: dict[str, Job] = {}
    stopper = _ResultStopper(queue, running, capacity)
    with (
        temporary_folder() as scratch,
        environment(**_TUNE_VARIABLES, TUNE_MAX_PENDING_TRIALS_PG=str(queue.lookahead)),
    ):
        tune.Tuner(
            TrialTrainable,
            tune_config=tune.TuneConfig(
                search_alg=_QueueSearcher(queue, running),
                num_samples=-1,
                max_concurrent_trials=max_concurrent,
                reuse_actors=True,
                trial_dirname_creator=attrgetter("trial_id"),
            ),
            run_config=tune.RunConfig(
                storage_path=str(scratch),
                verbose=0,
                stop=stopper,
                callbacks=[_FailureCallback(queue, running, notify)],
                failure_config=tune.FailureConfig(max_failures=MAX_RESTARTS),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    if stopper.fatal_error is not None:
        raise stopper.fatal_error


class _TuneComponent:
    """The base of the objects that Tune calls. `running` maps Tune's trial ids to their jobs."""

    def __init__(self, queue: TrialQueue, running: dict[str, Job]) -> None:
        super().__init__()
        self._queue = queue
        self._running = running

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles these objects, but an MLflow client or a terminal cannot be pickled."""
        return {}

    def __deepcopy__(self, memo: object) -> Self:
        return self


class _QueueSearcher(_TuneComponent, Searcher):
    """Gives Tune the queue's next job whenever it asks for a trial."""

    def suggest(self, trial_id: str) -> Any:
        job = self._queue.next_job()
        if job is None:
            return Searcher.FINISHED
        self._running[trial_id] = job
        return {"job": job}

    def on_trial_complete(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since the stopper or the callback has already told the queue."""


class _ResultStopper(_TuneComponent, tune.Stopper):
    """Passes each result to the queue, and tells Tune which trials to stop."""

    def __init__(self, queue: TrialQueue, running: dict[str, Job], capacity: Capacity) -> None:
        super().__init__(queue, running)
        self._capacity = capacity
        self._last_result_at = time.monotonic()
        self.fatal_error: InputError | None = None
        """An error that ends the command. It is raised after Tune returns, since Tune wraps it."""

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        try:
            return self._should_stop(trial_id, cast(StepResult, result))
        except InputError as error:
            self.fatal_error = error
            return True

    def _should_stop(self, trial_id: str, result: StepResult) -> bool:
        job = self._running[trial_id]
        self._last_result_at = time.monotonic()
        if self._queue.receive(job, result):
            return False
        del self._running[trial_id]
        return True

    def stop_all(self) -> bool:
        """Stop on a fatal error, at the time limit, or if no remaining job fits the cluster."""
        if time.monotonic() - self._last_result_at > JOIN_SECONDS:
            self._last_result_at = time.monotonic()
            jobs = list(self._running.values())
            problems = [self._capacity.shortfall(resources_of(job).bundles) for job in jobs]
            if jobs and all(problems):
                for job, problem in zip(jobs, problems, strict=True):
                    cause = f"nodes were lost: {problem}"
                    self._queue.failed(job.spec, Fault(cause, cause))
                return True
        return self.fatal_error is not None or self._queue.out_of_time()


class _FailureCallback(_TuneComponent, tune.Callback):
    """Reports the trials that lose a process, a node or their storage."""

    def __init__(
        self, queue: TrialQueue, running: dict[str, Job], notify: Callable[[str], None]
    ) -> None:
        super().__init__(queue, running)
        self._notify = notify

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        job = self._running.get(trial.trial_id)
        if job is not None:
            self._notify(restart_note(job, trial.num_failures, _fault_of(trial)))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        """Tune calls this when a trial has used up its restarts."""
        job = self._running.pop(trial.trial_id, None)
        if job is not None:
            self._queue.failed(job.spec, _fault_of(trial))


def _fault_of(trial: Any) -> Fault:
    """Summarise Tune's traceback by its last error, since Tune keeps it only as text."""
    # Read the driver's local copy. `trial.get_error` reads one that is not yet in Tune's storage.
    text = Path(trial.error_file).read_text()
    errors = re.findall(r"^[\w.]*?(\w+Error\b.*)", text, re.MULTILINE)
    return Fault(errors[-1] if errors else text.strip().splitlines()[-1], text)


class RayBackend:
    """Connects to Ray until `exit_stack` closes. Every node must see the experiment's `folder`."""

    name: BackendName = "ray"

    def __init__(
        self,
        resources: Resources,
        folder: Location,
        exit_stack: ExitStack,
        notify: Callable[[str], None],
    ) -> None:
        self._resources = resources
        self._notify = notify
        # When a submitted job connects, another node on the same disk deletes the job's working
        # directory and unpacks it anew. That is over once `check_shared` has had that node's
        # answer, and `chdir` then enters the new directory by its name.
        with chdir(Path.cwd()):
            was_running = exit_stack.enter_context(connect.connected())
            check_shared(folder)
        self._capacity = Capacity.here() if was_running else Capacity()

    @cached_property
    def gpus_per_learner(self) -> float:
        nodes = gpu_nodes() if self._resources.may_use_gpus else []
        return gpus_per_learner(self._resources, nodes, self._notify)

    def check_capacity(self, job: Job) -> None:
        self._capacity.check(resources_of(job).bundles)

    def run(self, queue: TrialQueue) -> None:
        run_jobs(queue, self._capacity, self._resources.max_concurrent, self._notify)
