"""Fitting the posterior by variational Bayes, with an independent normal for each effect.

The fit takes in the training rows, then the validation rows and then the test rows, and predicts
each part before it learns from it. The last posterior is the one that is saved.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from kuaisim.core.devices import CPU, moved, on
from kuaisim.core.errors import InputError
from kuaisim.data.dataset import Dataset, Split, end_time
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.models.link import QUADRATURE, JointBehaviours, find_exclusions
from kuaisim.simulator.models.posterior.covariates import commonest_codes, covariates_of
from kuaisim.simulator.models.posterior.model import Posterior, PosteriorModel, PosteriorSettings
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
from kuaisim.simulator.models.results import OnEpoch, Predictions, ResponseFit
from kuaisim.simulator.report import TasteReport
from kuaisim.simulator.slate_effects import RepeatModel, repeat_kinds

_PERIODS = 16
"""The log is cut into this many periods of equally many rows, between which effects may move."""
_HOUR_MS = 3_600_000
_MAX_TASTES = 2**24
"""A feature or a context has tastes for only as many of its commonest values as keep a table of
users, or of items, within this size."""
_CONTEXT_STD, _REPEAT_STD, _LINK_STD, _INTERCEPT_STD = 2.0, 1.0, 3.0, 10.0
_MAX_DIFFERING = 0.1
"""Tied rows are duplicates if at most this share of the pairs that have a response differ."""
_LATER_ROWS = 20_000_000
_WARM_UP, _SETTLING = 5, 2
_SITE, _AGE, _ITEM = "site", "age", "item"

T = TypeVar("T", bound=SharedTerm)


def fit_posterior(
    dataset: Dataset,
    split: Split,
    catalogue: Catalogue,
    settings: PosteriorSettings,
    audiences: Tensor | None,
    on_epoch: OnEpoch,
    device: torch.device = CPU,
) -> ResponseFit:
    """Fit the model on `device`. Call this under `seeded`.

    `audiences` are the exposure model's (N, D) item vectors, if the logging policy personalised.
    """
    logged = dataset.rows.feedback[split.valid]
    split = moved(split, device)
    with on(device), torch.no_grad():
        audiences = moved(audiences, device)
        inference = _Inference(moved(dataset, device), split.test, audiences, settings)
        for epoch in inference.learn(split.train, settings.epochs):
            on_epoch(epoch, inference.predictions(split.valid).loss(logged.float()))
        validation = inference.predictions(split.valid).report(logged, dataset.behaviours.names)
        # The later parts start from a good posterior, so a very large log can do with less.
        epochs = min(settings.epochs, max(3, _LATER_ROWS // len(dataset.rows)))
        for _ in inference.learn(~split.test, epochs):
            pass
        # That a row repeats an item which got a response would give that response away.
        for_ranking = inference.predictions(split.test, knows_repeats=False)
        test = replace(for_ranking, scores=inference.predictions(split.test).scores)
        checked = inference.model(catalogue)
        for _ in inference.learn(torch.ones_like(split.test), epochs):
            pass
        return ResponseFit(
            model=inference.model(catalogue),
            checked_model=checked,
            validation=validation,
            test=test,
            test_for_ranking=for_ranking,
            repeats=inference.repeats(),
            taste=inference.report(),
        )


class _Inference:
    def __init__(
        self, dataset: Dataset, test: Tensor, audiences: Tensor | None, settings: PosteriorSettings
    ) -> None:
        self._dataset, self._audiences, self._settings = dataset, audiences, settings
        self._rows = rows = dataset.rows
        self._behaviours = len(dataset.behaviours)
        self._link = JointBehaviours(self._behaviours)
        self._kinds = repeat_kinds(dataset).to(torch.int8)
        self._is_first = rows.first_showings()
        self._weights = _row_weights(dataset, test)
        self._basic: list[Term] = []
        """The fixed effects, and then the users' and the items' main effects."""
        self._found: list[SharedTerm] = []
        """The terms that are there only because the rows show them."""
        sample = dataset.times[:: 1 + len(rows) // 2**18].sort().values
        self._period_ends = sample[torch.arange(1, _PERIODS) * len(sample) // _PERIODS]
        self._first_times = _first_times(dataset)

    def learn(self, known: Tensor, epochs: int) -> Iterator[int]:
        """Go on from the present posterior to that of the rows in this mask. Yield each epoch."""
        rows = self._rows
        self._known = known
        self._link.exclusions = find_exclusions(rows.feedback[known])
        # Whether an item is shown again often depends on the response, so only firsts count.
        users, items = covariates_of(self._dataset, known & self._is_first, self._audiences)
        if not self._basic:
            self._fixed = self._fixed_effects()
            self._users = MainEffects(rows.users, users, self._behaviours)
            self._items = MainEffects(rows.items, items, self._behaviours)
            # The contexts come first, or else the items would take part of their effect.
            for terms in ([self._fixed], [self._users, self._items]):
                self._basic += terms
                for _ in range(_WARM_UP):
                    self._sweep()
        self._users.effects.covariates, self._items.effects.covariates = users, items
        for factor in self._of_kind(Factor):
            factor.users.covariates, factor.items.covariates = users, items
        for _ in range(_SETTLING):
            self._sweep()
        self._add_tastes_and_trends()
        for _ in range(self._settings.width - len(self._of_kind(Factor))):
            factor = Factor("factor", self._users, self._items)
            if not self._add(factor, self._sweep()):
                break
        for epoch in range(1, epochs + 1):
            self._sweep()
            yield epoch

    def _of_kind(self, kind: type[T]) -> list[T]:
        return [term for term in self._found if type(term) is kind]

    def _sweep(self) -> Derivatives:
        """Update each term once, and return the derivatives that are left."""
        self._found = [term for term in self._found if not term.has_collapsed]
        derivatives = self._derivatives()
        for term in (*self._basic, *self._found):
            term.update(derivatives)
        return derivatives

    def _moments(self, terms: list[Term]) -> tuple[Tensor, Tensor]:
        means, variances = torch.zeros(2, self._behaviours, len(self._rows))
        for term in terms:
            term.add_to(means, variances)
        return means, variances

    def _is_free(self, behaviour: int) -> Tensor:
        """Mark the rows in which no exclusion has already decided this behaviour."""
        is_free = torch.ones_like(self._known)
        for exclusion in self._link.exclusions:
            if exclusion.later == behaviour:
                is_free &= self._rows.feedback[:, exclusion.earlier] != exclusion.earlier_occurs
        return is_free

    def _derivatives(self) -> Derivatives:
        """Overwrite the logits' moments with the derivatives, since both are large."""
        means, variances = self._moments([*self._basic, *self._found])
        skew = torch.zeros(len(self._rows))
        self._skews = torch.zeros(self._behaviours)
        for behaviour in range(self._behaviours):
            stds = variances[behaviour].clamp_min_(0).sqrt_()
            rates, slopes = torch.zeros(2, len(stds))
            for point, weight in QUADRATURE:
                at_point = means[behaviour].add(stds, alpha=point).sigmoid_()
                rates.add_(at_point, alpha=weight)
                slopes.addcmul_(at_point, 1 - at_point, value=weight)
            counts = self._weights * (self._known & self._is_free(behaviour))
            means[behaviour] = (self._rows.feedback[:, behaviour].float() - rates).mul_(counts)
            variances[behaviour] = slopes.mul_(counts)
            own_skew = rates.mul_(-2).add_(1).mul_(slopes)
            skew += own_skew
            self._skews[behaviour] = own_skew.sum() / slopes.sum().clamp_min(1e-20)
        return Derivatives(means, variances, skew.div_(variances.sum(0).clamp_min(1e-20)))

    # The terms

    def _fixed_effects(self) -> FixedEffects:
        """The codes are those of the contexts, of the two kinds of repeat and of the causes."""
        rows, causes = self._rows, self._link.causes
        first_repeat = self._dataset.contexts.n_codes
        columns = [] if rows.contexts is None else [rows.contexts.short()]
        columns.append((self._kinds >= 0) * (first_repeat + self._kinds.short()))
        columns.append(
            rows.feedback[:, :causes] * (first_repeat + 2 + torch.arange(causes).short())
        )
        ones = torch.ones(1, self._behaviours)
        prior_stds = [
            _CONTEXT_STD * ones.expand(first_repeat, -1),
            _REPEAT_STD * ones.expand(2, -1),
            _LINK_STD * self._link.allowed,
            _INTERCEPT_STD * ones,
        ]
        positives = rows.feedback[self._known].sum(0)
        intercepts = ((positives + 0.5) / (self._known.sum() + 1)).logit()
        return FixedEffects(torch.column_stack(columns), torch.cat(prior_stds), intercepts)

    def _add(self, term: SharedTerm, derivatives: Derivatives) -> bool:
        """Keep a further term if the rows show it, and return whether they do."""
        most_informative = int(derivatives.curvature.sum(1).argmax())
        leads = dict.fromkeys([most_informative, self._dataset.behaviours.primary_index])
        if not any(term.try_out(derivatives, lead) for lead in leads):
            return False
        term.update(derivatives)
        self._found.append(term)
        if isinstance(term, Trend) and term.name == _ITEM:
            # Each takes the other as known, so the trends would take all of the items' variance.
            self._items.effects.learns_own_variances = False
        return True

    def _add_tastes_and_trends(self) -> None:
        derivatives = self._sweep()
        present = {(type(term), term.name) for term in self._found}
        for term in self._possible_terms():
            if (type(term), term.name) not in present and self._add(term, derivatives):
                # It has to settle first, or else the next term could be found for its effect.
                for _ in range(_SETTLING):
                    del derivatives
                    derivatives = self._sweep()

    def _possible_terms(self) -> Iterator[SharedTerm]:
        dataset, rows = self._dataset, self._rows
        n_items = len(dataset.item_ids)
        if dataset.timed:
            # A change in every item's rate comes first, or else it would be put down to their age.
            yield Trend(_SITE, self._period(dataset.times), (_PERIODS, 1))
            ages = _age_steps(dataset.times - self._first_times[rows.items]).int()
            yield Trend(_AGE, ages, (int(ages.max()) + 1, 1))
            cells = self._period(dataset.times).mul_(n_items).add_(rows.items)
            yield Trend(_ITEM, cells, (_PERIODS, n_items))
        limit = max(8, _MAX_TASTES // max(rows.n_users, n_items))
        if rows.contexts is not None:
            for name, contexts in zip(dataset.contexts.values, rows.contexts.T, strict=True):
                codes = commonest_codes(contexts[self._known], limit)
                if len(codes):
                    yield ContextTaste(name, self._users, contexts, codes)
        for name in dataset.item_attributes.columns:
            marks = dataset.item_attributes.column(name).multi_hot[:, :limit]
            yield Taste(name, self._users, rows.items, marks)

    def _period(self, times: Tensor) -> Tensor:
        return torch.bucketize(times, self._period_ends, out_int32=True)

    # The results

    def predictions(self, held_out: Tensor, knows_repeats: bool = True) -> Predictions:
        """Predict the rows in this mask, each at its own time and in its own context."""
        terms = [self._users, self._items, *self._found]
        means, variances = (table[:, held_out].T for table in self._moments(terms))
        n_codes, coefficients = self._dataset.contexts.n_codes, self._fixed.coefficients
        if self._rows.contexts is not None:
            means += pad(coefficients[1:n_codes], (0, 0, 1, 0))[self._rows.contexts[held_out]].sum(
                1
            )
        if knows_repeats:
            shifts = pad(coefficients[n_codes : n_codes + 2], (0, 0, 1, 0))
            means += shifts[self._kinds[held_out].long() + 1]
        return Predictions(self._fitted_link(), means.cpu(), variances.clamp_min(0).cpu())

    def _fitted_link(self) -> JointBehaviours:
        coefficients = self._fixed.coefficients
        link = JointBehaviours(self._behaviours).requires_grad_(False)
        link.exclusions = self._link.exclusions
        link.bias.copy_(coefficients[-1])
        link.links.copy_(coefficients[self._dataset.contexts.n_codes + 2 : -1])
        return link.to(CPU)

    def model(self, catalogue: Catalogue) -> PosteriorModel:
        """Return the model as it stands at the time of the last row that it knows."""
        posterior = Posterior(*moved(list(self._posterior()), CPU))
        if not all(table.isfinite().all() for table in posterior):
            raise InputError("the fit diverged on this log. Fit it with --model recurrent.")
        link = self._fitted_link()
        tensors = posterior._asdict() | link.state_dict(prefix="link.")
        n_codes = self._dataset.contexts.n_codes
        if n_codes > 1:
            biases = pad(self._fixed.coefficients[1:n_codes], (0, 0, 1, 0))
            tensors["context_biases"] = biases.cpu()
        with CPU:
            model = PosteriorModel(catalogue, self._settings, "calibrated")
            model.load_state_dict(tensors)
            model.link.exclusions = link.exclusions
            return model.requires_grad_(False).eval()

    def _posterior(self) -> Posterior:
        users: list[tuple[Tensor, Tensor]] = []
        items: list[tuple[Tensor, Tensor]] = []
        loadings: list[Tensor] = []
        errors: list[float] = []

        def add_traits(means: Tensor, variances: Tensor, term: SharedTerm) -> None:
            users.append((means, variances))
            loadings.append(term.loadings.expand(means.shape[1], -1))
            errors.append(term.relative_error)

        def add_tastes(taste: Taste) -> None:
            effects = taste.effects
            add_traits(effects.means.view(taste.shape), effects.variances.view(taste.shape), taste)

        for factor in self._of_kind(Factor):
            add_traits(factor.users.means, factor.users.variances, factor)
            items.append((factor.items.means, factor.items.variances))
        for taste in self._of_kind(Taste):
            add_tastes(taste)
            design = taste.design()
            items.append((design, torch.zeros_like(design)))
        users.append((self._users.effects.means, self._users.effects.variances))
        items.append(self._item_biases())
        loadings.append(torch.eye(self._behaviours))
        errors.append(0.0)
        codes = [torch.zeros(0, dtype=torch.int64)]
        for of_context in self._of_kind(ContextTaste):
            add_tastes(of_context)
            codes.append(of_context.codes)

        user_means, user_variances = (torch.cat(parts, 1) for parts in zip(*users, strict=True))
        item_means, item_variances = (torch.cat(parts, 1) for parts in zip(*items, strict=True))
        terms = torch.cat([torch.full((len(part),), place) for place, part in enumerate(loadings)])
        return Posterior(
            user_means=user_means,
            user_stds=user_variances.clamp_min(0).sqrt(),
            item_means=item_means,
            item_stds=item_variances.clamp_min(0).sqrt(),
            loadings=torch.cat(loadings),
            context_codes=torch.cat(codes),
            terms=terms,
            term_errors=torch.tensor(errors)[terms],
            skews=self._skews,
            feature_stds=self._of_features().sqrt(),
            item_shrinkage=self._items.effects.shrinkage,
        )

    def _of_features(self) -> Tensor:
        """Return the variances of the item features' coefficients, by their codes."""
        effects = self._items.effects
        return pad(effects.uncertainties[1 : effects.covariates.n_codes], (0, 0, 1, 0))

    def _item_biases(self) -> tuple[Tensor, Tensor]:
        """Return the (N, F) means and variances of the items' effects at the last known time."""
        effects, codes = self._items.effects, self._dataset.item_attributes.codes
        # A world draws the features' part once, for all the items that have a feature.
        shared = embedding_bag(codes, self._of_features(), mode="sum") * effects.shrinkage.square()
        means, variances = effects.means, effects.variances - shared
        times, items = self._dataset.times[self._known], self._rows.items[self._known]
        now = end_time(times)
        for trend in self._of_kind(Trend):
            place: tuple[Tensor, int | slice]
            if trend.name == _AGE:  # An item that is older than any row's counts as that old.
                oldest = (times.minimum(now) - self._first_times[items]).max()
                place = _age_steps((now - self._first_times).minimum(oldest)), 0
            else:
                place = self._period(now), slice(None)
            means = means + trend.effects.means[place].outer(trend.loadings)
            variances = variances + trend.effects.variances[place].outer(trend.loadings.square())
        return means, variances

    def repeats(self) -> RepeatModel | None:
        first = self._dataset.contexts.n_codes
        shifts = self._fixed.coefficients[first : first + 2]
        return RepeatModel.of(self._kinds, shifts, self._dataset.behaviours.names)

    def report(self) -> TasteReport:
        """Measure each term by the standard deviation of what it adds to the primary logit."""
        primary = self._dataset.behaviours.primary_index

        def std(term: SharedTerm) -> float:
            means, variances = term.of_rows()
            has_term = (variances > 0) | (means != 0)
            total = means[has_term].var(correction=0) + variances[has_term].mean()
            return float(total.sqrt() * term.loadings[primary].abs())

        def of_main(term: MainEffects) -> float:
            means, variances = term.effects.means[:, primary], term.effects.variances[:, primary]
            return float((means.var(correction=0) + variances.mean()).sqrt())

        return TasteReport(
            factors=len(self._of_kind(Factor)),
            factor_std=math.hypot(*map(std, self._of_kind(Factor))),
            features={taste.name: std(taste) for taste in self._of_kind(Taste)},
            contexts={taste.name: std(taste) for taste in self._of_kind(ContextTaste)},
            user_std=of_main(self._users),
            item_std=of_main(self._items),
            trend_std=math.hypot(*(std(own) for own in self._of_kind(Trend) if own.name != _SITE)),
        )


def _first_times(dataset: Dataset) -> Tensor:
    """Return when each item was first shown, ignoring a few stray rows before the log's start."""
    start = -end_time(-dataset.times)
    counts = dataset.times >= start
    items, times = dataset.rows.items[counts], dataset.times[counts]
    firsts = start.repeat(len(dataset.item_ids))
    return firsts.scatter_reduce_(0, items, times, "amin", include_self=False)


def _age_steps(milliseconds: Tensor) -> Tensor:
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
