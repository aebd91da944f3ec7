"""A study's pieces of work, as Ray tasks. Only those that storage lacks are done."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError

from kuaisim.determinism import digest, one_thread
from kuaisim.errors import InputError, first_line, with_place
from kuaisim.platform.driver import Driver, Failure

_WAITING = 200
"""The most tasks that are under way or queued, unless `max_concurrent` is lower."""


@dataclass(frozen=True)
class Cell:
    name: str
    key: Mapping[str, Any]
    """All that decides its result."""
    work: Callable[..., Any]
    """Given the shared inputs, gives a JSON value. It is pickled, so keep it small."""

    @property
    def id(self) -> str:
        return digest(self.key)[:16]


@dataclass
class Done:
    results: list[Any] = field(default_factory=list)
    """In the order of the cells, with None for one that failed."""
    failures: list[Failure] = field(default_factory=list)
    reused: int = 0


def compute(
    driver: Driver,
    title: str,
    cells: Sequence[Cell],
    rerun: bool,
    shared: Callable[[list[Cell]], Sequence[object]] = lambda waiting: (),
) -> Done:
    """`shared` gives the inputs of the cells that are still to do. They go to each node once."""
    files = {cell.id: driver.storage.cell(driver.venue.name, cell.id) for cell in cells}
    if rerun:
        for document in files.values():
            document.file.delete()
    found = {key: stored["result"] for key, it in files.items() if (stored := it.read("result"))}
    done = Done(reused=len(found))
    if queue := [*{cell.id: cell for cell in cells if cell.id not in found}.values()][::-1]:
        inputs = shared(queue)
        driver.connect()
        inputs, task = [ray.put(value) for value in inputs], ray.remote(_attempt)
        running: dict[Any, Cell] = {}
        try:
            while queue or running:
                while queue and len(running) < (driver.venue.resources.max_concurrent or _WAITING):
                    cell = queue.pop()
                    running[task.remote(cell.work, *inputs)] = cell
                (ready,), _ = ray.wait(list(running))
                cell, (result, error) = running.pop(ready), _outcome(ready)
                if error is None:
                    files[cell.id].write(key=cell.key, result=result)
                    found[cell.id] = result
                else:
                    done.failures.append(Failure(cell.name, title, 0, cell.id, error))
                driver.watcher.count(title, len(found) + len(done.failures), len(files))
        finally:
            for reference in running:
                ray.cancel(reference)
    done.results = [found.get(cell.id) for cell in cells]
    return done


def _attempt(work: Callable[..., Any], *inputs: object) -> tuple[Any, str | None]:
    try:
        with one_thread():
            return work(*inputs), None
    except InputError as error:
        return None, str(error)
    except Exception as error:  # noqa: BLE001 - a user's method can raise anything.
        return None, with_place(error)


def _outcome(ready: Any) -> tuple[Any, str | None]:
    try:
        outcome: tuple[Any, str | None] = ray.get(ready)
    except RayError as error:  # Ray has already tried again on another worker.
        return None, first_line(error)
    return outcome
