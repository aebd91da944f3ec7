"""Finding the selection correction's terms: from randomised rows, stated rates or defaults."""

from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from kuaisim.core.errors import InputError
from kuaisim.core.seeding import generator
from kuaisim.data.dataset import Dataset
from kuaisim.data.history import Histories
from kuaisim.simulator.correction import TERMS, CorrectedResponses, Correction
from kuaisim.simulator.exposure import ExposureModel
from kuaisim.simulator.models.base import FittedModel
from kuaisim.simulator.models.link import JointBehaviours
from kuaisim.simulator.models.training import start_scores
from kuaisim.simulator.report import CorrectionReport
from kuaisim.simulator.solvers import minimise

DEFAULT_MATCH = 0.25
"""The default of a. It was estimated on Coat, whose users chose their items themselves."""
_PRIOR_STDS = (1.0, 0.25, 0.25)
"""How far each of the terms is expected to lie from its default."""
MIN_RANDOMISED_ROWS = 500
"""Fewer rows than this would leave the terms near their defaults, and yet count as evidence."""
_MIN_POSITIVES = 30
"""With fewer than this in the randomised rows, a negative behaviour is left uncorrected."""
_RANDOM_PAIRS = 65_536
_MAX_LEVEL = 20


def split_randomised(dataset: Dataset) -> tuple[Histories | None, Histories | None]:
    """Return the randomised rows that fit the correction, and those that are held out.

    Each holds all the rows of half the users. Every fit of a log holds out the same ones. If
    there are too few to fit on, all are held out.
    """
    if dataset.unbiased is None or not dataset.randomised:
        return None, None
    rows = dataset.unbiased.rows
    users = rows.users.unique()
    if len(rows) < MIN_RANDOMISED_ROWS or len(users) < 2:
        return None, rows
    fitting = users[torch.randperm(len(users), generator=generator(0, "randomised rows"))[1::2]]
    fits = torch.isin(rows.users, fitting)
    return rows.select(fits), rows.select(~fits)


def fit_correction(
    dataset: Dataset, model: FittedModel, exposure: ExposureModel, bootstrap: bool = False
) -> tuple[Correction, CorrectionReport]:
    """Return the correction and its report. Call this under `seeded`."""
    names = dataset.behaviours.names
    negative = torch.tensor([name in dataset.behaviours.negative for name in names])
    terms = torch.zeros(len(TERMS), len(names))
    if exposure.sharpness > 0:
        terms[1, ~negative] = DEFAULT_MATCH
    fitter = _Fitter(dataset.rows, model, exposure)
    # A behaviour that an exclusion ties to another has to follow that one's corrected draws.
    exclusions = model.link.exclusions
    tied = {index for exclusion in exclusions for index in (exclusion.earlier, exclusion.later)}
    untied = torch.tensor([index not in tied for index in range(len(names))])
    correction = Correction(terms, negative & untied)
    source: Literal["randomised_rows", "random_rates", "default"] = "default"
    errors = None
    rows, _ = split_randomised(dataset)
    if rows is not None:
        source = "randomised_rows"
        weights = torch.ones(rows.n_users)
        if bootstrap:
            weights.exponential_()
        terms, errors = fitter.on_rows(terms, rows, weights[rows.users])
        unfitted = negative & (rows.feedback.sum(0) < _MIN_POSITIVES)
        correction = Correction(terms * ~unfitted, unfitted & untied)
    elif dataset.random_rates:
        source = "random_rates"
        rates = {names.index(name): rate for name, rate in dataset.random_rates.items()}
        correction = fitter.to_rates(correction, rates, names)

    def by_name(table: Tensor) -> dict[str, dict[str, float]]:
        columns = zip(names, table.T.tolist(), strict=True)
        return {name: dict(zip(TERMS, column, strict=True)) for name, column in columns}

    return correction, CorrectionReport(
        source=source,
        rows=0 if rows is None else len(rows),
        stated_rates=dataset.random_rates if source == "random_rates" else {},
        exempt=[name for name, exempt in zip(names, correction.exempt, strict=True) if exempt],
        terms=by_name(correction.terms),
        standard_errors=None if errors is None else by_name(errors),
        random_rates=dict(zip(names, fitter.random_rates(correction).tolist(), strict=True)),
        uncorrected_rates=dict(zip(names, fitter.uncorrected_rates().tolist(), strict=True)),
    )


