"""Running trials in the command's own process, and when to. Nothing here imports Ray."""

import os
import signal
import warnings
from bdb import BdbQuit
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, chdir, closing, contextmanager
from pathlib import Path
from socket import gethostname
from typing import Any

import torch
from torch import Tensor

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.registry import algorithm_named
from kuaisim.algorithms.rllib_policy import RLLIB_ALGORITHMS
from kuaisim.algorithms.start import Start
from kuaisim.algorithms.training.trainer import Trainer, make_trainer, means
from kuaisim.core.errors import Fault, InputError, ResultWarning
from kuaisim.core.native.library import library, path_name, using
from kuaisim.core.paths import StorageError
from kuaisim.core.seeding import GlobalGenerators, one_thread
from kuaisim.core.signals import exiting_on
from kuaisim.platform.cluster.presence import has_ray, named_cluster
from kuaisim.platform.config.run_config import Resources, needs_ray
from kuaisim.platform.execution.job import (
    MAX_RESTARTS,
    BackendName,
    Job,
    StepResult,
    TrialQueue,
    restart_note,
)
from kuaisim.platform.execution.trial import TRAINER_SNAPSHOTS, Training, Trial
from kuaisim.platform.execution.trial_spec import TrialSpec
from kuaisim.platform.storage.provenance import JOB_VARIABLE
from kuaisim.simulator.simulator import Simulator


def check_backend(resources: Resources) -> None:
    """Refuse the local backend for a command that was sent to a cluster."""
    if resources.backend != "local":
        return
    if JOB_VARIABLE in os.environ:
        raise needs_ray("a job from `ray job submit`")
    if named_cluster():
        raise InputError(
            "RAY_ADDRESS names a cluster, which the local backend would not use. "
            "Set resources.backend to auto, or RAY_ADDRESS=local."
        )


def suits(resources: Resources, specs: Sequence[TrialSpec]) -> bool:
    """Return whether these trials should train in this process, and not on Ray."""
    if resources.backend != "auto":
        return resources.backend == "local"
    if resources.needing_ray or any(spec.algorithm in RLLIB_ALGORITHMS for spec in specs):
        return False
    if min(len(specs), resources.max_concurrent or os.cpu_count() or 1) > 1:
        return False  # Ray would train several at once.
    return not has_ray()


class LocalBackend:
    """Runs one job after another, on the CPU."""

    name: BackendName = "local"
    gpus_per_learner = 0.0

    def __init__(
        self, notify: Callable[[str], None], plain_lines: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._notify = notify
        self._plain_lines = plain_lines

    def check_capacity(self, job: Job) -> None:
        """Do nothing, since a job that needs more than this process does not get here."""

    def run(self, queue: TrialQueue) -> None:
        with exiting_on(signal.SIGTERM, signal.SIGHUP):
            for job in iter(queue.next_job, None):
                with ExitStack() as stack:
                    if job.spec.plugin_sources:
                        stack.enter_context(self._plain_lines())
                    stack.enter_context(_as_in_a_new_process())
                    self._run_job(queue, job)

    def _run_job(self, queue: TrialQueue, job: Job) -> None:
        """Restart a trial that raises, as Tune does."""
        for failures in range(1, MAX_RESTARTS + 2):
            with closing(_LocalTrial(job)) as trial:
                fault = _until_it_ends(trial, queue)
            if fault is None:
                return
            if failures > MAX_RESTARTS:
                queue.failed(job.spec, fault)
            else:
                self._notify(restart_note(job, failures, fault))


def _until_it_ends(trial: Trial, queue: TrialQueue) -> Fault | None:
    """Pass the trial's results to the queue. Return the fault that calls for a restart, if any."""
    while True:
        try:
            result: StepResult = trial.step()
        except StorageError as error:
            return Fault.of(error)
        except SystemExit as error:  # A plug-in may end its own trial, but not the caller.
            result = {"done": True, "error": Fault.of(error)}
        if not queue.receive(trial.job, result):
            return None


class _LocalTrial(Trial):
    def build(self, simulator: Simulator, start: Start | None) -> Training:
        spec = self.job.spec
        kind = algorithm_named(spec.algorithm)
        settings = kind.settings_type.parse(spec.settings)
        trainer = make_trainer(
            kind, settings, simulator, spec.task, self.job.env, spec.seed, start=start
        )
        return _OneTrainer(trainer)

    def _step(self) -> StepResult:
        try:
            return super()._step()
        except BdbQuit:  # Quitting the debugger stops the command, as Ctrl-C does.
            raise KeyboardInterrupt from None


class _OneTrainer:
    """A trial's `Training`, in the same `Trainer` that a single worker holds on Ray."""

    layout = TRAINER_SNAPSHOTS

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    @property
    def user_steps(self) -> int:
        return self._trainer.user_steps

    @property
    def acting(self) -> Algorithm:
        return self._trainer.algorithm

    @property
    def policy_weights(self) -> dict[str, Tensor]:
        return self._trainer.average.weights

    def train(self, until: int) -> dict[str, float]:
        return means(self._trainer.train(1))

    def runner_nodes(self) -> list[str]:
        return [gethostname()]

    def paths(self) -> list[str]:
        return [path_name()]

    def get_state(self) -> Any:
        return [self._trainer.snapshot()]

    def set_state(self, state: Any) -> None:
        self._trainer.restore(state[0])

    def stop(self) -> None:
        del self._trainer


@contextmanager
def _as_in_a_new_process() -> Iterator[None]:
    """Give the block the settings that a Ray worker has, and the caller its own back afterwards."""
    with ExitStack() as stack:
        stack.callback(GlobalGenerators.now().restore)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        for context in (
            one_thread(),
            using(library()),  # A trial may change to the path of its checkpoint.
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            chdir(Path.cwd()),
            # The result keeps its notes, and the driver reports them from there.
            warnings.catch_warnings(action="ignore", category=ResultWarning),
        ):
            stack.enter_context(context)
        yield
