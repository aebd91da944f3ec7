"""The effects of a slot's position and of a repeated item, where the log has shown them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.envs.item_lists import repeated
from kuaisim.envs.observation import FEEDBACK, HISTORY, ITEMS
from kuaisim.simulator.repeats import KINDS, MIN_ROWS
from kuaisim.simulator.simulator import Simulator


def position_shifts(
    simulator: Simulator, size: int, context: Mapping[str, object] | None
) -> Tensor:
    """Return what each slot adds to the logits, as (K, F). Later slots take the last position's."""
    if not (fitted := simulator.fit_report.get("positions")):
        raise InputError(
            "positions: this simulator's log has no positions. Name `columns.position` in its "
            "description, or for slates say `ordered_lists: true`, and fit again."
        )
    if "position" in (context or {}):
        raise InputError(
            "context: with positions=fitted, each slot has its own position. Remove it."
        )
    shifts = torch.tensor([fitted["shifts"][name] for name in simulator.behaviours]).T
    return shifts[torch.arange(size).clamp_max(len(shifts) - 1)].to(simulator.similarity.device)


class FittedRepeats:
    """Shifts the logits of an item in the visible history, by how its last showing went."""

    def __init__(self, simulator: Simulator) -> None:
        if not (fitted := simulator.fit_report.get("repeats")):
            raise InputError(
                f"repeats: this simulator has no fitted response to a repeated item, which needs "
                f"{MIN_ROWS} logged repeats. Choose ignored or allowed."
            )
        shifts: list[dict[str, float] | None] = [{}, *(fitted[kind]["shifts"] for kind in KINDS)]
        device = simulator.similarity.device
        table = [[(it or {}).get(name, 0.0) for name in simulator.behaviours] for it in shifts]
        self._shifts = torch.tensor(table, device=device)
        self._is_fitted = torch.tensor([it is not None for it in shifts], device=device)
        self._primary = simulator.catalogue.behaviours.primary_index

    def __call__(self, observation: Tensor, slates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, K, F) shifts, and whether each item can get feedback."""
        places = torch.arange(1, HISTORY + 1, device=slates.device)
        last = ((observation[:, None, ITEMS] == slates[..., None]) * places).amax(2)
        responded = observation[:, FEEDBACK].gather(1, (last - 1).clamp_min(0)) >> self._primary & 1
        kinds = (1 + responded.long()) * (last > 0)
        return self._shifts[kinds], self._is_fitted[kinds] & ~repeated(slates)
