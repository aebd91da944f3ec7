"""Measuring how far users' response rates drift over a long rollout."""

import torch
from torch import Tensor

from kuaisim.core.seeding import generator
from kuaisim.data.dataset import Dataset
from kuaisim.simulator.fidelity.metrics import finite_or_none
from kuaisim.simulator.report import DriftReport
from kuaisim.simulator.response import KAPPA, ResponseModel, State, select

_USERS = 512
_SLATE = 6
_PROBES = 64
_REQUESTS = (0, 1, 2, 5, 10, 15, 20, 30, 50, 75, 100)
"""Users are probed after these numbers of requests. The last is an env's longest session."""


def drift(model: ResponseModel, dataset: Dataset, seed: int) -> DriftReport:
    """Show users items drawn from the log, once with the default `kappa` and once with 1.

    A user's propensity is their mean probability of a behaviour over fixed probe items.
    """
    primary, names = dataset.behaviours.primary_index, dataset.behaviours.names
    start = model.start(dataset.rows)
    held, free = (_propensities(model, start, dataset, kappa, seed) for kappa in (KAPPA, 1.0))
    before, after = held[0, :, primary], held[-1, :, primary]
    return DriftReport(
        items=_REQUESTS[-1] * _SLATE,
        propensity_before=float(before.mean()),
        propensity_after=float(after.mean()),
        correlation=finite_or_none(_correlation(before, after)),
        requests=list(_REQUESTS),
        rates=dict(zip(names, held.mean(1).T.tolist(), strict=True)),
        free_rates=dict(zip(names, free.mean(1).T.tolist(), strict=True)),
    )


def _correlation(first: Tensor, second: Tensor) -> Tensor:
    """Return Pearson's correlation, which is NaN if either input is constant."""
    first, second = first - first.mean(), second - second.mean()
    return first @ second / (first @ first * (second @ second)).sqrt()


def _propensities(
    model: ResponseModel, start: State, dataset: Dataset, kappa: float, seed: int
) -> Tensor:
    """Return the users' propensities after each of `_REQUESTS`, as (len(_REQUESTS), B, F)."""
    rows = dataset.rows
    behaviours = len(dataset.behaviours)
    rng = generator(seed, "drift")
    users = torch.randperm(rows.n_users, generator=rng)[:_USERS]

    def logged_items(count: int) -> Tensor:
        return rows.items[torch.randint(len(rows), (len(users), count), generator=rng)]

    def noise(*shape: int) -> Tensor:
        return torch.rand(len(users), *shape, generator=rng).clamp_min(1e-7)

    state = select(start, users)
    probes = logged_items(_PROBES)[:1]
    found = []
    for request in range(_REQUESTS[-1] + 1):
        if request in _REQUESTS:
            probabilities = model.probabilities(state, probes.expand(len(users), -1), behaviours)
            found.append(probabilities.mean(1))
        slates = logged_items(_SLATE)
        feedback = model.draw(state, slates, noise(_SLATE, behaviours))
        state = model.advance(state, slates, feedback, kappa, noise)
    return torch.stack(found)
