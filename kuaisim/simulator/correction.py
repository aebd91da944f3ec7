"""The selection correction, which adapts the response model to items that a policy chooses.

The response model predicts the response to an item that the logging policy chose to show. For any
other item, each behaviour's logit gains `level + a x match(user, item) + b x popularity(item)`.
`fit_correction` finds those three terms.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy, embedding, pad

from kuaisim.core.errors import InputError
from kuaisim.core.seeding import generator
from kuaisim.data.dataset import Dataset
from kuaisim.data.history import Histories
from kuaisim.simulator.exposure import ExposureModel
from kuaisim.simulator.models.base import ScoredModel
from kuaisim.simulator.models.link import JointBehaviours, expected_sigmoid
from kuaisim.simulator.report import CorrectionReport
from kuaisim.simulator.response import ResponseModel, State, select
from kuaisim.simulator.solvers import minimise

TERMS = ("level", "match", "popularity")


@dataclass(frozen=True)
class Correction:
    terms: Tensor
    """(3, F) each behaviour's level, a and b."""
    exempt: Tensor
    """(F,) true for the behaviours that are drawn as if the others were not corrected. A negative
    behaviour often follows a click, and must not become rarer merely because clicks do."""
    errors: Tensor | None = None
    """(3, 3, F) how the terms differ between worlds: each behaviour's covariance is E E'."""

    def scaled(self, share: float) -> "Correction":
        return Correction(share * self.terms, self.exempt)

    def in_world(self, world: int) -> "Correction":
        """Draw the terms. A world in which the match matters more does so for every behaviour."""
        assert self.errors is not None
        normals = torch.randn(len(TERMS), generator=generator(world, "correction"), device="cpu")
        return Correction(self.terms + normals.to(self.terms.device) @ self.errors, self.exempt)


