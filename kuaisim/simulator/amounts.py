"""The model of amounts, such as watch time or revenue, given the behaviours of the same row.

A row's class is its pattern of the few behaviours that say most about an amount. The amount is the
product of the user's, the item's and the context's factors for that class, and of a draw from the
class's logged residuals. `fit_amounts` finds them all.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from kuaisim.core.seeding import generator
from kuaisim.data.dataset import Dataset, Split
from kuaisim.data.history import Histories
from kuaisim.simulator.models.link import find_exclusions
from kuaisim.simulator.report import AmountReport, AmountSummary


@dataclass(frozen=True)
class AmountModel:
    """A amounts, each with C classes."""

    bits: Tensor
    """(F, A) what each behaviour adds to the number of a row's class."""
    users: Tensor
    """(U, A, C) factors."""
    items: Tensor
    """(N, A, C) mean amounts, for a user and a context whose factors are 1."""
    contexts: Tensor
    """(codes, A, C) factors for the codes of `Contexts`. Those of code 0 are 1."""
    residuals: Tensor
    """(A, C, Q) equally likely values, whose mean is 1."""
    class_shares: Tensor
    """(A, 1 + F, C) maps 1 and the behaviours' probabilities to those of the classes. The map is
    exact where each behaviour implies the one before it, as a purchase implies a click."""

    def draw(
        self, users: Tensor, slates: Tensor, feedback: Tensor, noise: Tensor, contexts: Tensor
    ) -> Tensor:
        """Return (B, K, A) amounts, given as many uniform numbers and (B or 1, columns) codes."""
        classes = (feedback @ self.bits).long()
        amounts = torch.arange(classes.shape[-1], device=classes.device)
        factors = (self.users[users] * self.contexts[contexts].prod(1)).mT
        means = factors.gather(1, classes) * self.items[slates[..., None], amounts, classes]
        return means * self.residuals[amounts, classes, (noise * self.residuals.shape[-1]).long()]

    def behaviours_needed(self, weights: Tensor) -> int:
        """Count the first behaviours, up to the last that affects an amount with a weight."""
        used = (self.bits @ weights.abs()).nonzero()
        return int(used.max()) + 1 if len(used) else 0

    def expected(
        self,
        weights: Tensor,
        users: Tensor,
        slates: Tensor | None,
        probabilities: Tensor,
        context: Tensor,
    ) -> Tensor:
        """Return the (B, K) expected sum of the amounts, with (A,) weights.

        `probabilities` are those of the first behaviours. With no `slates`, K is all N items.
        """
        total = probabilities.new_zeros(probabilities.shape[:2])
        for amount in weights.nonzero()[:, 0].tolist():
            table = self.class_shares[amount]
            shares = table[0] + probabilities @ table[1 : 1 + probabilities.shape[-1]]
            items = self.items[:, amount] if slates is None else self.items[slates, amount]
            factors = self.users[users, amount] * self.contexts[context, amount].prod(0)
            total += weights[amount] * (shares.clamp_min(0) * items * factors[:, None]).sum(-1)
        return total


_DRIVERS = 3
"""At most this many behaviours define an amount's classes."""
_CLASSES = 2**_DRIVERS
_QUANTILES = 256
_LEAST_GAIN = 0.005
"""A behaviour defines classes if it explains this share of an amount's remaining variance."""
_STDS = (0.1, 0.3, 1.0)
"""The priors of the users' and the items' log factors. The validation rows choose each."""
_SHARED_STD = 0.5
"""The prior of an item feature's log factors. A context's is twice as wide."""
_SWEEPS = 6
_MAX_ROWS = 1_000_000
_LARGEST_RATIO = 20
"""A row counts as at most this many times its mean, so that one huge order moves no factor far."""


_Gates = dict[int, bool]
"""Maps each behaviour that can rule an amount out to the value at which the amount is always 0."""


class _Factor(NamedTuple):
    codes: Tensor
    """(R,) each row's value of the factor."""
    size: int
    std: float


