"""The inputs of the fidelity report: the fit's report, and sessions played in the env."""

from dataclasses import dataclass
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.seeding import generator
from kuaisim.envs.users import CohortSettings
from kuaisim.evaluation.evaluate import evaluate
from kuaisim.simulator.simulator import Simulator

_USERS, _SESSIONS = 512, 8192


@dataclass(frozen=True)
class Evidence:
    simulator: Simulator
    report: dict[str, Any]
    logged_lengths: "pd.Series[int] | None"
    """How many sessions have each number of items. It is None for a log without timestamps."""
    simulated_lengths: "pd.Series[int]"
    depths: pd.DataFrame | None = None
    """By number of requests, the shares of the `held-out` sessions and of the `simulated` ones
    under the fitted leave rule."""

    @classmethod
    def of(cls, simulator: Simulator) -> Self:
        if not (report := simulator.fit_report):
            raise InputError(f"{simulator.name} was not fitted. Give one from `kuaisim fit`.")
        items, rng = simulator.histories.items, generator(0, "fidelity")
        size = min(CohortSettings().slate_size, simulator.n_items)

        def logged_items(observation: Tensor) -> Tensor:
            return items[torch.randint(len(items), (len(observation), size), generator=rng)]

        played = evaluate(logged_items, simulator, "session", users=_USERS, slate_size=size)
        lengths, depths = report.get("session_lengths"), None
        logged = pd.Series(lengths["sessions"], lengths["rows"]) if lengths else None
        if (leaving := report.get("leaving")) and (held_out := leaving["held_out"])["sessions"]:
            settings: dict[str, Any] = {"users": _SESSIONS, "slate_size": size, "leave": "fitted"}
            fitted = evaluate(logged_items, simulator, "session", **settings).per_user["requests"]
            counts = pd.Series(held_out["sessions"], held_out["requests"])
            depths = pd.DataFrame({"held-out": counts, "simulated": fitted.value_counts()})
            depths = depths.fillna(0).sort_index() / depths.sum()
        simulated = played.per_user["items"].value_counts().sort_index()
        return cls(simulator, report, logged, simulated, depths)

    @property
    def depth_distance(self) -> float | None:
        """The total variation between the held-out and the simulated numbers of requests."""
        return (
            None if self.depths is None else float(self.depths.diff(axis=1).abs().sum().sum() / 2)
        )

    @property
    def primary(self) -> str:
        return self.simulator.catalogue.behaviours.primary


def mean_length(sessions: "pd.Series[int]") -> float:
    return float(sessions.to_numpy() @ sessions.index.to_numpy() / sessions.sum())
