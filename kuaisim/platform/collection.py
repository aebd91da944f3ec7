"""The public `kuaisim.collect`. Its files are independent, so Ray can write many at once."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from warnings import warn

import numpy as np
from pydantic import Field

from kuaisim.algorithms.training.collected import check_free, write_collected
from kuaisim.core.devices import CPU
from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.core.native.library import joined, mixed_notes, path_name
from kuaisim.core.paths import Location, PathLike
from kuaisim.core.plugins.sources import SentPlugins, plugins_to_send
from kuaisim.core.plugins.user_modules import pinned
from kuaisim.core.seeding import derive_seed
from kuaisim.core.settings import Seed, Settings
from kuaisim.envs.registry import task_named
from kuaisim.evaluation.evaluate import resolve_all
from kuaisim.evaluation.off_policy.collected_log import LoggingRun
from kuaisim.evaluation.off_policy.distributions import Randomness
from kuaisim.policies.resolve import PolicyLike
from kuaisim.simulator.simulator import SimulatorLike, as_simulator

EPISODES, EPSILON = 10_000, 0.1
_FILE_EPISODES = 2048
_RAY_PAYS_SECONDS = 60
"""Starting Ray and its workers takes about a quarter of this."""


class _Options(Settings):
    episodes: int = Field(ge=2, le=100_000_000)
    seed: Seed
    workers: int | None = Field(ge=1, le=10_000)


@dataclass(frozen=True)
class Collection:
    """What `collect` wrote."""

    path: str
    """The folder or URI of the Parquet files."""
    rows: int
    """The number of items shown, each of which is a row."""
    episodes: int
    """The number of episodes played."""
    requests: int
    """The number of slates shown."""
    mean_return: float
    """The mean total of the task's reward in an episode."""
    epsilon: float
    """The probability with which a slot held a uniformly drawn item."""
    temperature: float | None
    """The temperature of the softmax, if one was given."""
    notes: list[str]
    """Warnings about the env and the policy."""
    kernels: str
    """Which kernels played the episodes, such as `native-avx2`. Several are joined by `+`."""


class _File(NamedTuple):
    content: bytes
    rows: int
    requests: int
    reward: float
    outcomes: list[str]
    kernels: str