class _Priors(NamedTuple):
    """The standard deviations of the users' and the items' log factors."""

    user: float
    item: float


def fit_amounts(dataset: Dataset, split: Split) -> tuple[AmountModel | None, AmountModel | None]:
    """Return the model of the whole log, and the checked one, which never saw the test rows.

    Both are None if the log has no amounts.
    """
    if dataset.rows.amounts is None:
        return None, None
    is_used = torch.ones_like(split.test)
    if dataset.positives_only:
        # The choice model is of first choices, and a regular order is often far larger.
        is_used = dataset.rows.first_showings()

    def sample(mask: Tensor) -> Tensor:
        index = mask.nonzero()[:, 0]
        return index[torch.randperm(len(index), generator=generator(0, "amounts"))[:_MAX_ROWS]]

    amounts = range(dataset.rows.amounts.shape[1])
    known = sample(is_used & ~split.test)
    rows = dataset.rows.select(known)
    priors = [_Regression(dataset, rows, amount).choose(split.valid[known]) for amount in amounts]

    def fitted_on(rows: Histories) -> AmountModel:
        parts = [_Regression(dataset, rows, amount).tables(priors[amount]) for amount in amounts]
        tables = {}
        for name in parts[0]:
            amount_axis = 0 if name in ("residuals", "class_shares") else 1
            tables[name] = torch.stack([part[name] for part in parts], amount_axis).float()
        return AmountModel(**tables)

    return fitted_on(dataset.rows.select(sample(is_used))), fitted_on(rows)


def amount_report(
    model: AmountModel, names: tuple[str, ...], rows: Histories, feedback: Tensor, seed: int
) -> dict[str, AmountReport]:
    """Compare these rows' amounts with simulated ones, given (R, draws, F) simulated feedback."""
    assert rows.amounts is not None
    draws = feedback.shape[1]
    noise = torch.rand(len(rows), draws, len(names), generator=generator(seed, "amounts"))
    contexts = rows.users.new_zeros(1, 0) if rows.contexts is None else rows.contexts.long()
    drawn = model.draw(rows.users, rows.items[:, None].expand(-1, draws), feedback, noise, contexts)

    def summary(values: Tensor) -> AmountSummary:
        median, high = np.quantile(values.numpy(), [0.5, 0.9]).tolist()
        return AmountSummary(float(values.double().mean()), median, high)

    return {
        name: AmountReport(summary(rows.amounts[:, index]), summary(drawn[..., index]))
        for index, name in enumerate(names)
    }


