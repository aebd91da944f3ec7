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
from kuaisim.policies.base import Policy, Situation
from kuaisim.simulator.report import FitReport
from kuaisim.simulator.simulator import Simulator

_USERS = 512
_USERS_FOR_DEPTHS = 8192
"""A whole distribution of session depths needs more users than a mean length does."""


class _LoggedItems(Policy):
    """Shows items as often as the log did, whether or not the user has seen them."""

    def __init__(self, simulator: Simulator) -> None:
        super().__init__("logged items", simulator.catalogue)
        self._items, self._generator = simulator.histories.items, generator(0, "fidelity")

    def slates(self, situation: Situation) -> Tensor:
        shape = len(situation.batch), situation.slate_size
        rows = torch.randint(len(self._items), shape, generator=self._generator)
        return self._items[rows[situation.asked]]


@dataclass(frozen=True)
class Evidence:
    simulator: Simulator
    report: FitReport
    simulated_lengths: "pd.Series[int]"
    """How many sessions have each number of items, when the items are drawn from the log."""
    depths: pd.DataFrame | None
    """By number of requests, the shares of the `held-out` sessions and of the `simulated` ones
    under the fitted leave rule."""

    @classmethod
    def of(cls, simulator: Simulator) -> Self:
        if simulator.report is None:
            raise InputError(f"{simulator.name} was not fitted. Give one from `kuaisim fit`.")
        logged_items = _LoggedItems(simulator)
        size = min(CohortSettings().slate_size, simulator.n_items)

        def play(**settings: Any) -> pd.DataFrame:
            result = evaluate(logged_items, simulator, "session", slate_size=size, **settings)
            return result.per_user

        lengths = play(users=_USERS)["items"].value_counts().sort_index()
        depths = None
        if simulator.leave_model is not None and simulator.leave_model.held_out.sessions:
            held_out = simulator.leave_model.held_out
            simulated = play(users=_USERS_FOR_DEPTHS, leave="fitted")["requests"].value_counts()
            logged = pd.Series(held_out.sessions, held_out.requests)
            counts = pd.DataFrame({"held-out": logged, "simulated": simulated})
            depths = counts.fillna(0).sort_index() / counts.sum()
        return cls(simulator, simulator.report, lengths, depths)

    @property
    def logged_lengths(self) -> "pd.Series[int] | None":
        """How many logged sessions have each number of items, if the log has sessions."""
        responses = self.report.responses
        if responses is None or responses.session_lengths is None:
            return None
        return pd.Series(responses.session_lengths.sessions, responses.session_lengths.rows)

    @property
    def depth_distance(self) -> float | None:
        """The total variation between the held-out and the simulated numbers of requests."""
        if self.depths is None:
            return None
        return float((self.depths["simulated"] - self.depths["held-out"]).abs().sum() / 2)

    @property
    def primary(self) -> str:
        return self.simulator.catalogue.behaviours.primary


def mean_length(sessions: "pd.Series[int]") -> float:
    return float(sessions.to_numpy() @ sessions.index.to_numpy() / sessions.sum())
