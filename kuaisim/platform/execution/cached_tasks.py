"""A study's pieces of work, as Ray tasks. Only those that storage lacks are done."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayError

from kuaisim.core.errors import Fault, InputError, with_place
from kuaisim.core.seeding import digest, one_thread
from kuaisim.platform.execution.driver import Driver, Failure
from kuaisim.platform.execution.reuse import other_code_notes

_WAITING = 200
"""The most tasks that are under way or queued, unless `max_concurrent` is lower."""


@dataclass(frozen=True)
class CachedTask:
    name: str
    key: Mapping[str, Any]
    """All that decides its result."""
    work: Callable[..., Any]
    """Given the shared inputs, gives a JSON value. It is pickled, so keep it small."""

    @property
    def id(self) -> str:
        return digest(self.key)[:16]


@dataclass
class CachedResults:
    results: list[Any] = field(default_factory=list)
    """In the order of the cells, with None for one that failed."""
    failures: list[Failure] = field(default_factory=list)
    reused: int = 0


def run_cached(
    driver: Driver,
    title: str,
    cells: Sequence[CachedTask],
    rerun: bool,
    shared: Callable[[list[CachedTask]], Sequence[object]] = lambda waiting: (),
) -> CachedResults:
    """`shared` gives the inputs of the cells that are still to do. They go to each node once."""
    files = {cell.id: driver.storage.cell(driver.run_config.name, cell.id) for cell in cells}
    if rerun:
        for document in files.values():
            document.file.delete()
    stored = {key: old for key, it in files.items() if (old := it.read("result", origin={}))}
    driver.note(other_code_notes(title, [it["origin"] for it in stored.values()], "add --rerun"))
    found = {key: cell["result"] for key, cell in stored.items()}
    done = CachedResults(reused=len(found))
    if queue := [*{cell.id: cell for cell in cells if cell.id not in found}.values()][::-1]:
        inputs = shared(queue)
        _ = driver.backend  # This connects to Ray.
        inputs, task = [ray.put(value) for value in inputs], ray.remote(_attempt)
        running: dict[Any, CachedTask] = {}
        try:
            while queue or running:
                while queue and len(running) < (
                    driver.run_config.resources.max_concurrent or _WAITING
                ):
                    cell = queue.pop()
                    running[task.remote(cell.work, *inputs)] = cell
                (ready,), _ = ray.wait(list(running))
                cell, (result, fault) = running.pop(ready), _outcome(ready)
                traceback = driver.storage.task_traceback(driver.run_config.name, cell.id)
                if fault is None:
                    files[cell.id].write(key=cell.key, result=result, origin=driver.origin)
                    traceback.delete()
                    found[cell.id] = result
                else:
                    traceback.write(fault.traceback.encode(errors="replace"))
                    done.failures.append(
                        Failure(cell.name, title, 0, cell.id, fault.summary, str(traceback))
                    )
                driver.reporter.count(title, len(found) + len(done.failures), len(files))
        finally:
            for reference in running:
                ray.cancel(reference)
    done.results = [found.get(cell.id) for cell in cells]
    return done


def _attempt(work: Callable[..., Any], *inputs: object) -> tuple[Any, Fault | None]:
    try:
        with one_thread():
            return work(*inputs), None
    except InputError as error:
        return None, replace(Fault.of(error), summary=str(error))
    except Exception as error:  # noqa: BLE001 - a user's method can raise anything.
        return None, replace(Fault.of(error), summary=with_place(error))


def _outcome(ready: Any) -> tuple[Any, Fault | None]:
    try:
        outcome: tuple[Any, Fault | None] = ray.get(ready)
    except RayError as error:  # Ray has already tried again on another worker.
        return None, Fault.of(error)
    return outcome
