"""The inputs of the fidelity report: the fit's report, and sessions played in the env."""

from dataclasses import dataclass
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.seeding import generator
from kuaisim.envs.dynamics.users import CohortSettings
from kuaisim.evaluation.evaluate import evaluate
from kuaisim.simulator.simulator import Simulator

_USERS = 512


@dataclass(frozen=True)
class Evidence:
    simulator: Simulator
    report: dict[str, Any]
    logged_lengths: "pd.Series[int] | None"
    """How many sessions have each number of items. It is None for a log without timestamps."""
    simulated_lengths: "pd.Series[int]"

    @classmethod
    def of(cls, simulator: Simulator) -> Self:
        if not (report := simulator.fit_report):
            raise InputError(f"{simulator.name} was not fitted. Give one from `kuaisim fit`.")
        items, rng = simulator.histories.items, generator(0, "fidelity")
        size = min(CohortSettings().slate_size, simulator.n_items)

        def logged_items(observation: Tensor) -> Tensor:
            return items[torch.randint(len(items), (len(observation), size), generator=rng)]

        played = evaluate(logged_items, simulator, "session", users=_USERS, slate_size=size)
        lengths = report["session_lengths"]
        logged = pd.Series(lengths["sessions"], lengths["rows"]) if lengths else None
        return cls(simulator, report, logged, played.per_user["items"].value_counts().sort_index())

    @property
    def primary(self) -> str:
        return self.simulator.catalogue.behaviours.primary


def mean_length(sessions: "pd.Series[int]") -> float:
    return float(sessions.to_numpy() @ sessions.index.to_numpy() / sessions.sum())
