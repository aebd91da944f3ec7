"""The return model: after a session, the hazard of coming back on each of the next ten days."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, embedding_bag

from kuaisim.core.devices import can_synchronise
from kuaisim.core.errors import InputError
from kuaisim.core.seeding import generator
from kuaisim.data.dataset import Dataset
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.report import ReturnReport
from kuaisim.simulator.solvers import minimise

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
    if noise is None:
        noise = luck
    if noise is None:
        raise TypeError("draw_day needs `noise`, a uniform number for each user")
    if can_synchronise() and hazards.isnan().any():
        raise InputError("draw_day got a hazard of NaN. Look for a division of 0 by 0.")
    still_away = (1 - hazards).cumprod(1)
    return 1 + (still_away >= noise[:, None]).sum(1)


def after_gap(activity: Tensor, days: Tensor) -> Tensor:
    return torch.stack([activity[:, 0] + 1, activity[:, 1] + days, days.float()], 1)


def extrapolation_notes(report: ReturnReport | None) -> list[str]:
    """Warn if some days' hazards had no data to be fitted on."""
    days = report.observed_days if report else None
    if days is None or days >= HORIZON:
        return []
    return [
        f"The log shows nobody who could have returned on day {days + 1} after a session, or "
        "later. Those days' hazards, and so churn, are extrapolated and not fitted."
    ]


_PROFILE_PRIOR_STD, _EFFECT_PRIOR_STD = 0.1, 3.0
_MAX_SESSIONS = 1_000_000


@dataclass(frozen=True)
class Sessions:
    """S sessions, sorted by user and then by day."""

    users: Tensor
    activity: Tensor
    """(S, ACTIVITY) the user's activity up to the session, without the gap that follows it."""
    days_left: Tensor
    """(S,) the number of days until the log ends, or has a day with no row for anybody."""
    starts: Tensor
    """(S,) whether the session is its user's first, or their first after such a day."""
    at_risk: Tensor
    """(S, HORIZON) the days on which the log would have shown a first return."""
    returned: Tensor
    """(S, HORIZON) one on the day of the return, if that was seen."""
    l_rewards: Tensor
    """(S,) the mean number of positive behaviours in a row of the session."""

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        table = dataset.visits()
        behaviours = dataset.behaviours
        gaps = table["gap"].clip(upper=CHURN)
        # A gap across empty days is unknown, so it leaves the user's activity as it was.
        user = table["user"]
        previous = gaps.groupby(user).shift()
        before = [
            previous.notna().groupby(user).cumsum(),
            previous.fillna(0).groupby(user).cumsum(),
            previous.groupby(user).ffill().fillna(0),
        ]
        days_left = torch.tensor(table["days_left"].to_numpy())
        gap = torch.tensor(gaps.fillna(CHURN).to_numpy())[:, None]
        days = torch.arange(1, CHURN)

        first_day = dataset.days.min()
        span = dataset.days.max() - first_day + 1
        user_days = dataset.rows.users * span + dataset.days - first_day
        _, session = user_days.unique(return_inverse=True)
        rewards = dataset.rows.feedback.float() @ behaviours.weights(behaviours.positives)
        return cls(
            users=torch.tensor(user.to_numpy()),
            activity=torch.stack([torch.tensor(part.to_numpy()).float() for part in before], 1),
            days_left=days_left,
            starts=torch.tensor(previous.isna().to_numpy()),
            at_risk=((days <= gap) & (days <= days_left[:, None])).float(),
            returned=(days == gap).float(),
            l_rewards=session.bincount(rewards) / session.bincount(),
        )

    def select(self, rows: Tensor) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    def sample(self, seed: int) -> Self:
        """Subsample to a million sessions, which is enough for a few hundred weights."""
        order = torch.randperm(len(self.users), generator=generator(seed, "sessions"))
        return self.select(order[:_MAX_SESSIONS].sort().values)

    def log_likelihood(self, logits: Tensor) -> Tensor:
        """Return the total log-likelihood under (S, HORIZON) logits of the hazards."""
        return -binary_cross_entropy_with_logits(
            logits.expand_as(self.returned), self.returned, self.at_risk, reduction="sum"
        )


