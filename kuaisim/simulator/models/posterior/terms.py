"""The terms whose sum is a logged row's logit, and how each of them learns from the rows.

Values of rows have the shape (F, R), so that each behaviour's are contiguous. No term keeps more
than a number or two for each row, which bounds the memory of a fit.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kuaisim.simulator.models.posterior.effects import (
    SMALLEST_STD,
    Covariates,
    Evidence,
    MovingEffects,
    NormalEffects,
    SkewedEffects,
)


@dataclass(frozen=True)
class Derivatives:
    """Those of the rows' expected log-likelihood in their logits. A row left out has zeros."""

    gradient: Tensor
    """(F, R). A term that changes updates it in place, so that the next term sees the change."""
    curvature: Tensor
    """(F, R) minus the second derivative."""
    skew: Tensor
    """(R,) the third derivative over the second, which is 1 - 2p for a single behaviour."""


def totals(index: Tensor, values: Tensor, size: int) -> Tensor:
    """Sum (R,) values by their index. Single precision would lose a sum of millions."""
    if not index.is_cpu:  # A GPU's `bincount` cannot add in a fixed order.
        return values.new_zeros(size).double().index_add_(0, index, values.double()).float()
    return index.bincount(values.double(), size).float()


class Term(ABC):
    @abstractmethod
    def add_to(self, means: Tensor, variances: Tensor) -> None:
        """Add its posterior means and variances to those of the rows' (F, R) logits."""

    @abstractmethod
    def update(self, derivatives: Derivatives) -> None:
        """Improve its posterior, given those of the other terms."""


class _ByBehaviour(Term):
    """A table with a column for each behaviour, from which each logged row takes one row."""

    def __init__(self, index: Tensor) -> None:
        self.index = index

    @property
    @abstractmethod
    def means(self) -> Tensor: ...

    @abstractmethod
    def _learn(self, evidence: Evidence) -> None: ...

    def _add(self, table: Tensor, to: Tensor) -> None:
        for column, values in zip(table.T.contiguous(), to, strict=True):
            values += column.index_select(0, self.index)

    def update(self, derivatives: Derivatives) -> None:
        before = self.means
        gradient, precision = (
            torch.stack([totals(self.index, values, len(before)) for values in table], 1)
            for table in (derivatives.gradient, derivatives.curvature)
        )
        self._learn(Evidence(precision, gradient + precision * before))
        changes = (before - self.means).T.contiguous()
        for behaviour, change in enumerate(changes):
            derivatives.gradient[behaviour].addcmul_(
                derivatives.curvature[behaviour], change.index_select(0, self.index)
            )


class FixedEffects(_ByBehaviour):
    """A regression on what a row has in common with very many others, such as its context."""

    def __init__(self, codes: Tensor, prior_stds: Tensor, intercepts: Tensor) -> None:
        """`codes` are (R, S). The (P, F) `prior_stds` end with those of the (F,) `intercepts`."""
        index = torch.zeros(len(codes), dtype=torch.int64)
        for column in codes.T:
            index = (index * len(prior_stds) + column).unique(return_inverse=True)[1]
        super().__init__(index.int())
        patterns = codes.new_zeros(int(index.max()) + 1, codes.shape[1])
        patterns[index] = codes
        ones, groups = torch.ones(len(patterns), 1), torch.arange(len(prior_stds))
        self._covariates = Covariates(patterns.long(), ones, groups)
        self._prior_variances = prior_stds.square().clamp_min(1e-12)
        self.coefficients = torch.zeros_like(prior_stds)
        self.coefficients[-1] = intercepts

    @property
    def means(self) -> Tensor:
        return self._covariates.times(self.coefficients)

    def add_to(self, means: Tensor, variances: Tensor) -> None:
        self._add(self.means, means)

    def _learn(self, evidence: Evidence) -> None:
        start = self.coefficients
        step = self._covariates.regress(evidence, start, self._prior_variances, steps=20)[0] - start
        largest = self._covariates.times(step).abs().amax(0)
        self.coefficients = start + step / (largest / 2).clamp_min(1)


