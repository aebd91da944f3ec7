"""The response model of a log of positives, and its fit: which items each user chooses."""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag, pad

from kuaisim.core.seeding import generator
from kuaisim.core.settings import Settings
from kuaisim.data.dataset import Dataset, Split
from kuaisim.data.history import Histories
from kuaisim.data.prepare import MIN_INTERACTIONS
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.exposure import ExposureModel, TwoTowers, weighted_sample
from kuaisim.simulator.observation import HISTORY
from kuaisim.simulator.popularity import Decay, Timeline, best_decay
from kuaisim.simulator.report import ChoiceReport
from kuaisim.simulator.response import Preset, ResponseModel, State, select
from kuaisim.simulator.slate_effects import MIN_ROWS, RepeatEffect, RepeatModel
from kuaisim.simulator.solvers import minimise

RANK = 64


class ChoiceModel(ResponseModel):
    """An item's logit is a level plus log p(i | u), the share of the user's choices that it has.

    p is a softmax of the item's log popularity and two weighted scores. One is that of the exposure
    model's towers. The other is log(1 + x), where x is how much more than its popularity a
    truncated SVD of the log expects of the item. A user's taste comes from the distinct items of
    their logged rows, so it does not change in an episode.
    """

    name = "choice"

    weights: Tensor
    """(2,) those of the towers' score and of the SVD's."""
    log_shares: Tensor
    trend: Tensor
    """(4,) what gave `log_shares`: a `Decay`, and the powers of the recent and the all-time counts.
    It is zero if release 0.2.0 fitted the model, which then never saw the test rows."""
    level: Tensor
    svd_inputs: Tensor
    """(N, RANK) vectors, whose mean over a user's items is that user's."""
    svd_scales: Tensor
    """(N,) what turns an item's product with a user's mean into x."""

    def __init__(self, catalogue: Catalogue, settings: Settings, preset: Preset) -> None:
        super().__init__(catalogue, settings, preset)
        self.towers = TwoTowers(catalogue.user_attributes, catalogue.item_attributes, primary=0)
        self.register_buffer("weights", torch.zeros(2))
        self.register_buffer("log_shares", torch.zeros(catalogue.n_items))
        self.register_buffer("trend", torch.zeros(4))
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("svd_inputs", torch.zeros(catalogue.n_items, RANK))
        self.register_buffer("svd_scales", torch.zeros(catalogue.n_items))
        self.register_load_state_dict_pre_hook(_read_earlier_format)  # type: ignore[no-untyped-call]

    def train(self, mode: bool = True) -> "ChoiceModel":
        self._vectors = self.towers.vectors().detach()
        return super().train(mode)

    def start(self, histories: Histories) -> State:
        rows = histories.select(histories.first_showings())
        state = {
            "queries": self.towers.queries(rows),
            "means": embedding_bag(rows.items, self.svd_inputs, rows.starts, mode="mean"),
        }
        items, log_weights = weighted_sample(self.log_shares.exp())
        totals = []
        for users in torch.arange(rows.n_users).split(256):
            logits = self.scores(select(state, users), items) @ self.weights + log_weights
            totals.append(logits.logsumexp(1))
        return state | {"offsets": -torch.cat(totals)}

    def scores(self, state: State, items: Tensor | None) -> Tensor:
        """Return the two (B, K, 2) scores of (B, K) items, of (K,) items for all, or of all N."""

        def products(users: Tensor, table: Tensor) -> Tensor:
            if items is None or items.dim() == 1:
                return users @ (table if items is None else table[items]).T
            return embedding(items, table).bmm(users[..., None])[..., 0]

        scales = self.svd_scales if items is None else self.svd_scales[items]
        excess = products(state["means"], self.svd_inputs).mul_(scales).relu_().log1p_()
        return torch.stack([products(state["queries"], self._vectors), excess], 2)

    def log_choices(self, state: State, slates: Tensor | None) -> Tensor:
        """Return log p(i | u) for (B, K) items, or with shape (B, N) for None."""
        log_shares = self.log_shares if slates is None else self.log_shares[slates]
        return self.scores(state, slates) @ self.weights + log_shares + state["offsets"][:, None]

    def probabilities(self, state: State, slates: Tensor | None, behaviours: int) -> Tensor:
        return (self.log_choices(state, slates) + self.level).sigmoid()[..., None]

    def draw(self, state: State, slates: Tensor, noise: Tensor) -> Tensor:
        return (noise < self.probabilities(state, slates, 1)).float()


