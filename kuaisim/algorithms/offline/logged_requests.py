"""Requests that have already happened, as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import pandas as pd
import torch
from torch import Tensor

from kuaisim.data.history import Histories
from kuaisim.envs.observation import (
    GAP,
    REQUEST,
    SESSION,
    WIDTH,
    append,
    observations_before,
)
from kuaisim.simulator.simulator import Simulator

_LOGGED_EPISODE = 10
"""A user's logged rows are cut into episodes of this many slates' worth."""


@dataclass(frozen=True)
class LoggedRequests:
    """R requests of whole episodes, each in order. Fields mean what they do in `Step`."""

    observation: Tensor
    final_observation: Tensor
    slate: Tensor
    feedback: Tensor
    amounts: Tensor
    terminated: Tensor
    truncated: Tensor
    session_end: Tensor
    return_day: Tensor
    reward: Tensor | None = None
    """This and the (R, K) `propensities` are None for a real log's rows."""
    propensities: Tensor | None = None

    def __len__(self) -> int:
        return len(self.slate)

    @property
    def first(self) -> Tensor:
        """(R,) true where an episode begins."""
        return (self.terminated | self.truncated).roll(1)

    @property
    def episodes(self) -> Tensor:
        """(R,) the number of each request's episode, from 0."""
        return self.first.cumsum(0) - 1

    def select(self, rows: Tensor | slice) -> Self:
        return type(self)(**{name: it[rows] for name, it in vars(self).items() if it is not None})

    @classmethod
    def of_frame(cls, frame: pd.DataFrame, outcomes: Sequence[str], simulator: Simulator) -> Self:
        """Read what `collect` writes. `outcomes` names the behaviours' and the amounts' columns."""
        size, catalogue = int(frame["position"].max()) + 1, simulator.catalogue
        heads = frame.iloc[::size]
        names = ("terminated", "truncated", "session_end", "return_day", "reward")
        of_request = {name: torch.tensor(heads[name].to_numpy()) for name in names}
        codes, items = pd.factorize(frame["item_id"])
        slate = catalogue.item_indices(items)[torch.tensor(codes)].view(-1, size)
        values = torch.tensor(frame[list(outcomes)].to_numpy("float32")).view(*slate.shape, -1)
        feedback, amounts = values.tensor_split([len(catalogue.behaviours)], 2)

        steps, histories = torch.tensor(heads["request"].to_numpy()), simulator.histories
        users = catalogue.user_indices(heads["user_id"].iloc[(steps == 0).numpy()])
        before, after = torch.zeros(2, len(slate), WIDTH, dtype=torch.int32)
        before[steps == 0] = observations_before(histories, users, histories.lengths[users])
        returns = (of_request["return_day"] > 0) & ~of_request["terminated"]
        for step in range(int(steps.max()) + 1):
            rows = (steps == step).nonzero()[:, 0]
            if step:
                before[rows] = after[rows - 1]
            new, back = append(before[rows], slate[rows], feedback[rows]), returns[rows]
            new[:, REQUEST] = (new[:, REQUEST] + 1) * ~back
            new[:, SESSION] += back
            new[:, GAP] = of_request["return_day"][rows].where(back, new[:, GAP])
            after[rows] = new
        propensities = torch.tensor(frame["propensity"].to_numpy()).view(-1, size)
        return cls(before, after, slate, feedback, amounts, **of_request, propensities=propensities)

    @classmethod
    def of_log(
        cls, histories: Histories, past_lengths: Tensor, rows: Tensor, slate_size: int
    ) -> Self:
        """Treat each of these rows as a request of one item. They are all of some users' rows.

        A log does not show that a user left for good, so its episodes end by truncation.
        An observation has only the rows that `past_lengths` counts, and so none of the same time.
        """
        users, positions = histories.users[rows], histories.positions[rows]
        slate, feedback = histories.items[rows, None], histories.feedback[rows, None].float()
        before = observations_before(histories, users, past_lengths[rows])
        after, within = append(before, slate, feedback), positions % (_LOGGED_EPISODE * slate_size)
        before[:, REQUEST], after[:, REQUEST] = within // slate_size, (within + 1) // slate_size
        last = (within.roll(-1) == 0) | (users.roll(-1) != users)
        amounts = feedback[..., :0] if histories.amounts is None else histories.amounts[rows, None]
        never = torch.zeros_like(last)
        return cls(before, after, slate, feedback, amounts.float(), never, last, last, never.long())