class MainEffects(_ByBehaviour):
    """Each user's, or each item's, effect on each behaviour."""

    def __init__(self, index: Tensor, covariates: Covariates, behaviours: int) -> None:
        super().__init__(index)
        self.effects = NormalEffects(covariates, behaviours, std=0.5, may_vanish=False)

    @property
    def means(self) -> Tensor:
        return self.effects.means

    def add_to(self, means: Tensor, variances: Tensor) -> None:
        self._add(self.effects.means, means)
        self._add(self.effects.variances, variances)

    def _learn(self, evidence: Evidence) -> None:
        self.effects.update(evidence)


_MAX_LOADING = 1.0
"""With a larger loading, one step of a term could make a rare behaviour common, and diverge."""


class SharedTerm(Term):
    """One number for each row, which every behaviour's logit gains with a loading of its own.

    So the common behaviours inform the rare ones.
    """

    loadings: Tensor

    def __init__(self, name: str) -> None:
        self.name = name
        self.relative_error = 0.0
        """The standard error of a factor by which the whole term could be multiplied."""

    def try_out(self, derivatives: Derivatives, lead: int) -> bool:
        """Start the term on what the others leave unexplained. Return whether the rows show it.

        Only the `lead` behaviour is asked, and its loading stays 1. A user's biases of several
        behaviours are correlated, which together would look like a taste.
        """
        self._lead = lead
        self.loadings = torch.eye(len(derivatives.gradient))[lead]
        return self._is_shown(derivatives)

    @abstractmethod
    def _is_shown(self, derivatives: Derivatives) -> bool: ...

    @property
    @abstractmethod
    def has_collapsed(self) -> bool:
        """Whether it has since become too small to keep."""

    @abstractmethod
    def of_rows(self) -> tuple[Tensor, Tensor]:
        """Return the number's (R,) means and variances."""

    @abstractmethod
    def _learn(self, gradient: Tensor, curvature: Tensor, derivatives: Derivatives) -> None:
        """Take the (R,) derivatives in the number. The gradient may be overwritten."""

    def _projected(self, derivatives: Derivatives) -> tuple[Tensor, Tensor]:
        return self.loadings @ derivatives.gradient, self.loadings.square() @ derivatives.curvature

    def add_to(self, means: Tensor, variances: Tensor) -> None:
        own_means, own_variances = self.of_rows()
        means.addr_(self.loadings, own_means)
        variances.addr_(self.loadings.square(), own_variances)

    def update(self, derivatives: Derivatives) -> None:
        gradient, curvature = derivatives.gradient, derivatives.curvature
        before, earlier_loadings = self.of_rows()[0], self.loadings
        self._learn(*self._projected(derivatives), derivatives)
        means, variances = self.of_rows()
        explained = curvature @ means.square()
        if len(self.loadings) > 1:  # This is a ridge regression of each behaviour on the number.
            linear = gradient @ means + self.loadings * (curvature @ (means * before))
            loadings = linear / (explained + curvature @ variances + 1)
            self.loadings = loadings.clamp(-_MAX_LOADING, _MAX_LOADING)
            self.loadings[self._lead] = 1
        self.relative_error = float(explained @ self.loadings.square() + 4) ** -0.5
        for behaviour, values in enumerate(gradient):
            change = before * earlier_loadings[behaviour]
            values.addcmul_(curvature[behaviour], change.sub_(means * self.loadings[behaviour]))