def _read_earlier_format(model: ChoiceModel, tensors: dict[str, Tensor], *_: Any) -> None:
    """Release 0.2.0 stored each item's scaled vector in place of its scale, and no trend."""
    if "svd_outputs" in tensors:
        scales = tensors.pop("svd_outputs").abs().sum(1) / tensors["svd_inputs"].abs().sum(1)
        tensors |= {"svd_scales": scales.nan_to_num(0, 0), "trend": model.trend}


DEFAULT_RATE = 0.01
"""The rate on uniformly drawn items that is assumed where the description states none."""
TOP = 30
_PERIODS = 8
"""The saved model learns to predict this many spans of the validation rows, each from its start."""
_WEIGHT_STD = 0.3
_MAX_SCORES = 2**24
"""Users are sampled so that at most about this many of their scores are in memory."""
_RANDOM_PAIRS = (1024, 256)
"""The level is solved on this many users, with this many uniformly drawn items each."""


def stated_rate(dataset: Dataset) -> float:
    return dataset.random_rates.get(dataset.behaviours.primary, DEFAULT_RATE)


def with_choice_rates(catalogue: Catalogue, rate: float) -> Catalogue:
    """Replace the logged rates, which are all 1, by those that popularity and `rate` imply."""
    shares = (catalogue.item_counts + 0.5) / (catalogue.item_counts + 0.5).sum()
    rates = (shares.log() + _level(shares.log(), rate)).sigmoid()[:, None]
    amounts = None if catalogue.item_amounts is None else catalogue.item_amounts * rates
    return replace(catalogue, base_rates=shares @ rates, item_rates=rates, item_amounts=amounts)


def fit_choices(
    dataset: Dataset, split: Split, catalogue: Catalogue, exposure: ExposureModel
) -> tuple[ChoiceModel, ChoiceModel]:
    """Return the model of the whole log, and the checked one, which never saw the test rows.

    The first is calibrated to predict what is chosen next, and the second to predict as far ahead
    as the test rows lie. Both use the exposure model's towers. Call this under `seeded`.
    """
    first, everyone = dataset.rows.first_showings(), torch.ones(catalogue.n_users)
    checked, model = _around(exposure, catalogue), _around(exposure, catalogue)
    _fit_svd(checked, dataset.rows.select(split.train), everyone)
    at_once = [_Period(first & split.train, first & split.valid)]
    checked.weights, checked.trend = _calibrate(checked, dataset, split, at_once)
    in_turn = _periods(dataset, split, first) or at_once
    model.weights, model.trend = _calibrate(checked, dataset, split, in_turn)
    for fitted, known in ((checked, dataset.select(~split.test)), (model, dataset)):
        _fit_popularity(fitted, known)
        _fit_svd(fitted, known.rows, everyone)
        _fit_level(fitted, known)
    return model, checked


def refit_choices(
    original: ChoiceModel,
    dataset: Dataset,
    split: Split,
    catalogue: Catalogue,
    exposure: ExposureModel,
) -> ChoiceModel:
    """Keep the calibration, and fit the rest to a bootstrap of the users. Call under `seeded`."""
    model = _around(exposure, catalogue)
    model.weights, model.trend = original.weights, original.trend
    user_weights = torch.empty(catalogue.n_users).exponential_()
    if original.trend.any():
        _fit_popularity(model, dataset, user_weights[dataset.rows.users])
        _fit_svd(model, dataset.rows, user_weights)
    else:
        model.log_shares = original.log_shares
        _fit_svd(model, dataset.rows.select(~split.test), user_weights)
    _fit_level(model, dataset)
    return model