class _Regression:
    """The fit of one amount to some rows."""

    def __init__(self, dataset: Dataset, rows: Histories, amount: int) -> None:
        assert rows.amounts is not None
        self._dataset, self._rows = dataset, rows
        self._values = rows.amounts[:, amount].double()
        self._gates = _gates(rows.feedback, self._values)
        feedback = rows.feedback.double()
        if dataset.positives_only:
            self._bits = feedback.new_ones(1)
        else:
            self._bits = _class_bits(feedback, self._values, self._gates)
        self._classes = (feedback @ self._bits).long()
        self._features = dataset.item_attributes.codes.T.long()
        self._contexts = [] if rows.contexts is None else list(rows.contexts.T.long())

    def choose(self, valid: Tensor) -> _Priors:
        """Return the priors under which the other rows best predict those in the (R,) mask."""

        @cache
        def loss(priors: _Priors) -> float:
            means = self._regress(priors, ~valid)[0]
            ratios = (self._values / means).clamp_max(_LARGEST_RATIO)
            return float(ratios.add(means.log())[valid].sum())

        # The items' prior is chosen first, with the users' at its middle value.
        item_std = min((_Priors(_STDS[1], std) for std in _STDS), key=loss).item
        return min((_Priors(std, item_std) for std in _STDS), key=loss)

    def tables(self, priors: _Priors) -> dict[str, Tensor]:
        """Fit all the rows, and return the amount's slice of each table of `AmountModel`."""
        rows, values, classes, contexts = self._rows, self._values, self._classes, self._contexts
        means, effects = self._regress(priors, torch.ones(len(rows), dtype=torch.bool))
        *shared_effects, user_effects, item_effects = effects
        context_effects = shared_effects[: len(contexts)]
        feature_effects = shared_effects[len(contexts) :]

        # An item's factor takes in those of its features and of the commonest context.
        items = item_effects + sum(
            effect[codes] for effect, codes in zip(feature_effects, self._features, strict=True)
        )
        of_contexts = torch.zeros(self._dataset.contexts.n_codes, _CLASSES, dtype=torch.float64)
        for effect, codes in zip(context_effects, contexts, strict=True):
            present = codes.unique()
            of_contexts[present] = effect[present] - effect[0]
            items = items + effect[0]
        users, items, of_contexts = user_effects.exp(), items.exp(), of_contexts.exp()

        # Each class is scaled so that its rows' total is the logged one.
        fitted = users[rows.users, classes] * items[rows.items, classes]
        for codes in contexts:
            fitted *= of_contexts[codes, classes]
        logged, modelled = classes.bincount(values, _CLASSES), classes.bincount(fitted, _CLASSES)
        items *= logged / modelled.clamp_min(1e-30)
        ratios = values / means
        residuals = torch.stack([_bin_means(ratios[classes == own]) for own in range(_CLASSES)])
        stand_ins = _stand_ins(classes, self._bits, self._gates)
        return {
            "bits": self._bits,
            "users": users[:, stand_ins],
            "items": items[:, stand_ins],
            "contexts": of_contexts[:, stand_ins],
            "residuals": residuals[stand_ins],
            "class_shares": _class_shares(self._bits, rows.feedback.double(), classes, self._gates),
        }

    def _regress(self, priors: _Priors, used: Tensor) -> tuple[Tensor, list[Tensor]]:
        rows, n_codes = self._rows, self._dataset.contexts.n_codes
        factors = [_Factor(codes, n_codes, 2 * _SHARED_STD) for codes in self._contexts]
        for codes in self._features:
            factors.append(_Factor(codes[rows.items], int(codes.max()) + 1, _SHARED_STD))
        factors.append(_Factor(rows.users, rows.n_users, priors.user))
        factors.append(_Factor(rows.items, len(self._dataset.item_ids), priors.item))
        return _regress(self._values, self._classes, factors, used)


def _gates(feedback: Tensor, values: Tensor) -> _Gates:
    """Find the behaviours without which, or with which, the amount is always 0.

    A gate that another implies is left out. If an amount needs a purchase, and a purchase needs a
    click, then only the purchase is a gate.
    """
    # Each exclusion becomes two outcomes, and an outcome is a column's index with its value.
    exclusions = find_exclusions(torch.column_stack([feedback, values > 0]))
    pairs = [(exclusion[:2], exclusion[2:]) for exclusion in exclusions]
    excluded = {frozenset(pair) for pair in pairs}
    has_amount = (feedback.shape[1], True)
    found = [earlier for earlier, later in pairs if later == has_amount]
    gates: _Gates = {}
    for behaviour, value in sorted(found, key=lambda gate: (feedback[:, gate[0]] != gate[1]).sum()):
        others = ({(behaviour, value), (other, not closed)} for other, closed in gates.items())
        if len(gates) < _DRIVERS and not any(pair in excluded for pair in others):
            gates[behaviour] = value
    return gates


def _class_bits(feedback: Tensor, values: Tensor, gates: _Gates) -> Tensor:
    """Choose the behaviours that define the classes: the gates, and then others one at a time."""
    values = values.clamp_max(_LARGEST_RATIO * values.sum() / (values > 0).sum().clamp_min(1))

    def error(bits: Tensor) -> float:
        classes = (feedback @ bits).long()
        means = classes.bincount(values) / classes.bincount().clamp_min(1)
        return float((values - means[classes]).square().sum())

    bits = feedback.new_zeros(feedback.shape[1])
    for place, behaviour in enumerate(gates):
        bits[behaviour] = 2**place
    for place in range(len(gates), min(_DRIVERS, len(bits))):
        options = torch.eye(len(bits), dtype=bits.dtype)[bits == 0] * 2**place + bits
        best = min(options, key=error)
        if error(best) >= (1 - _LEAST_GAIN) * error(bits):
            break
        bits = best
    return bits


