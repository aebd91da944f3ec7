"""Fitting the return model to right-censored gaps, and checking it on users that it never saw."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from kuaisim.core.seeding import generator
from kuaisim.data.dataset import Dataset
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.return_model import (
    ACTIVITY,
    CHURN,
    HORIZON,
    ReturnModel,
    after_gap,
    draw_day,
)

_PROFILE_SPREAD, _EFFECT_SPREAD = 0.1, 3.0
"""Standard deviations of the Gaussian priors."""
_ENOUGH_SESSIONS = 1_000_000


@dataclass(frozen=True)
class Sessions:
    """S sessions, by user and then by day."""

    users: Tensor
    activity: Tensor
    """(S, ACTIVITY) before the session's own gap."""
    days_left: Tensor
    """Until the log ends."""
    at_risk: Tensor
    """(S, HORIZON) the days on which the log would have shown a first return."""
    returned: Tensor
    """(S, HORIZON) one on the day of the return, if that was seen."""
    l_rewards: Tensor
    """The mean number of positive behaviours of a row."""

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        table, behaviours = dataset.visits(), dataset.behaviours
        gaps = table["gap"].clip(upper=CHURN)
        last = gaps.groupby(table["user"]).shift().fillna(0)
        before = [
            last.groupby(table["user"]).cumcount(),
            last.groupby(table["user"]).cumsum(),
            last,
        ]
        days_left = torch.tensor((table["day"].max() - table["day"]).to_numpy())
        gap, days = torch.tensor(gaps.fillna(CHURN).to_numpy())[:, None], torch.arange(1, CHURN)

        first_day, span = dataset.days.min(), dataset.days.max() - dataset.days.min() + 1
        _, session = (dataset.rows.users * span + dataset.days - first_day).unique(
            return_inverse=True
        )
        rewards = dataset.rows.feedback.float() @ behaviours.weights(behaviours.positives)
        return cls(
            users=torch.tensor(table["user"].to_numpy()),
            activity=torch.stack([torch.tensor(part.to_numpy()).float() for part in before], 1),
            days_left=days_left,
            at_risk=((days <= gap) & (days <= days_left[:, None])).float(),
            returned=(days == gap).float(),
            l_rewards=session.bincount(rewards) / session.bincount(),
        )

    def select(self, rows: Tensor) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    def sample(self, seed: int) -> Self:
        """As many as a model with a few hundred weights can use."""
        order = torch.randperm(len(self.users), generator=generator(seed, "sessions"))
        return self.select(order[:_ENOUGH_SESSIONS].sort().values)

    def log_likelihood(self, logits: Tensor) -> Tensor:
        """Of (S, HORIZON) hazards' logits, summed."""
        return -binary_cross_entropy_with_logits(
            logits.expand_as(self.returned), self.returned, self.at_risk, reduction="sum"
        )


def fit_returns(
    dataset: Dataset, catalogue: Catalogue, seed: int
) -> tuple[ReturnModel, dict[str, Any]]:
    """On four fifths of the users and all days, since the last days show only short gaps."""
    sessions, model = Sessions.of(dataset), ReturnModel(catalogue)
    held_out = torch.randperm(catalogue.n_users, generator=generator(seed, "returns")) % 5 == 4
    training = sessions.select(~held_out[sessions.users])
    _train(model, training.sample(seed))
    last = sessions.users.unique_consecutive(return_counts=True)[1].cumsum(0) - 1
    model.logged_activity[sessions.users[last]] = sessions.activity[last]
    report = _check(model, training, sessions.select(held_out[sessions.users]), seed)
    return model, {**report, "fitted_lambda": _satisfaction_effect(model, sessions.sample(seed))}


def _train(model: ReturnModel, sessions: Sessions) -> None:
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=100, tolerance_change=1e-2, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = -sessions.log_likelihood(model(sessions.users, sessions.activity))
        loss += (model.profile / _PROFILE_SPREAD).square().sum() / 2
        loss += (model.effects / _EFFECT_SPREAD).square().sum() / 2
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    model.requires_grad_(False)


def _check(model: ReturnModel, training: Sessions, unseen: Sessions, seed: int) -> dict[str, Any]:
    """Each measure is None where the held-out users never came back."""
    report: dict[str, Any] = {"held_out_sessions": len(unseen.users)}
    if not unseen.returned.any():
        return report | dict.fromkeys(_MEASURES)
    constants = (training.returned.sum(0) + 0.5) / (training.at_risk.sum(0) + 1)
    logged, simulated = unseen.returned.sum(0), _replay(model, unseen, seed)
    logged, simulated = logged / logged.sum(), simulated / simulated.sum().clamp_min(1)
    values = (
        unseen.log_likelihood(model(unseen.users, unseen.activity)) / len(unseen.users),
        unseen.log_likelihood(constants.logit()) / len(unseen.users),
        logged,
        simulated,
        (logged - simulated).abs().sum() / 2,
    )
    return report | {name: value.tolist() for name, value in zip(_MEASURES, values, strict=True)}


_MEASURES = (
    "log_likelihood",
    "constant_log_likelihood",
    "logged_days",
    "simulated_days",
    "total_variation",
)


def _replay(model: ReturnModel, sessions: Sessions, seed: int) -> Tensor:
    """(HORIZON,) counts of gaps, with each user run freely from their first day to the last."""
    first = sessions.select(sessions.activity[:, 0] == 0)
    users, days_left, activity = (
        first.users,
        first.days_left,
        torch.zeros(len(first.users), ACTIVITY),
    )
    counts, randomness = torch.zeros(CHURN), generator(seed, "replay of returns")
    while len(users):
        noise = torch.rand(len(users), generator=randomness)
        days = draw_day(model(users, activity).sigmoid(), noise)
        seen = days <= days_left.clamp_max(HORIZON)
        counts += days[seen].bincount(minlength=CHURN)
        users, days_left = users[seen], (days_left - days)[seen]
        activity = after_gap(activity, days)[seen]
    return counts[1:]


def _satisfaction_effect(model: ReturnModel, sessions: Sessions) -> float:
    """What the log says of lambda. It is reported, and never used."""
    from scipy.optimize import minimize_scalar  # Late, as in logistic.py.

    logits = model(sessions.users, sessions.activity).double()
    excess = (sessions.l_rewards - sessions.l_rewards.mean())[:, None]
    if not (excess * sessions.at_risk).any():
        return 0.0

    def loss(effect: float) -> float:
        return -sessions.log_likelihood(logits + effect * excess).item()

    return float(minimize_scalar(loss, bounds=(-5, 5), method="bounded").x)