class Taste(SharedTerm):
    """Each user's taste for each of V values, such as an item's tags or a row's context."""

    effects: SkewedEffects

    def __init__(self, name: str, users: MainEffects, owners: Tensor, marks: Tensor) -> None:
        """Row r has the values that `marks[owners[r]]` marks, among (E, V) booleans."""
        super().__init__(name)
        self._main_effects, self._users, self._owners = users.effects, users.index, owners
        self.shape = (len(users.means), marks.shape[1])
        counts = marks.sum(1, keepdim=True)
        is_marked, values = marks.byte().topk(max(1, int(counts.max())))
        self._values = values.int()
        # Whatever the number of an item's values, a user's taste for it has the same variance.
        self._weights = is_marked / counts.clamp_min(1).sqrt()

    def design(self) -> Tensor:
        """Return the (E, V) weights with which each owner takes a user's tastes."""
        empty = torch.zeros(len(self._values), self.shape[1])
        return empty.scatter_(1, self._values.long(), self._weights)

    def _is_shown(self, derivatives: Derivatives) -> bool:
        gradient, curvature = self._projected(derivatives)
        precision = self._totals(curvature, power=2)
        bias_variance = self._main_effects.own_variances[self._lead]
        precision *= self._own_shares(precision, curvature, bias_variance, torch.zeros(()))
        evidence = Evidence(precision, self._totals(gradient, power=1))
        effects = SkewedEffects.if_supported(evidence)
        if effects is not None:
            self.effects = effects
        return effects is not None

    @property
    def has_collapsed(self) -> bool:
        return bool(self.effects.prior_variance < SMALLEST_STD**2)

    def of_rows(self) -> tuple[Tensor, Tensor]:
        means, variances = torch.zeros(2, len(self._users))
        for cells, weights in self._slots():
            means.addcmul_(self.effects.means.index_select(0, cells), weights)
            variances.addcmul_(self.effects.variances.index_select(0, cells), weights.square())
        return means, variances

    def _learn(self, gradient: Tensor, curvature: Tensor, derivatives: Derivatives) -> None:
        precision = self._totals(curvature, power=2)
        curvatures = derivatives.curvature.sum(1)
        weights = self.loadings * curvatures / (self.loadings.square() @ curvatures)
        bias_variance = self._main_effects.own_variances @ weights.square()
        shares = self._own_shares(precision, curvature, bias_variance, self.effects.prior_variance)
        # A row's several values all move at once, so each takes only a part of the step.
        overlaps = self._weights.sum(1).index_select(0, self._owners)
        self.effects.update(
            self._totals(gradient, power=1),
            precision.mul_(shares),
            self._totals(curvature * derivatives.skew, power=3).mul_(shares),
            damping=self._totals(curvature * overlaps, power=1),
        )

    def _own_shares(
        self, precision: Tensor, curvature: Tensor, bias_variance: Tensor, taste_variance: Tensor
    ) -> Tensor:
        """Return the share of each cell's precision that is left if its user's bias is unknown.

        With few rows for each user, the bias takes up much of a taste. If it were treated as known,
        what remains would look like less than noise, and no taste would ever be found.
        """
        precision = precision.view(self.shape)
        passed_on = precision / (1 + precision * taste_variance)
        unmarked = (totals(self._users, curvature, len(precision)) - precision.sum(1)).clamp_min(0)
        of_bias = 1 / bias_variance + unmarked + passed_on.sum(1)
        from_elsewhere = (of_bias[:, None] - passed_on).clamp_min(1e-3)
        return (1 / (1 + precision / from_elsewhere)).flatten()

    def _slots(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each row's cell of the table and its weight, for its first value and so on."""
        for values, weights in zip(self._values.T, self._weights.T, strict=True):
            cells = values.contiguous().index_select(0, self._owners)
            cells.add_(self._users, alpha=self.shape[1])
            yield cells, weights.contiguous().index_select(0, self._owners)

    def _totals(self, values: Tensor, power: int) -> Tensor:
        result = torch.zeros(self.shape[0] * self.shape[1])
        for cells, weights in self._slots():
            result += totals(cells, weights.pow_(power).mul_(values), len(result))
        return result


class ContextTaste(Taste):
    """Each user's effect of some values of a context, beside their bias in the commonest one."""

    def __init__(self, name: str, users: MainEffects, contexts: Tensor, codes: Tensor) -> None:
        """`contexts` are the (R,) rows' codes of one column, and `codes` those with an effect."""
        marks = torch.arange(int(contexts.max()) + 1)[:, None] == codes
        super().__init__(name, users, contexts.contiguous(), marks)
        self.codes = codes


class Trend(SharedTerm):
    """An effect of each of E entities, which moves over T periods."""

    effects: MovingEffects

    def __init__(self, name: str, cells: Tensor, shape: tuple[int, int]) -> None:
        """A row of period t and entity e has the cell t * E + e."""
        super().__init__(name)
        self._cells, self._shape = cells, shape

    def _is_shown(self, derivatives: Derivatives) -> bool:
        gradient, curvature = self._projected(derivatives)
        evidence = Evidence(self._totals(curvature), self._totals(gradient))
        effects = MovingEffects.if_supported(evidence)
        if effects is not None:
            self.effects = effects
        return effects is not None

    @property
    def has_collapsed(self) -> bool:
        return self.effects.std < SMALLEST_STD

    def of_rows(self) -> tuple[Tensor, Tensor]:
        means, variances = self.effects.means.view(-1), self.effects.variances.view(-1)
        return means.index_select(0, self._cells), variances.index_select(0, self._cells)

    def _learn(self, gradient: Tensor, curvature: Tensor, derivatives: Derivatives) -> None:
        precision = self._totals(curvature)
        linear = self._totals(gradient).addcmul_(precision, self.effects.means)
        self.effects.update(Evidence(precision, linear))

    def _totals(self, values: Tensor) -> Tensor:
        return totals(self._cells, values, self._shape[0] * self._shape[1]).view(self._shape)


_POWER_STEPS, _TRIAL_STEPS = 20, 16
_SMALLEST_FACTOR = 0.01
"""A factor whose posterior means add less than this to a typical logit has collapsed."""


class Factor(SharedTerm):
    """The product of a user's and an item's value of one latent factor.

    Factors are added one at a time, as in empirical Bayes matrix factorisation (Wang and Stephens,
    2021). One that the rows do not support collapses to zero, so there is no rank to choose.
    """

    def __init__(self, name: str, users: MainEffects, items: MainEffects) -> None:
        """It has the rows and the covariates of these main effects."""
        super().__init__(name)
        self._indices = users.index, items.index
        self.users = NormalEffects(users.effects.covariates, 1, std=1.0, may_vanish=True)
        self.items = NormalEffects(items.effects.covariates, 1, std=0.4, may_vanish=True)

    def _is_shown(self, derivatives: Derivatives) -> bool:
        """Start from the residuals' leading singular vector, and see whether it survives."""
        gradient, curvature = self._projected(derivatives)
        users, items = self._indices
        user_weights = totals(users, curvature, len(self.users.means))
        item_weights = totals(items, curvature, len(self.items.means))
        user_weights += user_weights.mean() + 1e-6
        item_weights += item_weights.mean() + 1e-6
        of_items = torch.randn(len(item_weights))
        for _ in range(_POWER_STEPS):
            of_users = totals(users, gradient * of_items.index_select(0, items), len(user_weights))
            of_users /= user_weights
            of_items = totals(items, gradient * of_users.index_select(0, users), len(item_weights))
            of_items /= item_weights
            of_items /= (of_items.square() @ item_weights / item_weights.sum()).sqrt() + 1e-20
        self.items.means = 0.4 * of_items[:, None].clamp(-3, 3)
        # In a large, sparse log that vector is mostly noise. The factor then shrinks to almost
        # nothing before the covariates find its direction, so it is judged only at the end.
        for _ in range(_TRIAL_STEPS):
            self._learn(gradient, curvature, derivatives)
        if self.has_collapsed:
            return False
        # `_learn` changed only a copy of the gradient.
        change = self.of_rows()[0]
        for values, own, loading in zip(
            derivatives.gradient, derivatives.curvature, self.loadings, strict=True
        ):
            values.addcmul_(own, change * -loading)
        return True

    @property
    def has_collapsed(self) -> bool:
        size = self.users.means.square().mean() * self.items.means.square().mean()
        return bool(size < _SMALLEST_FACTOR**2)

    def of_rows(self) -> tuple[Tensor, Tensor]:
        users, user_variances = _gathered(self.users, self._indices[0])
        items, item_variances = _gathered(self.items, self._indices[1])
        variances = user_variances.mul_(item_variances.addcmul(items, items))
        return users * items, variances.addcmul_(item_variances, users.square())

    def _learn(self, gradient: Tensor, curvature: Tensor, derivatives: Derivatives) -> None:
        sides = list(zip((self.users, self.items), self._indices, strict=True))
        for (effects, index), other in zip(sides, reversed(sides), strict=True):
            means, variances = _gathered(*other)
            before, size = effects.means, len(effects.means)
            weighted = curvature * means
            of_means = totals(index, weighted * means, size)[:, None]
            of_variances = totals(index, variances.mul_(curvature), size)[:, None]
            linear = totals(index, gradient * means, size)[:, None] + of_means * before
            effects.update(Evidence(of_means + of_variances, linear))
            gradient.addcmul_(weighted, (before - effects.means)[:, 0].index_select(0, index))


def _gathered(effects: NormalEffects, index: Tensor) -> tuple[Tensor, Tensor]:
    means, variances = effects.means[:, 0], effects.variances[:, 0]
    return means.index_select(0, index), variances.index_select(0, index)