def _around(exposure: ExposureModel, catalogue: Catalogue) -> ChoiceModel:
    model = ChoiceModel(catalogue, Settings(), "calibrated")
    model.towers = exposure.towers
    return model.eval()


def _fit_popularity(model: ChoiceModel, dataset: Dataset, weights: Tensor | None = None) -> None:
    timeline = Timeline.of(dataset, dataset.rows.first_showings(), weights)
    decay, powers = model.trend.split(2)
    logits = powers @ timeline.log_counts(Decay(*decay.tolist()))
    # A negative power would favour the items without a row, which only later rows show to exist.
    known = timeline.counts() > 0
    model.log_shares = logits.where(known, logits.minimum(logits[known].min())).log_softmax(0)


def _fit_level(model: ChoiceModel, dataset: Dataset) -> None:
    users = torch.randint(len(dataset.user_ids), _RANDOM_PAIRS[:1])
    items = torch.randint(len(dataset.item_ids), _RANDOM_PAIRS)
    logits = model.log_choices(select(model.start(dataset.rows), users), items)
    model.level = torch.tensor(_level(logits, stated_rate(dataset)))


def _fit_svd(model: ChoiceModel, rows: Histories, user_weights: Tensor) -> None:
    """Factorise who chose what, with active users and popular items weighted down."""
    rows = rows.select(rows.first_showings())
    n_items = len(model.log_shares)
    counts = rows.items.bincount(minlength=n_items) + 0.5
    scales = counts[:, None] ** 0.25
    values = (user_weights / rows.lengths)[rows.users].sqrt() / scales[rows.items, 0]
    places = torch.stack([rows.users, rows.items])
    shape = (rows.n_users, n_items)
    matrix = torch.sparse_coo_tensor(places, values, shape, check_invariants=False)
    # With nearly as many factors as items, the SVD would only repeat each user's own items.
    rank = max(1, min(RANK, min(shape) // 16))
    axes = torch.svd_lowrank(matrix, min(rank + 8, *shape), niter=3)[2][:, :rank]
    axes = pad(axes, (0, RANK - rank))
    model.svd_inputs = axes / scales
    model.svd_scales = counts.sum() / counts.sqrt()


class _Period(NamedTuple):
    """(R,) masks of first choices: those that a forecast counts, and those that it predicts."""

    earlier: Tensor
    later: Tensor


def _periods(dataset: Dataset, split: Split, first: Tensor) -> list[_Period]:
    """Cut the validation rows into spans of time. Return none if the log has no times."""
    times, valid = dataset.times, first & split.valid
    if not (dataset.timed and valid.any()):
        return []
    ordered = times[valid].sort().values
    starts = ordered[torch.arange(_PERIODS) * len(ordered) // _PERIODS].unique().tolist()
    periods = [
        _Period(first & ~split.test & (times < start), valid & (times >= start) & (times < end))
        for start, end in pairwise([*starts, int(ordered[-1]) + 1])
    ]
    return [period for period in periods if period.earlier.any()]


def _calibrate(
    model: ChoiceModel, dataset: Dataset, split: Split, periods: list[_Period]
) -> tuple[Tensor, Tensor]:
    """Return the `weights` and the `trend` that best predict each period from the rows before it.

    `model` has been fitted to the training rows.
    """
    rows, n_items = dataset.rows, len(dataset.item_ids)
    state = model.start(rows.select(split.train))
    # An item with fewer rows than the filter asks for is here only because it is chosen later.
    least = rows.items.bincount().min().clamp(1, MIN_INTERACTIONS)
    knowns = [rows.items[earlier].bincount(minlength=n_items) >= least for earlier, _ in periods]
    decay = Decay()
    if dataset.timed:
        decay = best_decay(
            (Timeline.of(dataset, earlier), known, rows.items[later])
            for (earlier, later), known in zip(periods, knowns, strict=True)
        )
    tables = []
    for (earlier, later), known in zip(periods, knowns, strict=True):
        timeline = Timeline.of(dataset, earlier)
        chosen = rows.select(later & known[rows.items])
        users = _sample(chosen, 8 * len(periods) * n_items)
        closed = _marks(rows.select(earlier | split.train), users, n_items) | ~known
        scores = model.scores(select(state, users), None)
        tables.append((scores, timeline.log_counts(decay), closed, _marks(chosen, users, n_items)))
    prior = torch.tensor([0.0, 0, 1, 0])
    weights = prior.clone().requires_grad_()

    def loss() -> Tensor:
        total = (weights - prior).square().sum() / (2 * _WEIGHT_STD**2)
        for scores, counts, closed, chose in tables:
            logits = (scores @ weights[:2] + weights[2:] @ counts).masked_fill(closed, -1e9)
            total = total - logits.log_softmax(1)[chose].sum()
        return total

    minimise([weights], loss, tolerance=1e-2)
    of_scores, powers = weights.detach().split(2)
    return of_scores, torch.cat([torch.tensor(decay), powers])


def choice_report(model: ChoiceModel, dataset: Dataset, split: Split) -> ChoiceReport:
    """Rank the items that are new to each user, and count those that they chose on test rows."""
    past, later = dataset.rows.select(~split.test), dataset.rows.select(split.test)
    users = _sample(later, len(dataset.item_ids))
    had, chose = (_marks(rows, users, len(dataset.item_ids)) for rows in (past, later))
    top = min(TOP, had.shape[1])

    def precision(scores: Tensor) -> float:
        best = scores.expand_as(had).masked_fill(had, -torch.inf).topk(top).indices
        return float((chose & ~had).gather(1, best).float().mean())

    return ChoiceReport(
        rate=stated_rate(dataset),
        rate_is_stated=bool(dataset.random_rates),
        users=len(users),
        top=top,
        precision=precision(model.log_choices(select(model.start(past), users), None)),
        popularity_precision=precision(model.log_shares),
        repeat_share=float((chose & had).sum() / chose.sum()),
    )


def fit_choice_repeats(model: ChoiceModel, dataset: Dataset, split: Split) -> RepeatModel | None:
    """Compare how often the validation rows repeat a recent item with how often the model would."""
    past, later = dataset.rows.select(split.train), dataset.rows.select(split.valid)
    n_items = len(dataset.item_ids)
    users = _sample(later, n_items)
    recent = _marks(past.select(past.ages < HISTORY), users, n_items)
    chose = _marks(later, users, n_items)
    repeats = int((recent & chose).sum())
    if repeats < MIN_ROWS:
        return None
    logits = model.log_choices(select(model.start(past), users), None)
    inside = logits.masked_fill(~recent, -torch.inf).logsumexp(1)
    outside = logits.masked_fill(recent, -torch.inf).logsumexp(1)
    shift = _level((inside - outside).repeat_interleave(chose.sum(1)), repeats / int(chose.sum()))
    return RepeatModel(
        after_no_response=RepeatEffect(rows=0, shifts=None),  # Every logged row is a response.
        after_response=RepeatEffect.of(repeats, [shift], dataset.behaviours.names),
    )


def _level(logits: Tensor, rate: float) -> float:
    """Find by bisection what to add to the logits, so that their mean probability is `rate`."""
    low, high = -50.0, 50.0
    for _ in range(30):
        middle = (low + high) / 2
        if (logits + middle).sigmoid().mean() < rate:
            low = middle
        else:
            high = middle
    return low


def _sample(rows: Histories, n_items: int) -> Tensor:
    users: Tensor = rows.users.unique()
    order = torch.randperm(len(users), generator=generator(0, "choices"))
    return users[order[: max(2, _MAX_SCORES // n_items)]].sort().values


def _marks(rows: Histories, users: Tensor, n_items: int) -> Tensor:
    """Return (B, N) booleans that mark the items in the rows of these sorted users."""
    rows = rows.select(torch.isin(rows.users, users))
    marks = torch.zeros(len(users), n_items, dtype=torch.bool)
    marks[torch.searchsorted(users, rows.users), rows.items] = True
    return marks