def _regress(
    values: Tensor, classes: Tensor, factors: list[_Factor], used: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Fit on the `used` rows. Return every row's mean, and each factor's (size, C) log effects."""
    weights = used.double()
    counts = classes.bincount(weights, _CLASSES).clamp_min(1)
    levels = classes.bincount(values * weights, _CLASSES) / counts
    means = levels.clamp_min(1e-9)[classes]
    effects = [values.new_zeros(factor.size * _CLASSES) for factor in factors]
    indices = [factor.codes * _CLASSES + classes for factor in factors]
    for _ in range(_SWEEPS):  # Each factor in turn takes a bounded step of Fisher scoring.
        ratios = (values / means).clamp_max(_LARGEST_RATIO)
        centres = (classes.bincount(ratios * weights, _CLASSES) / counts).clamp_min(1e-9)
        means *= centres[classes]
        variances = classes.bincount((ratios / centres[classes] - 1).square() * weights, _CLASSES)
        precisions = weights * (levels > 0)[classes] / (variances / counts).clamp_min(0.01)[classes]
        for factor, effect, index in zip(factors, effects, indices, strict=True):
            errors = (values / means).clamp_max(_LARGEST_RATIO) - 1
            gradient = index.bincount(errors * precisions, len(effect)) - effect / factor.std**2
            curvature = index.bincount(precisions, len(effect)) + factor.std**-2
            step = (gradient / curvature).clamp(-1, 1)
            effect += step
            means *= step.exp()[index]
    return means, [effect.view(-1, _CLASSES) for effect in effects]


def _bin_means(ratios: Tensor) -> Tensor:
    """Return the means of Q equally likely bins, scaled to a mean of 1. They keep a long tail."""
    if not ratios.any():
        return ratios.new_ones(_QUANTILES)
    totals = pad(ratios.sort().values.cumsum(0), (1, 0)).numpy()
    edges = np.interp(np.linspace(0, len(ratios), _QUANTILES + 1), np.arange(len(totals)), totals)
    return torch.tensor(np.diff(edges) * _QUANTILES / totals[-1])


def _stand_ins(classes: Tensor, bits: Tensor, gates: _Gates) -> Tensor:
    """Map each class that the log lacks to the nearest that it has.

    The class of no behaviour stays itself, as does one that a gate closes. Without rows, it is 0.
    """
    present = classes.unique().tolist()

    def stand_in(own: int) -> int:
        is_closed = any(bool(own & int(bits[gate])) == closed for gate, closed in gates.items())
        if is_closed or not own:
            return own
        return int(min(present, key=lambda other: (other ^ own).bit_count()))

    return torch.tensor([stand_in(own) for own in range(_CLASSES)])


def _class_shares(bits: Tensor, feedback: Tensor, classes: Tensor, gates: _Gates) -> Tensor:
    """Regress the classes on their behaviours, to give an amount's `class_shares`.

    A row with no behaviour is added, so that the map covers it even if the log has none.
    """
    table = pad(feedback * (bits > 0), (1, 0), value=1)
    table = torch.cat([table, torch.eye(1, table.shape[1], dtype=table.dtype)])
    needed = [behaviour for behaviour, closed in gates.items() if not closed]
    if needed:  # Without the behaviour that the amount needs, no column may predict any of it.
        table = table * ~table[table[:, 1 + needed[0]] == 0].any(0)
    targets = one_hot(pad(classes, (0, 1)), _CLASSES).double()
    shares: Tensor = torch.linalg.pinv(table.T @ table) @ (table.T @ targets)
    return shares
