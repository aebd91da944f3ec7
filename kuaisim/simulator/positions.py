"""The effect of an item's position in its list. The response model fits it as a context."""

from typing import Any

import torch

from kuaisim.data.contexts import Contexts
from kuaisim.simulator.models.base import FittedModel
from kuaisim.simulator.models.joint_behaviours import JointBehaviours


def position_effects(
    model: FittedModel, contexts: Contexts, names: tuple[str, ...]
) -> dict[str, Any] | None:
    """List the positions in order, and what each adds to the logits of the commonest context."""
    values = contexts.values.get("position", [])
    is_numbered = len(values) > 1 and all(it.removeprefix("-").isdecimal() for it in values)
    if not (is_numbered and isinstance(model.link, JointBehaviours)):
        return None
    positions = sorted(map(int, values))
    codes = torch.stack([contexts.codes_of({"position": it}) for it in sorted(values, key=int)])
    shifts = model.context_scores(codes) * model.link.scale
    return {"positions": positions, "shifts": dict(zip(names, shifts.T.tolist(), strict=True))}