class _Fitter:
    """Fits the terms to users as they are when an episode begins, as a policy meets them."""

    def __init__(self, logged: Histories, model: FittedModel, exposure: ExposureModel) -> None:
        assert isinstance(model.link, JointBehaviours)
        self._model = model
        self._link = model.link
        self._state = model.start(logged)
        self._responses = partial(
            CorrectedResponses,
            model,
            factors=exposure.factors(logged),
            popularity=exposure.popularity,
            context=torch.zeros(0, dtype=torch.int64),
        )
        self._users = torch.randperm(max(logged.n_users, _RANDOM_PAIRS))[:_RANDOM_PAIRS]
        self._users %= logged.n_users
        self._items = torch.randint(len(exposure.popularity), (_RANDOM_PAIRS, 1))
        self._scores = start_scores(model, self._state, self._users, self._items[:, 0])[:, None]

    def random_rates(self, correction: Correction, behaviours: int | None = None) -> Tensor:
        """Return the first behaviours' mean probabilities over uniformly drawn users and items."""
        scores = self._scores[..., :behaviours]
        return self._responses(correction).marginals(scores, self._users, self._items).mean((0, 1))

    def uncorrected_rates(self) -> Tensor:
        return self._link.marginals(self._scores).mean((0, 1))

    def to_rates(
        self, correction: Correction, rates: dict[int, float], names: tuple[str, ...]
    ) -> Correction:
        """Solve for the levels in order, because a behaviour depends on the earlier ones."""
        from scipy.optimize import brentq  # A training worker never needs it.

        terms = correction.terms.clone()

        def excess(level: float, behaviour: int) -> float:
            terms[0, behaviour] = level
            found = self.random_rates(replace(correction, terms=terms), behaviour + 1)[-1]
            return float(found) - rates[behaviour]

        for behaviour in sorted(rates):
            if not excess(-_MAX_LEVEL, behaviour) < 0 < excess(_MAX_LEVEL, behaviour):
                raise InputError(
                    f"random_rates: no correction gives {names[behaviour]} a rate of "
                    f"{rates[behaviour]:g}. It is too far from the log's. Check the number."
                )
            terms[0, behaviour] = brentq(excess, -_MAX_LEVEL, _MAX_LEVEL, (behaviour,), xtol=1e-4)
        return replace(correction, terms=terms)

    def on_rows(self, defaults: Tensor, rows: Histories, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Fit a logistic regression for each behaviour, with a prior centred on the defaults.

        Return the (3, F) terms, and standard errors that allow for one user's rows being alike.
        """
        none = torch.zeros(defaults.shape[1], dtype=torch.bool)
        scores = start_scores(self._model, self._state, rows.users, rows.items)
        scores += self._model.context_scores(rows.contexts)
        offsets = self._link.conditional_logits(scores, rows.feedback.float())
        responses = self._responses(Correction(defaults, none))
        parts = zip(rows.users.split(2**16), rows.items[:, None].split(2**16), strict=True)
        table = torch.cat([responses.covariates(*part)[..., 0].T for part in parts])
        table = pad(table, (1, 0), value=1).double()
        columns = zip(defaults.T, offsets.T, rows.feedback.T, strict=True)
        fits = [
            _regress(table, default.double(), offset, labels.double(), weights, rows.users)
            for default, offset, labels in columns
        ]
        terms, errors = (torch.stack(columns, 1).float() for columns in zip(*fits, strict=True))
        return terms, errors * table.any(0)[:, None]


def _regress(
    table: Tensor, default: Tensor, offsets: Tensor, labels: Tensor, weights: Tensor, users: Tensor
) -> tuple[Tensor, Tensor]:
    precision = torch.tensor(_PRIOR_STDS).double() ** -2
    terms = default.clone().requires_grad_()

    def loss() -> Tensor:
        logits = offsets + table @ terms
        total = binary_cross_entropy_with_logits(logits, labels, weights.double(), reduction="sum")
        return total + precision @ (terms - default).square() / 2

    minimise([terms], loss, tolerance=1e-4)
    fitted = (offsets + table @ terms.detach()).sigmoid()
    inverse = (table.T @ (table * (fitted * (1 - fitted))[:, None]) + precision.diag()).inverse()
    by_user = table.new_zeros(int(users.max()) + 1, len(TERMS))
    by_user.index_add_(0, users, table * (labels - fitted)[:, None])
    covariance = inverse @ (by_user.T @ by_user + precision.diag()) @ inverse
    return terms.detach(), covariance.diag().sqrt()
