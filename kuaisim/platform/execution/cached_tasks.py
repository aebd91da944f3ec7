"""Running a study's tasks on Ray. A task whose result is already in storage is skipped."""

from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from kuaisim.core.errors import Fault, InputError, with_source_line
from kuaisim.core.native.library import TORCH, path_name
from kuaisim.core.plugins.data_files import changed_files
from kuaisim.core.plugins.sources import SentPlugins, plugins_to_send
from kuaisim.core.seeding import digest, one_thread
from kuaisim.platform.execution.driver import Driver, Failure
from kuaisim.platform.execution.reuse import changed_file_notes, other_code_notes
from kuaisim.platform.storage.provenance import KERNELS_TAG

_MAX_SUBMITTED = 200
"""The most tasks that are under way or queued, unless `max_concurrent` is set."""


@dataclass(frozen=True)
class CachedTask:
    name: str
    key: Mapping[str, Any]
    """Everything that decides the task's result."""
    work: Callable[..., Any]
    """It takes the shared inputs and returns a JSON value. It is pickled, so keep it small."""
    plugins: Sequence[str] = ()
    """The names of the plug-ins that it runs. `key` must have their digests."""

    @property
    def id(self) -> str:
        return digest(self.key)[:16]


@dataclass
class CachedResults:
    results: list[Any] = field(default_factory=list)
    """The results are in the order of the tasks, with None for a task that failed."""
    failures: list[Failure] = field(default_factory=list)
    reused: int = 0


class _Outcome(NamedTuple):
    result: Any
    files_read: dict[str, str]
    fault: Fault | None
    kernels: str = TORCH


_SharedInputs = Callable[[list[CachedTask]], Sequence[object]]


def run_cached(
    driver: Driver,
    title: str,
    tasks: Sequence[CachedTask],
    rerun: bool,
    shared: _SharedInputs = lambda waiting: (),
) -> CachedResults:
    """Run the tasks that have no stored result, and store each result as it arrives.

    `shared` takes the unfinished tasks, and returns the inputs that all of them are called with.
    Those are sent to each node once.
    """
    storage = driver.storage
    study = driver.run_config.name
    by_id = {task.id: task for task in tasks}
    if rerun:
        for task_id in by_id:
            storage.task_result(study, task_id).file.delete()
    results, kernels = _stored_results(driver, title, list(by_id))
    reused = len(results)
    failures = []
    waiting = [task for task in by_id.values() if task.id not in results]
    with closing(_run_on_ray(driver, waiting, shared)) as outcomes:
        for task, (result, files_read, fault, path) in outcomes:
            traceback = storage.task_traceback(study, task.id)
            if fault is None:
                kernels.append(path)
                origin = driver.origin | {KERNELS_TAG: path}
                storage.task_result(study, task.id).write(
                    key=task.key, result=result, origin=origin, files=files_read
                )
                traceback.delete()
                results[task.id] = result
            else:
                traceback.write(fault.traceback.encode(errors="replace"))
                failure = Failure(task.name, title, 0, task.id, fault.summary, str(traceback))
                failures.append(failure)
            driver.reporter.count(title, len(results) + len(failures), len(by_id))
    driver.note_task_kernels(kernels)
    return CachedResults([results.get(task.id) for task in tasks], failures, reused)


def _stored_results(
    driver: Driver, title: str, task_ids: Sequence[str]
) -> tuple[dict[str, Any], list[str]]:
    """Read the reusable results and their kernels, and tell the user of changed files and code."""
    results = {}
    origins = []
    for task_id in task_ids:
        document = driver.storage.task_result(driver.run_config.name, task_id)
        stored = document.read("result", origin={}, files={})
        if stored is None:
            continue
        changed = list(changed_files(stored["files"]))
        driver.note(changed_file_notes(changed))
        if not changed:
            results[task_id] = stored["result"]
            origins.append(stored["origin"])
    driver.note(other_code_notes(title, origins, "add --rerun"))
    return results, [origin.get(KERNELS_TAG, TORCH) for origin in origins]


def _run_on_ray(
    driver: Driver, tasks: list[CachedTask], shared: _SharedInputs
) -> Generator[tuple[CachedTask, _Outcome], None, None]:
    """Yield each task as it ends. Closing the generator cancels those that are under way."""
    if not tasks:
        return
    plugins = {task.id: plugins_to_send(task.plugins) for task in tasks}
    inputs = shared(tasks)
    _ = driver.backend  # This connects to Ray.
    inputs = [ray.put(value) for value in inputs]
    attempt = ray.remote(_attempt)
    limit = driver.run_config.resources.max_concurrent or _MAX_SUBMITTED
    queue = deque(tasks)
    running: dict[Any, CachedTask] = {}
    try:
        while queue or running:
            while queue and len(running) < limit:
                task = queue.popleft()
                running[attempt.remote(plugins[task.id], task.work, *inputs)] = task
            (ready,), _ = ray.wait(list(running))
            task = running.pop(ready)
            outcome = _outcome(ready)
            # `shared` may have run the plug-ins in this process, where they read files too.
            outcome.files_read.update(plugins[task.id].files_read())
            yield task, outcome
    finally:
        for future in running:
            ray.cancel(future)


def _attempt(plugins: SentPlugins, work: Callable[..., Any], *inputs: object) -> _Outcome:
    """Run a task on a worker.

    `plugins` comes first, so that the other arguments are unpickled with its version of the code.
    """
    try:
        plugins.install()
        with one_thread():
            result = work(*inputs)
        return _Outcome(result, plugins.files_read(), None, path_name())
    except Exception as error:  # noqa: BLE001 - a user's method can raise anything.
        summary = str(error) if isinstance(error, InputError) else with_source_line(error)
        return _Outcome(None, {}, replace(Fault.of(error), summary=summary))


def _outcome(ready: Any) -> _Outcome:
    try:
        outcome: _Outcome = ray.get(ready)
    except RayError as error:  # Ray has already tried again on another worker.
        return _Outcome(None, {}, Fault.of(error))
    return outcome
