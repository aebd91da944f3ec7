"""A batch of experience, and helpers for its columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from kuaisim.core.devices import can_synchronise

Columns = dict[str, Tensor]
"""The fields of a `Batch` in one flat dict, as they are stored and sent."""

EXTRA = "extra/"
"""In `Columns`, the name of each of `Batch.extras` has this prefix."""
ROWS_BACK = "rows_back"
"""This extra says how many rows earlier the first row of a row's group is."""


@dataclass(frozen=True)
class Batch:
    """Holds R user-steps, each of which is one request of one user. `Algorithm.update` gets it.

    Example:
        ```python
        def critic_loss(critic, batch):
            with torch.no_grad():
                target = batch.reward + batch.discount * critic(batch.next_observation)
            return (critic(batch.observation) - target).square().mean()
        ```
    """

    observation: Tensor
    """(R, WIDTH) the observation that was acted on."""
    action: Tensor
    """(R, `problem.action_width`) the action that was taken."""
    slate: Tensor
    """(R, K) the indices of the items that were shown."""
    feedback: Tensor
    """(R, K, F) float zeros and ones."""
    reward: Tensor
    """(R,) the task's reward."""
    immediate_reward: Tensor
    """(R,) the L-reward: the mean of the items' rewards."""
    discount: Tensor
    """(R,) the weight of the next state's value: zero after a termination, not a truncation."""
    next_observation: Tensor
    """(R, WIDTH) the same user's observation after the slate, even if their episode ended."""
    terminated: Tensor
    """(R,) true where the episode has ended by the task's rules."""
    truncated: Tensor
    """(R,) true where the episode was cut off at 100 requests."""
    session_end: Tensor
    """(R,) true where the user has ended a session."""
    return_day: Tensor
    """(R,) days until the next session. It is zero unless a retention task's session just ended."""
    first: Tensor
    """(R,) true where a user's consecutive steps begin. In replay it is always true."""
    extras: dict[str, Tensor]
    """The tensors that `act` returned in `Decision.extras`, with R rows each."""

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def groups(self) -> Tensor:
        """(R,) numbers below R, if `learns_from` is `groups`.

        Rows share a number if they are the same request of one user's rollouts. A row that comes
        after its rollout's episode has ended has a number of its own.
        """
        rows = torch.arange(len(self), device=self.reward.device)
        # Where several learners share a batch, a group may begin in another's rows.
        return (rows - self.extras[ROWS_BACK]).clamp_min(0)

    def sums_ahead(self, values: Tensor, factors: Tensor | float) -> Tensor:
        """Compute `sums[i] = values[i] + factors[i] * sums[i + 1]` along each user's rows.

        With `reward` and `discount`, these are the returns to the end of what the batch holds.
        """
        factors = factors * ~self.first.roll(-1)
        offset = 1
        # Each pass doubles how far ahead a row's sum reaches. Stopping early means reading the
        # factors, which would make a GPU wait, so there every pass is made.
        while factors.any() if can_synchronise() else offset < len(values):
            values = values + factors * values.roll(-offset)
            factors = factors * factors.roll(-offset)
            offset *= 2
        return values

    def advantages(self, values: Tensor, next_values: Tensor, gae_lambda: float) -> Tensor:
        """Return the (R,) generalised advantage estimates (Schulman et al., 2016)."""
        errors = self.reward + self.discount * next_values - values
        return self.sums_ahead(errors, gae_lambda * self.discount)

    @classmethod
    def of(cls, columns: Mapping[str, Tensor]) -> Self:
        fields = {name: rows for name, rows in columns.items() if not name.startswith(EXTRA)}
        extras = {name.removeprefix(EXTRA): columns[name] for name in columns if name not in fields}
        fields["feedback"] = fields["feedback"].float()
        return cls(**fields, extras=extras)


def take(columns: Mapping[str, Tensor], rows: Tensor) -> Columns:
    return {name: column.index_select(0, rows) for name, column in columns.items()}


def concatenate(parts: Sequence[Mapping[str, Tensor]]) -> Columns:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def split(columns: Mapping[str, Tensor], cuts: int | list[int]) -> list[Columns]:
    """Split into `cuts` equal parts, or at the rows that `cuts` lists."""
    pieces = zip(*(column.tensor_split(cuts) for column in columns.values()), strict=True)
    return [dict(zip(columns, piece, strict=True)) for piece in pieces]
