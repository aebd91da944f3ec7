"""Replay and rollout buffers."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch

from kuaisim.algorithms.base import Algorithm, AlgorithmSettings, ReplaySettings
from kuaisim.algorithms.common.batch import Columns, concatenate, split, take
from kuaisim.core.seeding import generator


class TrainBatch(NamedTuple):
    """Holds a shard of rows for each learner, which cuts it into `updates` equal batches."""

    shards: list[Columns]
    updates: int


class Buffer(ABC):
    @abstractmethod
    def add(self, columns: Columns) -> None: ...

    @abstractmethod
    def train_batch(self, learners: int) -> TrainBatch | None:
        """Return the rows for the updates that have come due since the last call, if any have."""

    @abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """Return the state for `restore`. Later calls of `add` do not change it."""

    @abstractmethod
    def restore(self, snapshot: dict[str, Any]) -> None: ...


class ReplayBuffer(Buffer):
    """A ring buffer, sampled uniformly at a fixed ratio of updates to user-steps."""

    def __init__(self, settings: ReplaySettings, seed: int) -> None:
        self._settings = settings
        self._generator = generator(seed, "replay")
        self._ring: Columns = {}
        self._added = self._updates = 0

    def add(self, columns: Columns) -> None:
        capacity, count = self._settings.replay_size, len(columns["reward"])
        positions = torch.arange(self._added, self._added + count)[-capacity:] % capacity
        for name, column in columns.items():
            if name not in self._ring:
                self._ring[name] = column.new_empty(capacity, *column.shape[1:])
            self._ring[name].index_copy_(0, positions, column[-capacity:])
        self._added += count

    def train_batch(self, learners: int) -> TrainBatch | None:
        settings = self._settings
        steps = (self._added - settings.warmup) / settings.users
        updates = int(steps * settings.updates_per_step) - self._updates
        if updates < 1:
            return None
        self._updates += updates
        count = updates * learners * -(-settings.batch_size // learners)
        stored = min(self._added, settings.replay_size)
        columns = take(self._ring, torch.randint(stored, (count,), generator=self._generator))
        columns["first"].fill_(True)
        return TrainBatch(split(columns, learners), updates)

    def snapshot(self) -> dict[str, Any]:
        return {
            # The filled rows are copied, because a view would be pickled with the whole ring.
            "rows": {name: column[: self._added].clone() for name, column in self._ring.items()},
            "added": self._added,
            "updates": self._updates,
            "generator": self._generator.get_state(),
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._ring, self._added = {}, 0
        if snapshot["rows"]:
            self.add(snapshot["rows"])  # This writes from position 0, so no row moves.
        self._added, self._updates = snapshot["added"], snapshot["updates"]
        self._generator.set_state(snapshot["generator"])


class RolloutBuffer(Buffer):
    """Serves each row once, in one update, and never separates a user's consecutive rows."""

    def __init__(self, settings: AlgorithmSettings) -> None:
        self._min_rows = settings.batch_size
        self._waiting: list[Columns] = []

    def add(self, columns: Columns) -> None:
        self._waiting.append(columns)

    def train_batch(self, learners: int) -> TrainBatch | None:
        if sum(len(part["first"]) for part in self._waiting) < self._min_rows:
            return None
        columns = concatenate(self._waiting)
        starts = columns["first"].nonzero()[:, 0]
        if len(starts) < learners:
            return None
        self._waiting = []
        cuts = [int(part[0]) for part in starts.tensor_split(learners)[1:]]
        return TrainBatch(split(columns, cuts), updates=1)

    def snapshot(self) -> dict[str, Any]:
        return {"waiting": list(self._waiting)}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._waiting = list(snapshot["waiting"])


def buffer_for(kind: type[Algorithm], settings: AlgorithmSettings, seed: int) -> Buffer:
    if kind.learns_from != "replay":
        return RolloutBuffer(settings)
    assert isinstance(settings, ReplaySettings)
    return ReplayBuffer(settings, seed)
