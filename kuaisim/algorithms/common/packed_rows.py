"""Packs a replay buffer's rows, without loss, to about two fifths of their size."""

import torch

from kuaisim.algorithms.common.batch import Columns
from kuaisim.envs.observation import FEEDBACK, ITEMS, append
from kuaisim.simulator.catalogue import Catalogue

_COUNTERS = slice(ITEMS.start)


class RowPacking:
    """Uses the narrowest integers, and leaves out the next history, which follows from the rest."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._behaviours = len(catalogue.behaviours)
        self._item_type = torch.int16 if catalogue.n_items <= 2**15 else torch.int32
        self._code_type = torch.uint8 if self._behaviours <= 8 else torch.int32

    def pack(self, columns: Columns) -> Columns:
        packed = dict(columns)
        observation, following = packed.pop("observation"), packed.pop("next_observation")
        return packed | {
            "counters": observation[:, _COUNTERS],
            "next_counters": following[:, _COUNTERS],
            "items": observation[:, ITEMS].to(self._item_type),
            "codes": observation[:, FEEDBACK].to(self._code_type),
            "slate": columns["slate"].to(self._item_type),
        }

    def unpack(self, packed: Columns) -> Columns:
        columns = dict(packed)
        observation = torch.cat([columns.pop(it).int() for it in ("counters", "items", "codes")], 1)
        feedback = columns["feedback"][..., : self._behaviours]
        following = append(observation, columns["slate"], feedback)
        following[:, _COUNTERS] = columns.pop("next_counters")
        slate = columns["slate"].long()
        return columns | {"observation": observation, "next_observation": following, "slate": slate}
