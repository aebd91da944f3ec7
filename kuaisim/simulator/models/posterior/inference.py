"""Variational Bayes, with an independent normal for each effect, and the search for terms."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from kuaisim.data.dataset import Dataset, end_time
from kuaisim.simulator.models.link import QUADRATURE, JointBehaviours, find_exclusions
from kuaisim.simulator.models.posterior.covariates import commonest_codes, covariates_of
from kuaisim.simulator.models.posterior.model import PosteriorSettings
from kuaisim.simulator.models.posterior.terms import (
    ContextTaste,
    Derivatives,
    Factor,
    FixedEffects,
    MainEffects,
    SharedTerm,
    Taste,
    Term,
    Trend,
)
from kuaisim.simulator.slate_effects import repeat_kinds

_PERIODS = 16
"""The log is cut into this many periods of equally many rows, between which effects may move."""
_HOUR_MS = 3_600_000
_MAX_TASTES = 2**24
"""A feature or a context has tastes for only as many of its commonest values as keep a table of
users, or of items, within this size."""
_CONTEXT_STD, _REPEAT_STD, _LINK_STD, _INTERCEPT_STD = 2.0, 1.0, 3.0, 10.0
_MAX_DIFFERING = 0.1
"""Tied rows are duplicates if at most this share of the pairs that have a response differ."""
_WARM_UP, _SETTLING = 5, 2
SITE, AGE, ITEM = "site", "age", "item"

T = TypeVar("T", bound=SharedTerm)


class Coefficients(NamedTuple):
    """The fixed effects, each with a column for each behaviour."""

    contexts: Tensor
    """A row for each code of `Contexts`. That of the commonest context, code 0, is zero."""
    repeats: Tensor
    """A row for a repeat after no response, and one for a repeat after a response."""
    links: Tensor
    intercepts: Tensor


class Inference:
    """The posterior of the rows that it has learned from so far."""

    def __init__(
        self, dataset: Dataset, test: Tensor, audiences: Tensor | None, settings: PosteriorSettings
    ) -> None:
        self.dataset, self._audiences, self.settings = dataset, audiences, settings
        self.rows = rows = dataset.rows
        self.behaviours = len(dataset.behaviours)
        self.link = JointBehaviours(self.behaviours)
        self.kinds = repeat_kinds(dataset).to(torch.int8)
        self._is_first = rows.first_showings()
        self._weights = _row_weights(dataset, test)
        self._basic: list[Term] = []
        """The fixed effects, and then the users' and the items' main effects."""
        self.found: list[SharedTerm] = []
        """The terms that are there only because the rows show them."""
        sample = dataset.times[:: 1 + len(rows) // 2**18].sort().values
        self._period_ends = sample[torch.arange(1, _PERIODS) * len(sample) // _PERIODS]
        self.first_times = _first_times(dataset)

    def learn(self, known: Tensor, epochs: int) -> Iterator[int]:
        """Go on from the present posterior to that of the rows in this mask. Yield each epoch."""
        rows = self.rows
        self.known = known
        self.link.exclusions = find_exclusions(rows.feedback[known])
        # Whether an item is shown again often depends on the response, so only firsts count.
        users, items = covariates_of(self.dataset, known & self._is_first, self._audiences)
        if not self._basic:
            self.fixed = self._fixed_effects()
            self.users = MainEffects(rows.users, users, self.behaviours)
            self.items = MainEffects(rows.items, items, self.behaviours)
            # The contexts come first, or else the items would take part of their effect.
            for terms in ([self.fixed], [self.users, self.items]):
                self._basic += terms
                for _ in range(_WARM_UP):
                    self._sweep()
        self.users.effects.covariates, self.items.effects.covariates = users, items
        for factor in self.of_kind(Factor):
            factor.users.covariates, factor.items.covariates = users, items
        for _ in range(_SETTLING):
            self._sweep()
        self._add_tastes_and_trends()
        for _ in range(self.settings.width - len(self.of_kind(Factor))):
            factor = Factor("factor", self.users, self.items)
            if not self._add(factor, self._sweep()):
                break
        for epoch in range(1, epochs + 1):
            self._sweep()
            yield epoch

    def of_kind(self, kind: type[T]) -> list[T]:
        return [term for term in self.found if type(term) is kind]

    def _sweep(self) -> Derivatives:
        """Update each term once, and return the derivatives that are left."""
        self.found = [term for term in self.found if not term.has_collapsed]
        derivatives = self._derivatives()
        for term in (*self._basic, *self.found):
            term.update(derivatives)
        return derivatives

    def moments(self, terms: list[Term]) -> tuple[Tensor, Tensor]:
        means, variances = torch.zeros(2, self.behaviours, len(self.rows))
        for term in terms:
            term.add_to(means, variances)
        return means, variances

    def _is_free(self, behaviour: int) -> Tensor:
        """Mark the rows in which no exclusion has already decided this behaviour."""
        is_free = torch.ones_like(self.known)
        for exclusion in self.link.exclusions:
            if exclusion.later == behaviour:
                is_free &= self.rows.feedback[:, exclusion.earlier] != exclusion.earlier_occurs
        return is_free

    def _derivatives(self) -> Derivatives:
        """Overwrite the logits' moments with the derivatives, since both are large."""
        means, variances = self.moments([*self._basic, *self.found])
        skew = torch.zeros(len(self.rows))
        self.skews = torch.zeros(self.behaviours)
        for behaviour in range(self.behaviours):
            stds = variances[behaviour].clamp_min_(0).sqrt_()
            rates, slopes = torch.zeros(2, len(stds))
            for point, weight in QUADRATURE:
                at_point = means[behaviour].add(stds, alpha=point).sigmoid_()
                rates.add_(at_point, alpha=weight)
                slopes.addcmul_(at_point, 1 - at_point, value=weight)
            counts = self._weights * (self.known & self._is_free(behaviour))
            means[behaviour] = (self.rows.feedback[:, behaviour].float() - rates).mul_(counts)
            variances[behaviour] = slopes.mul_(counts)
            own_skew = rates.mul_(-2).add_(1).mul_(slopes)
            skew += own_skew
            self.skews[behaviour] = own_skew.sum() / slopes.sum().clamp_min(1e-20)
        return Derivatives(means, variances, skew.div_(variances.sum(0).clamp_min(1e-20)))

    def _fixed_effects(self) -> FixedEffects:
        """The codes are those of the contexts, of the two kinds of repeat and of the causes."""
        rows, causes = self.rows, self.link.causes
        first_repeat = self.dataset.contexts.n_codes
        columns = [] if rows.contexts is None else [rows.contexts.short()]
        columns.append((self.kinds >= 0) * (first_repeat + self.kinds.short()))
        columns.append(
            rows.feedback[:, :causes] * (first_repeat + 2 + torch.arange(causes).short())
        )
        ones = torch.ones(1, self.behaviours)
        prior_stds = [
            _CONTEXT_STD * ones.expand(first_repeat, -1),
            _REPEAT_STD * ones.expand(2, -1),
            _LINK_STD * self.link.allowed,
            _INTERCEPT_STD * ones,
        ]
        positives = rows.feedback[self.known].sum(0)
        intercepts = ((positives + 0.5) / (self.known.sum() + 1)).logit()
        return FixedEffects(torch.column_stack(columns), torch.cat(prior_stds), intercepts)

    @property
    def coefficients(self) -> Coefficients:
        table, first_repeat = self.fixed.coefficients, self.dataset.contexts.n_codes
        contexts, repeats, links, intercepts = table.split([first_repeat, 2, self.link.causes, 1])
        return Coefficients(pad(contexts[1:], (0, 0, 1, 0)), repeats, links, intercepts[0])

    def _add(self, term: SharedTerm, derivatives: Derivatives) -> bool:
        """Keep a further term if the rows show it, and return whether they do."""
        most_informative = int(derivatives.curvature.sum(1).argmax())
        leads = dict.fromkeys([most_informative, self.dataset.behaviours.primary_index])
        if not any(term.try_out(derivatives, lead) for lead in leads):
            return False
        term.update(derivatives)
        self.found.append(term)
        if isinstance(term, Trend) and term.name == ITEM:
            # Each takes the other as known, so the trends would take all of the items' variance.
            self.items.effects.learns_own_variances = False
        return True

    def _add_tastes_and_trends(self) -> None:
        derivatives = self._sweep()
        present = {(type(term), term.name) for term in self.found}
        for term in self._possible_terms():
            if (type(term), term.name) not in present and self._add(term, derivatives):
                # It has to settle first, or else the next term could be found for its effect.
                for _ in range(_SETTLING):
                    del derivatives
                    derivatives = self._sweep()

    def _possible_terms(self) -> Iterator[SharedTerm]:
        dataset, rows = self.dataset, self.rows
        n_items = len(dataset.item_ids)
        if dataset.timed:
            # A change in every item's rate comes first, or else it would be put down to their age.
            yield Trend(SITE, self.period(dataset.times), (_PERIODS, 1))
            ages = age_steps(dataset.times - self.first_times[rows.items]).int()
            yield Trend(AGE, ages, (int(ages.max()) + 1, 1))
            cells = self.period(dataset.times).mul_(n_items).add_(rows.items)
            yield Trend(ITEM, cells, (_PERIODS, n_items))
        limit = max(8, _MAX_TASTES // max(rows.n_users, n_items))
        if rows.contexts is not None:
            for name, contexts in zip(dataset.contexts.values, rows.contexts.T, strict=True):
                codes = commonest_codes(contexts[self.known], limit)
                if len(codes):
                    yield ContextTaste(name, self.users, contexts, codes)
        for name in dataset.item_attributes.columns:
            marks = dataset.item_attributes.column(name).multi_hot[:, :limit]
            yield Taste(name, self.users, rows.items, marks)

    def period(self, times: Tensor) -> Tensor:
        return torch.bucketize(times, self._period_ends, out_int32=True)


def _first_times(dataset: Dataset) -> Tensor:
    """Return when each item was first shown, ignoring a few stray rows before the log's start."""
    start = -end_time(-dataset.times)
    counts = dataset.times >= start
    items, times = dataset.rows.items[counts], dataset.times[counts]
    firsts = start.repeat(len(dataset.item_ids))
    return firsts.scatter_reduce_(0, items, times, "amin", include_self=False)


def age_steps(milliseconds: Tensor) -> Tensor:
    """Cut ages into steps, two for each doubling of their hours."""
    return (2 * (1 + milliseconds.clamp_min(0) / _HOUR_MS).log2()).long()


def _row_weights(dataset: Dataset, test: Tensor) -> Tensor:
    """Let the rows of one user, item and time count as one, if this log's are duplicates.

    Otherwise a response that was logged twice would look like a strong taste. But where times are
    mere dates, such rows are separate showings, which is seen in their differing responses.
    """
    rows = dataset.rows
    order, is_same_pair = rows.by_pair()
    is_tied = is_same_pair & (dataset.times[order].diff() == 0)
    pairs = torch.stack([order[:-1][is_tied], order[1:][is_tied]])
    first, second = rows.feedback[pairs[:, ~test[pairs].any(0)]]
    if (first != second).any(1).sum() > _MAX_DIFFERING * (first | second).any(1).sum():
        return torch.ones(len(rows))
    groups = pad((~is_tied).cumsum(0), (1, 0))
    return torch.empty(len(rows)).scatter_(0, order, 1 / groups.bincount()[groups])
