"""Running a study's tasks on Ray. A task whose result is already in storage is skipped."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from kuaisim.core.errors import Fault, InputError, with_source_line
from kuaisim.core.plugins.data_files import changed_files
from kuaisim.core.plugins.sources import SentPlugins, plugins_to_send
from kuaisim.core.seeding import digest, one_thread
from kuaisim.platform.execution.driver import Driver, Failure
from kuaisim.platform.execution.reuse import changed_file_notes, other_code_notes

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


def run_cached(
    driver: Driver,
    title: str,
    tasks: Sequence[CachedTask],
    rerun: bool,
    shared: Callable[[list[CachedTask]], Sequence[object]] = lambda waiting: (),
) -> CachedResults:
    """`shared` returns the inputs of the unfinished tasks. They are sent to each node once."""
    files = {task.id: driver.storage.task_result(driver.run_config.name, task.id) for task in tasks}
    if rerun:
        for document in files.values():
            document.file.delete()
    stored = {}
    for key, document in files.items():
        old = document.read("result", origin={}, files={})
        changed = list(changed_files(old["files"])) if old else []
        driver.note(changed_file_notes(changed))
        if old and not changed:
            stored[key] = old
    driver.note(other_code_notes(title, [it["origin"] for it in stored.values()], "add --rerun"))
    found = {key: old["result"] for key, old in stored.items()}
    done = CachedResults(reused=len(found))
    if queue := [*{task.id: task for task in tasks if task.id not in found}.values()][::-1]:
        plugins = {task.id: plugins_to_send(task.plugins) for task in queue}
        inputs = shared(queue)
        _ = driver.backend  # This connects to Ray.
        inputs, attempt = [ray.put(value) for value in inputs], ray.remote(_attempt)
        running: dict[Any, CachedTask] = {}
        limit = driver.run_config.resources.max_concurrent or _MAX_SUBMITTED
        try:
            while queue or running:
                while queue and len(running) < limit:
                    task = queue.pop()
                    running[attempt.remote(plugins[task.id], task.work, *inputs)] = task
                (ready,), _ = ray.wait(list(running))
                task, (result, read, fault) = running.pop(ready), _outcome(ready)
                traceback = driver.storage.task_traceback(driver.run_config.name, task.id)
                if fault is None:
                    read |= plugins[task.id].files_read()  # `shared` may have run the plug-ins.
                    files[task.id].write(
                        key=task.key, result=result, origin=driver.origin, files=read
                    )
                    traceback.delete()
                    found[task.id] = result
                else:
                    traceback.write(fault.traceback.encode(errors="replace"))
                    done.failures.append(
                        Failure(task.name, title, 0, task.id, fault.summary, str(traceback))
                    )
                driver.reporter.count(title, len(found) + len(done.failures), len(files))
        finally:
            for future in running:
                ray.cancel(future)
    done.results = [found.get(task.id) for task in tasks]
    return done


class _Outcome(NamedTuple):
    result: Any
    files_read: dict[str, str]
    fault: Fault | None


def _attempt(plugins: SentPlugins, work: Callable[..., Any], *inputs: object) -> _Outcome:
    """`plugins` is the first argument, so that the others are unpickled with its version."""
    try:
        plugins.install()
        with one_thread():
            result = work(*inputs)
        return _Outcome(result, plugins.files_read(), None)
    except Exception as error:  # noqa: BLE001 - a user's method can raise anything.
        summary = str(error) if isinstance(error, InputError) else with_source_line(error)
        return _Outcome(None, {}, replace(Fault.of(error), summary=summary))


def _outcome(ready: Any) -> _Outcome:
    try:
        outcome: _Outcome = ray.get(ready)
    except RayError as error:  # Ray has already tried again on another worker.
        return _Outcome(None, {}, Fault.of(error))
    return outcome
