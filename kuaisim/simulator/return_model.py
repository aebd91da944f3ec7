"""The return model: after a session, the hazard of coming back on each of the next ten days."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from kuaisim.core.errors import InputError
from kuaisim.core.host_waits import may_wait
from kuaisim.simulator.catalogue import Catalogue

HORIZON = 10
CHURN = HORIZON + 1
"""The return day of a user who is not back within the horizon."""

ACTIVITY = 3
"""A user's activity is three numbers: the count of their past gaps, their sum and the last gap."""


class ReturnModel(nn.Module):
    """A discrete-time logistic hazard model of the user's profile and past gaps.

    Each feature's effect over the days is a level, an extra term for day 1 and a slope in log(day).
    So the late days, on which few sessions are at risk, share one smooth tail.
    """

    user_codes: Tensor
    days: Tensor
    logged_activity: Tensor

    def __init__(self, catalogue: Catalogue) -> None:
        super().__init__()
        self.profile = nn.Parameter(torch.zeros(len(catalogue.user_attributes.names) + 1, 1))
        self.effects = nn.Parameter(torch.zeros(4, 3))
        days = torch.arange(1.0, HORIZON + 1)
        shapes = torch.stack([torch.ones(HORIZON), (days == 1).float(), days.log()])
        self.register_buffer("days", shapes, persistent=False)
        self.register_buffer("user_codes", catalogue.user_attributes.codes, persistent=False)
        # This is each user's activity at the end of the log.
        self.register_buffer("logged_activity", torch.zeros(catalogue.n_users, ACTIVITY))

    def forward(self, users: Tensor, activity: Tensor) -> Tensor:
        """(B,) users and their (B, ACTIVITY) -> (B, HORIZON) logits of the hazards."""
        gaps, days, last = activity.unbind(1)
        rate = (gaps + 1) / (days + 2)
        features = [torch.ones_like(gaps), rate.logit(), last.clamp_min(1).log(), 1 / (1 + gaps)]
        profile = embedding_bag(self.user_codes[users], self.profile, mode="sum", padding_idx=0)
        return torch.stack(features, 1) @ self.effects @ self.days + profile


def draw_day(hazards: Tensor, luck: Tensor | None = None, *, noise: Tensor | None = None) -> Tensor:
    """Draw return days from daily hazards.

    One number decides the day, so with the same noise, higher hazards never give a later day.

    Args:
        hazards: (B, 10) the probability of returning on each day, given no earlier return.
        luck: An older name for `noise`. A second positional argument is the noise.
        noise: (B,) uniform random numbers.

    Returns:
        (B,) days from 1 to 11, where 11 is churn.

    Example:
        ```python
        from kuaisim.extend import draw_day

        days = draw_day(torch.full((2, 10), 0.5), noise=torch.tensor([0.9, 0.2]))
        assert days.tolist() == [1, 3]
        ```
    """
    if (noise := luck if noise is None else noise) is None:
        raise TypeError("draw_day needs `noise`, a uniform number for each user")
    if may_wait() and hazards.isnan().any():
        raise InputError("draw_day got a hazard of NaN. Look for a division of 0 by 0.")
    still_away = (1 - hazards).cumprod(1)
    return 1 + (still_away >= noise[:, None]).sum(1)


def after_gap(activity: Tensor, days: Tensor) -> Tensor:
    return torch.stack([activity[:, 0] + 1, activity[:, 1] + days, days.float()], 1)


def unobserved_days_notes(report: Mapping[str, Any] | None) -> list[str]:
    """Warn if the fit's `report` on returns says that some days' hazards had no data."""
    if (days := (report or {}).get("observed_days", HORIZON)) >= HORIZON:
        return []
    return [
        f"The log shows nobody who could have returned on day {days + 1} after a session, or "
        "later. Those days' hazards, and so churn, are extrapolated and not fitted."
    ]
