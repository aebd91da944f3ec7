"""Running jobs as Tune trials, and passing what they report to MLflow and to the user."""

import logging
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, Protocol

from ray import tune

from kuaisim.platform.cluster import environment
from kuaisim.platform.plan import TrialSpec
from kuaisim.platform.storage import Point
from kuaisim.platform.tracking import Tracker
from kuaisim.platform.trial import Job, Trial

_TUNE_VARIABLES = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The newer output prints tables even at verbose=0.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Or Ctrl-C becomes a normal return.
}


class Watcher(Protocol):
    """Told how each trial is getting on."""

    def __call__(
        self, label: str, spec: TrialSpec, user_steps: int, points: Sequence[Point]
    ) -> None: ...


def run_jobs(
    jobs: Sequence[Job], labels: Mapping[str, str], tracker: Tracker, watch: Watcher, folder: str
) -> dict[str, str]:
    """Run them all, whichever fail. Returns each failure's cause, by trial id like `labels`."""
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # Failures are reported by the caller.
    relay = _Relay(labels, tracker, watch)
    tuner = tune.Tuner(
        Trial,
        param_space={"job": tune.grid_search(list(jobs))},
        tune_config=tune.TuneConfig(
            reuse_actors=True, trial_dirname_creator=attrgetter("trial_id")
        ),
        run_config=tune.RunConfig(
            storage_path=folder,
            verbose=0,
            callbacks=[relay],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    try:
        with environment(**_TUNE_VARIABLES):
            tuner.fit()
    finally:
        for run_id in relay.open_runs.values():
            tracker.abandon(run_id, error=None)
    return relay.failures


class _Relay(tune.Callback):
    def __init__(self, labels: Mapping[str, str], tracker: Tracker, watch: Watcher) -> None:
        self._labels, self._tracker, self._watch = labels, tracker, watch
        self.open_runs: dict[str, str] = {}
        self.failures: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its callbacks, and neither a client nor a terminal can be."""
        return {}

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any
    ) -> None:
        spec = trial.config["job"].spec
        self._tracker.log(self._run(spec), result["points"])
        self._watch(self._labels[spec.id], spec, result["user_steps"], result["points"])

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        job = trial.config["job"]
        self._tracker.finish(self._run(job.spec), job.spec, job.folder.result())
        del self.open_runs[job.spec.id]

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        # The driver's own copy: `trial.get_error` reads one that is not yet in storage.
        spec, traceback = trial.config["job"].spec, Path(trial.error_file).read_text()
        self.failures[spec.id] = traceback.strip().splitlines()[-1]
        self._tracker.abandon(self._run(spec), traceback)
        del self.open_runs[spec.id]

    def _run(self, spec: TrialSpec) -> str:
        if spec.id not in self.open_runs:
            self.open_runs[spec.id] = self._tracker.begin(self._labels[spec.id], spec)
        return self.open_runs[spec.id]