class Responses:
    """How users respond to a policy's items. This base class applies no correction."""

    def __init__(self, model: ResponseModel) -> None:
        self.model = model

    def draw(
        self, state: State, users: Tensor, slates: Tensor, noise: Tensor, noticed: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (B, K, F) feedback that users give, and that which changes their state.

        Items outside the (B, K) booleans `noticed` get none.
        """
        feedback = self.model.draw(state, slates, noise) * noticed[..., None]
        return feedback, feedback

    def probabilities(
        self,
        state: State,
        users: Tensor,
        slates: Tensor | None,
        behaviours: int,
        shifts: Tensor | None = None,
    ) -> Tensor:
        """Return what `ResponseModel.probabilities` does, for the users with these (B,) indices.

        Any `shifts`, of the result's shape, are added to the logits.
        """
        if shifts is not None:
            return self.model.shifted_probabilities(state, slates, shifts)
        return self.model.probabilities(state, slates, behaviours)


class CorrectedResponses(Responses):
    """The responses with a correction, in one context.

    A user's state was fitted to logged feedback. So it is updated with the feedback that the same
    noise gives without the correction, in the commonest context. Otherwise the lower rates would
    make every user less keen, and well-matched items would make them keener.
    """

    model: ScoredModel

    def __init__(
        self,
        model: ScoredModel,
        correction: Correction,
        factors: tuple[Tensor, Tensor],
        popularity: Tensor,
        context: Tensor,
    ) -> None:
        """`factors` are those of the match, and `context` holds the context's (C,) codes."""
        super().__init__(model.in_context(context))
        assert isinstance(model.link, JointBehaviours)
        self._link = model.link
        self.exempt = correction.exempt
        self.user_factors, self.item_factors = factors
        self.popularity = popularity
        self.slopes = correction.terms[1:].T.contiguous()
        self.levels = (
            correction.terms[0] + model.context_scores(context[None])[0] * self._link.scale
        )
        self.exempt_levels = self.levels * self.exempt
        self._both_levels = torch.stack([self.levels, self.exempt_levels], 1)[..., None]
        self.exempt_columns: list[int] = self.exempt.nonzero()[:, 0].tolist()

    def draw(
        self, state: State, users: Tensor, slates: Tensor, noise: Tensor, noticed: Tensor
    ) -> tuple[Tensor, Tensor]:
        count = noise.shape[-1]
        margins = self._link.margins(self.model.scores(state, slates, count), noise)
        both = margins[:, None] + self._both_levels
        both[:, 0].addmm_(self.slopes, self.covariates(users, slates).view(2, -1))
        self._link.decide(both.view(count, -1))
        corrected, plain = both.mul_(noticed.flatten().float()).unbind(1)
        for column in self.exempt_columns:
            corrected[column] = plain[column]
        return corrected.T.contiguous().view(noise.shape), plain.T.view(noise.shape)

    def probabilities(
        self,
        state: State,
        users: Tensor,
        slates: Tensor | None,
        behaviours: int,
        shifts: Tensor | None = None,
    ) -> Tensor:
        scores = self.model.scores(state, slates, behaviours)
        if shifts is not None:
            scores = scores + shifts / self._link.scale[:behaviours]
        variances = self.model.score_variances(state, slates, behaviours)
        return self.marginals(scores, variances, users, slates)

    def marginals(
        self, scores: Tensor, variances: Tensor | None, users: Tensor, slates: Tensor | None
    ) -> Tensor:
        """Turn the model's (B, K, F) scores into probabilities. They may be of the first few."""
        count = scores.shape[-1]
        covariates = self.covariates(users, slates).flatten(1)
        shifts = self.levels[:count, None].addmm(self.slopes[:count], covariates)
        corrected = self._link.marginals(scores, shifts.T.view(scores.shape), variances=variances)
        if not self.exempt_columns or self.exempt_columns[0] >= count:
            return corrected
        exempt = self._link.marginals(scores, self.exempt_levels[:count], variances=variances)
        return exempt.where(self.exempt[:count], corrected)

    def covariates(self, users: Tensor, slates: Tensor | None) -> Tensor:
        """Return the (2, B, K) match and popularity, or (2, B, N) for all items."""
        queries = self.user_factors.index_select(0, users)
        if slates is None:
            match = queries @ self.item_factors.T
            return torch.stack([match, self.popularity.expand_as(match)])
        match = embedding(slates, self.item_factors).bmm(queries[..., None])[..., 0]
        return torch.stack([match, self.popularity.take(slates)])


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
_ROWS_AT_ONCE = 4096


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
    dataset: Dataset, model: ScoredModel, exposure: ExposureModel, bootstrap: bool = False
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
    source: Literal["randomised_rows", "random_rates", "default"]
    errors = None
    rows, _ = split_randomised(dataset)
    if rows is not None:
        source = "randomised_rows"
        weights = torch.ones(rows.n_users)
        if bootstrap:
            weights.exponential_()
        terms, roots = fitter.on_rows(terms, rows, weights[rows.users])
        errors = roots.norm(dim=1)
        unfitted = negative & (rows.feedback.sum(0) < _MIN_POSITIVES)
        correction = Correction(terms * ~unfitted, unfitted & untied, roots * ~unfitted)
    else:
        source = "random_rates" if dataset.random_rates else "default"
        rates = {names.index(name): rate for name, rate in dataset.random_rates.items()}
        correction = fitter.to_rates(correction, rates, names)
        if model.has_worlds:
            # The assumed weight is as uncertain as its prior, and the stated rates hold whatever
            # it is. So each world's level follows its weight.
            roots = torch.zeros(len(TERMS), *terms.shape)
            stronger = replace(correction, terms=terms * (1 + _PRIOR_STDS[1] / DEFAULT_MATCH))
            roots[:, 1] = fitter.to_rates(stronger, rates, names).terms - correction.terms
            correction = replace(correction, errors=roots)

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

    def __init__(self, logged: Histories, model: ScoredModel, exposure: ExposureModel) -> None:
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
        self._scores, self._variances = self._scores_of(self._users, self._items)

    def _scores_of(self, users: Tensor, items: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the (R, 1, F) scores of (R,) users and (R, 1) items, and any variances."""
        scores, variances = [], []
        for part in torch.arange(len(users)).split(_ROWS_AT_ONCE):
            asked = select(self._state, users[part]), items[part], self._model.behaviours
            scores.append(self._model.scores(*asked))
            own = self._model.score_variances(*asked)
            if own is not None:
                variances.append(own)
        return torch.cat(scores), torch.cat(variances) if variances else None

    def random_rates(self, correction: Correction, behaviours: int | None = None) -> Tensor:
        """Return the first behaviours' mean probabilities over uniformly drawn users and items."""
        scores = self._scores[..., :behaviours]
        responses = self._responses(correction)
        return responses.marginals(scores, self._variances, self._users, self._items).mean((0, 1))

    def uncorrected_rates(self) -> Tensor:
        return self._link.marginals(self._scores, variances=self._variances).mean((0, 1))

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

        Return the (3, F) terms, and (3, 3, F) roots of covariances that allow for one user's rows
        being alike.
        """
        none = torch.zeros(defaults.shape[1], dtype=torch.bool)
        scores, variances = self._scores_of(rows.users, rows.items[:, None])
        scores = scores[:, 0] + self._model.context_scores(rows.contexts)
        variances = torch.zeros_like(scores) if variances is None else variances[:, 0]
        offsets = self._link.conditional_logits(scores, rows.feedback.float())
        responses = self._responses(Correction(defaults, none))
        parts = zip(rows.users.split(2**16), rows.items[:, None].split(2**16), strict=True)
        table = torch.cat([responses.covariates(*part)[..., 0].T for part in parts])
        table = pad(table, (1, 0), value=1).double()
        inputs = (values.T.double() for values in (defaults, offsets, variances, rows.feedback))
        fits = [
            _regress(table, default, offset, variance, labels, weights, rows.users)
            for default, offset, variance, labels in zip(*inputs, strict=True)
        ]
        terms, roots = (torch.stack(parts, -1).float() for parts in zip(*fits, strict=True))
        return terms, roots * table.any(0)[:, None, None]


def _regress(
    table: Tensor,
    default: Tensor,
    offsets: Tensor,
    variances: Tensor,
    labels: Tensor,
    weights: Tensor,
    users: Tensor,
) -> tuple[Tensor, Tensor]:
    precision = torch.tensor(_PRIOR_STDS).double() ** -2
    terms = default.clone().requires_grad_()

    def rates() -> Tensor:
        uncertain = variances if variances.any() else None
        return expected_sigmoid(offsets + table @ terms, uncertain).clamp(1e-12, 1 - 1e-12)

    def loss() -> Tensor:
        total = binary_cross_entropy(rates(), labels, weights.double(), reduction="sum")
        return total + precision @ (terms - default).square() / 2

    minimise([terms], loss, tolerance=1e-4)
    fitted = rates().detach()
    inverse = (table.T @ (table * (fitted * (1 - fitted))[:, None]) + precision.diag()).inverse()
    by_user = table.new_zeros(int(users.max()) + 1, len(TERMS))
    by_user.index_add_(0, users, table * (labels - fitted)[:, None])
    covariance = inverse @ (by_user.T @ by_user + precision.diag()) @ inverse
    return terms.detach(), torch.linalg.cholesky(covariance)
