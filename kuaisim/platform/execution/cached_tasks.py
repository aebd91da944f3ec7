"""Running a study's tasks on Ray. A task whose result is already in storage is skipped."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayError

from kuaisim.core.errors import Fault, InputError, with_source_line
from kuaisim.core.seeding import digest, one_thread
from kuaisim.platform.execution.driver import Driver, Failure
from kuaisim.platform.execution.reuse import other_code_notes

_MAX_SUBMITTED = 200
"""The most tasks that are under way or queued, unless `max_concurrent` is set."""


@dataclass(frozen=True)
class CachedTask:
    name: str
    key: Mapping[str, Any]
    """Everything that decides the task's result."""
    work: Callable[..., Any]
    """It takes the shared inputs and returns a JSON value. It is pickled, so keep it small."""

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
    stored = {key: old for key, it in files.items() if (old := it.read("result", origin={}))}
    driver.note(other_code_notes(title, [it["origin"] for it in stored.values()], "add --rerun"))
    found = {key: old["result"] for key, old in stored.items()}
    done = CachedResults(reused=len(found))
    if queue := [*{task.id: task for task in tasks if task.id not in found}.values()][::-1]:
        inputs = shared(queue)
        _ = driver.backend  # This connects to Ray.
        inputs, attempt = [ray.put(value) for value in inputs], ray.remote(_attempt)
        running: dict[Any, CachedTask] = {}
        limit = driver.run_config.resources.max_concurrent or _MAX_SUBMITTED
        try:
            while queue or running:
                while queue and len(running) < limit:
                    task = queue.pop()
                    running[attempt.remote(task.work, *inputs)] = task
                (ready,), _ = ray.wait(list(running))
                task, (result, fault) = running.pop(ready), _outcome(ready)
                traceback = driver.storage.task_traceback(driver.run_config.name, task.id)
                if fault is None:
                    files[task.id].write(key=task.key, result=result, origin=driver.origin)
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


def _attempt(work: Callable[..., Any], *inputs: object) -> tuple[Any, Fault | None]:
    try:
        with one_thread():
            return work(*inputs), None
    except Exception as error:  # noqa: BLE001 - a user's method can raise anything.
        summary = str(error) if isinstance(error, InputError) else with_source_line(error)
        return None, replace(Fault.of(error), summary=summary)


def _outcome(ready: Any) -> tuple[Any, Fault | None]:
    try:
        outcome: tuple[Any, Fault | None] = ray.get(ready)
    except RayError as error:  # Ray has already tried again on another worker.
        return None, Fault.of(error)
    return outcome
