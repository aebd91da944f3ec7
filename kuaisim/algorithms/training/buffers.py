"""Replay and rollout buffers."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch

from kuaisim.algorithms.base import Algorithm
from kuaisim.algorithms.common.batch import Columns, concatenate, split, take
from kuaisim.algorithms.settings import AlgorithmSettings, ReplaySettings
from kuaisim.core.devices import CPU, moved
from kuaisim.core.seeding import generator
from kuaisim.ranking.seen import EARLIER, carried_over
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.observation import FEEDBACK, ITEMS, append

_COUNTERS = slice(ITEMS.start)


class RowPacking:
    """Shrinks rows for the replay buffer.

    It uses the narrowest integers, and leaves out the next history, which follows from the rest.
    """

    def __init__(self, catalogue: Catalogue) -> None:
        self._behaviours = len(catalogue.behaviours)
        self._item_type = torch.int16 if catalogue.n_items <= 2**15 else torch.int32
        self._code_type = torch.uint8 if self._behaviours <= 8 else torch.int32

    def pack(self, columns: Columns) -> Columns:
        packed = dict(columns)
        observation = packed.pop("observation")
        following = packed.pop("next_observation")
        return packed | {
            "counters": observation[:, _COUNTERS],
            "next_counters": following[:, _COUNTERS],
            "items": observation[:, ITEMS].to(self._item_type),
            "codes": observation[:, FEEDBACK].to(self._code_type),
            "earlier": observation[:, EARLIER].to(self._item_type),
            "slate": columns["slate"].to(self._item_type),
        }

    def unpack(self, packed: Columns) -> Columns:
        columns = dict(packed)
        parts = [columns.pop(name).int() for name in ("counters", "items", "codes", "earlier")]
        observation = torch.cat(parts, 1)
        feedback = columns["feedback"][..., : self._behaviours]
        following = append(observation, columns["slate"], feedback)
        following[:, _COUNTERS] = columns.pop("next_counters")
        slate = columns["slate"].long()
        following = carried_over(observation, following, slate.shape[1])
        return columns | {"observation": observation, "next_observation": following, "slate": slate}


class TrainBatch(NamedTuple):
    """Holds a shard of rows for each learner, which cuts it into `updates` equal batches."""

    shards: list[Columns]
    updates: int


class Buffer(ABC):
    @abstractmethod
    def add(self, columns: Columns) -> None: ...

    @abstractmethod
    def is_ready(self) -> bool:
        """Return whether an update has come due."""

    @abstractmethod
    def train_batch(self, learners: int) -> TrainBatch | None:
        """Return the rows for the updates that have come due since the last call, if any have."""

    @abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """Return the state for `restore`. It shares memory, so store it before the next `add`."""

    @abstractmethod
    def restore(self, snapshot: dict[str, Any]) -> None: ...


class ReplayBuffer(Buffer):
    """A ring buffer, sampled uniformly at a fixed ratio of updates to user-steps."""

    def __init__(
        self, settings: ReplaySettings, packing: RowPacking, seed: int, device: torch.device = CPU
    ) -> None:
        self._settings = settings
        self._packing = packing
        self._device = device
        self._generator = generator(seed, "replay", device=device)
        self._ring: Columns = {}
        self._added = 0
        self._updates = 0

    def add(self, columns: Columns) -> None:
        self._store(self._packing.pack(columns))

    def _store(self, columns: Columns) -> None:
        capacity = self._settings.replay_size
        count = len(columns["reward"])
        positions = torch.arange(self._added, self._added + count, device=self._device)
        positions = positions[-capacity:] % capacity
        for name, column in columns.items():
            if name not in self._ring:
                self._ring[name] = column.new_empty(capacity, *column.shape[1:])
            self._ring[name].index_copy_(0, positions, column[-capacity:])
        self._added += count

    def is_ready(self) -> bool:
        return self._due() >= 1

    def _due(self) -> int:
        steps = (self._added - self._settings.warmup) / self._settings.users
        return int(steps * self._settings.updates_per_step) - self._updates

    def train_batch(self, learners: int) -> TrainBatch | None:
        settings = self._settings
        updates = self._due()
        if updates < 1:
            return None
        self._updates += updates
        count = updates * learners * math.ceil(settings.batch_size / learners)
        stored = min(self._added, settings.replay_size)
        rows = torch.randint(stored, (count,), generator=self._generator, device=self._device)
        columns = self._packing.unpack(take(self._ring, rows))
        columns["first"].fill_(True)
        return TrainBatch(split(columns, learners), updates)

    def snapshot(self) -> dict[str, Any]:
        return {
            # These are arrays, since a view of a tensor would be pickled with the whole ring.
            "rows": {
                name: column[: self._added].cpu().numpy() for name, column in self._ring.items()
            },
            "added": self._added,
            "updates": self._updates,
            "generator": self._generator.get_state(),
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._ring = {}
        self._added = 0
        rows = {name: torch.from_numpy(array) for name, array in snapshot["rows"].items()}
        if rows:
            self._store(moved(rows, self._device))  # This writes from position 0, so no row moves.
        self._added = snapshot["added"]
        self._updates = snapshot["updates"]
        self._generator.set_state(snapshot["generator"].cpu())


class RolloutBuffer(Buffer):
    """Serves each row once, in one update, and never separates a user's consecutive rows."""

    def __init__(self, settings: AlgorithmSettings) -> None:
        self._min_rows = settings.batch_size
        self._waiting: list[Columns] = []

    def add(self, columns: Columns) -> None:
        self._waiting.append(columns)

    def is_ready(self) -> bool:
        return sum(len(part["first"]) for part in self._waiting) >= self._min_rows

    def train_batch(self, learners: int) -> TrainBatch | None:
        if not self.is_ready():
            return None
        columns = concatenate(self._waiting)
        cuts = []
        if learners > 1:
            starts = columns["first"].nonzero()[:, 0]
            if len(starts) < learners:
                return None
            cuts = [int(part[0]) for part in starts.tensor_split(learners)[1:]]
        self._waiting = []
        return TrainBatch(split(columns, cuts), updates=1)

    def snapshot(self) -> dict[str, Any]:
        return {"waiting": list(self._waiting)}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._waiting = list(snapshot["waiting"])


def buffer_for(algorithm: Algorithm, seed: int, device: torch.device = CPU) -> Buffer:
    if algorithm.learns_from != "replay":
        return RolloutBuffer(algorithm.settings)
    assert isinstance(algorithm.settings, ReplaySettings)
    return ReplayBuffer(algorithm.settings, RowPacking(algorithm.problem.catalogue), seed, device)