@pinned()
def collect(
    policy: PolicyLike,
    simulator: SimulatorLike,
    task: str,
    out: PathLike,
    *,
    episodes: int = EPISODES,
    epsilon: float | None = None,
    temperature: float | None = None,
    independent: bool = False,
    seed: int = 0,
    workers: int | None = None,
    **settings: Any,
) -> Collection:
    """Play a stochastic form of a policy, and write each item shown with its exact propensity.

    Args:
        policy: Anything that `evaluate` takes.
        simulator: A simulator or its folder.
        task: `listwise`, `session` or `retention`.
        out: A new folder or URI, which `pandas.read_parquet` can then read.
        episodes: How many episodes to play.
        epsilon: The probability that a slot holds a uniformly drawn item. The default is 0.1, or 0
            with a temperature, and for `random` and `logging_policy`, which draw by themselves.
        temperature: Draw the slots from a softmax of the policy's standardised scores.
        independent: Draw the slots independently, as `iips` and `pseudo_inverse` need.
        seed: The seed of the users and of the draws.
        workers: How many Ray tasks play at once. By default, Ray is used if it saves time.
        **settings: The env's settings.

    Returns:
        The folder's path, and how much it holds.

    Example:
        ```python
        written = kuaisim.collect("best_rate", "sims/kuairand", "session", "logs/a", episodes=500)
        print(written.rows, written.mean_return)
        ```
    """
    task_named(task)
    options = _Options.parse({"episodes": episodes, "seed": seed, "workers": workers})
    episodes, seed = options.episodes, options.seed
    folder = Location.of(out)
    check_free(folder)
    loaded = as_simulator(simulator).to(CPU)
    (resolved,), settings = resolve_all([policy], loaded, task, settings)
    run = LoggingRun(resolved, loaded, task, settings, Randomness())
    _, conditions, notes = run.built_env(2, 0)
    is_stochastic = bool(temperature) or resolved.draws
    if epsilon is None:
        epsilon = 0.0 if is_stochastic else EPSILON
    given = {"epsilon": epsilon, "temperature": temperature, "independent": independent}
    run = replace(run, randomness=Randomness.parse(given))
    deterministic = not (epsilon or is_stochastic)
    if deterministic:
        notes.append("Every propensity is 1, so this data cannot value any other policy.")
    for note in notes:
        warn(note, ResultWarning, stacklevel=3)  # This skips the decorator.

    count = -(-episodes // _FILE_EPISODES)
    starts = np.linspace(0, episodes, count + 1).round().astype(int).tolist()
    jobs = [(starts[n], starts[n + 1] - starts[n], derive_seed(seed, n)) for n in range(count)]
    name = os.fspath(policy) if isinstance(policy, str | os.PathLike) else type(policy).__name__
    about = {"policy": name, "task": task, "env": conditions["env"], "episodes": episodes}
    about |= {"seed": seed, **run.randomness.model_dump(), "deterministic": deterministic}
    named = [value for key, value in conditions["env"].items() if key != "candidates"]
    totals = np.zeros(3)
    kernels: list[str] = []

    def contents() -> Iterator[bytes]:
        for file in _files(run, jobs, options.workers, named):
            totals[:] += file.rows, file.requests, file.reward
            about["outcomes"] = file.outcomes
            kernels.append(file.kernels)
            yield file.content

    write_collected(folder, loaded, about, contents())
    for note in [*resolved.notes(), *mixed_notes("files", kernels)]:
        notes.append(note)
        warn(note, ResultWarning, stacklevel=3)
    rows, requests, mean = int(totals[0]), int(totals[1]), totals[2] / episodes
    return Collection(
        str(folder), rows, episodes, requests, mean, epsilon, temperature, notes, joined(kernels)
    )


def _play(run: LoggingRun, first_episode: int, episodes: int, seed: int) -> _File:
    frame = run.play(episodes, seed)
    frame["episode"] += first_episode
    rewards = frame["reward"][frame["position"] == 0]
    content = frame.to_parquet(index=False, compression="zstd")
    return _File(
        content, len(frame), len(rewards), float(rewards.sum()), run.outcomes(frame), path_name()
    )


def _files(
    run: LoggingRun, jobs: Sequence[tuple[int, int, int]], workers: int | None, named: object
) -> Iterator[_File]:
    """Yield the files in order. The first is played here, which shows how long the rest take.

    `named` holds the env's settings, which name any plug-ins that the workers need.
    """
    start = time.monotonic()
    yield _play(run, *jobs[0])
    is_long = (time.monotonic() - start) * (len(jobs) - 1) > _RAY_PAYS_SECONDS
    if workers == 1 or len(jobs) == 1 or not (workers or is_long):
        yield from (_play(run, *job) for job in jobs[1:])
        return
    import ray  # Importing Ray is slow.

    from kuaisim.platform.cluster.connect import connected

    plugins = plugins_to_send([named, run.policy.plugins()])
    with connected():
        try:
            shared = ray.put(run)
        except TypeError as error:
            raise InputError(
                f"{run.policy.name} holds something that cannot be sent to a worker "
                f"({error.__cause__}). Give workers=1."
            ) from None
        pending = deque[Any]()
        task: Callable[..., Any] = ray.remote(_play_remotely).remote
        try:
            for job in jobs[1:]:
                pending.append(task(plugins, shared, *job))
                if len(pending) >= (workers or 2 * ray.cluster_resources().get("CPU", 1)):
                    yield ray.get(pending.popleft())
            while pending:
                yield ray.get(pending.popleft())
        except ray.exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, InputError) else error from None
        finally:
            for future in pending:
                ray.cancel(future)


def _play_remotely(plugins: SentPlugins, run: LoggingRun, *job: int) -> _File:
    plugins.install()
    return _play(run, *job)