def fit_returns(
    dataset: Dataset, catalogue: Catalogue, seed: int
) -> tuple[ReturnModel, ReturnReport]:
    """Fit on 80% of the users. Days are not held out, because the last show only short gaps."""
    sessions = Sessions.of(dataset)
    model = ReturnModel(catalogue)
    held_out = torch.randperm(catalogue.n_users, generator=generator(seed, "returns")) % 5 == 4
    _train(model, sessions.select(~held_out[sessions.users]).sample(seed))
    last = sessions.users.unique_consecutive(return_counts=True)[1].cumsum(0) - 1
    model.logged_activity[sessions.users[last]] = sessions.activity[last]
    return model, _report(model, sessions, held_out[sessions.users], seed)


def _train(model: ReturnModel, sessions: Sessions) -> None:
    def loss() -> Tensor:
        total = -sessions.log_likelihood(model(sessions.users, sessions.activity))
        total += (model.profile / _PROFILE_PRIOR_STD).square().sum() / 2
        total += (model.effects / _EFFECT_PRIOR_STD).square().sum() / 2
        return total

    minimise(model.parameters(), loss, tolerance=1e-2)
    model.requires_grad_(False)


def _report(model: ReturnModel, sessions: Sessions, held_out: Tensor, seed: int) -> ReturnReport:
    """Evaluate on the sessions in the (S,) mask `held_out`."""
    training, unseen = sessions.select(~held_out), sessions.select(held_out)
    count = len(unseen.users)
    report = ReturnReport(
        held_out_sessions=count,
        fitted_lambda=_satisfaction_effect(model, sessions.sample(seed)),
        observed_days=int(training.at_risk.any(0).sum()),
    )
    if not unseen.returned.any():
        return report
    constants = (training.returned.sum(0) + 0.5) / (training.at_risk.sum(0) + 1)
    logged, simulated = unseen.returned.sum(0), _simulate_gaps(model, unseen, seed)
    logged, simulated = logged / logged.sum(), simulated / simulated.sum().clamp_min(1)
    return replace(
        report,
        log_likelihood=float(unseen.log_likelihood(model(unseen.users, unseen.activity)) / count),
        constant_log_likelihood=float(unseen.log_likelihood(constants.logit()) / count),
        logged_days=logged.tolist(),
        simulated_days=simulated.tolist(),
        total_variation=float((logged - simulated).abs().sum() / 2),
    )


def _simulate_gaps(model: ReturnModel, sessions: Sessions, seed: int) -> Tensor:
    """Simulate each user through each unbroken run of logged days, from their first session in it.

    Return (HORIZON,) gap counts.
    """
    first = sessions.select(sessions.starts)
    users, days_left, activity = first.users, first.days_left, first.activity
    counts = torch.zeros(CHURN)
    rng = generator(seed, "replay of returns")
    while len(users):
        noise = torch.rand(len(users), generator=rng)
        days = draw_day(model(users, activity).sigmoid(), noise)
        seen = days <= days_left.clamp_max(HORIZON)
        counts += days[seen].bincount(minlength=CHURN)
        users, days_left = users[seen], (days_left - days)[seen]
        activity = after_gap(activity, days)[seen]
    return counts[1:]


def _satisfaction_effect(model: ReturnModel, sessions: Sessions) -> float:
    """Estimate lambda, the effect of a session's reward on the hazards. It is only reported."""
    from scipy.optimize import minimize_scalar  # A training worker never needs it.

    logits = model(sessions.users, sessions.activity).double()
    excess = (sessions.l_rewards - sessions.l_rewards.mean())[:, None]
    if not (excess * sessions.at_risk).any():
        return 0.0

    def loss(effect: float) -> float:
        return -sessions.log_likelihood(logits + effect * excess).item()

    return float(minimize_scalar(loss, bounds=(-5, 5), method="bounded").x)
