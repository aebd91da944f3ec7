"""What an `Inference` yields: its predictions, the model that an env steps, and its reports."""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from kuaisim.core.devices import CPU, moved
from kuaisim.core.errors import InputError
from kuaisim.data.dataset import DAY_MS, end_time
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.models.link import JointBehaviours
from kuaisim.simulator.models.posterior.inference import AGE, SITE, Inference, age_steps
from kuaisim.simulator.models.posterior.model import Posterior, PosteriorModel
from kuaisim.simulator.models.posterior.terms import (
    ContextTaste,
    Factor,
    MainEffects,
    SharedTerm,
    Taste,
    Trend,
)
from kuaisim.simulator.models.results import Predictions
from kuaisim.simulator.report import TasteReport
from kuaisim.simulator.slate_effects import RepeatModel


def predictions(fitted: Inference, held_out: Tensor, knows_repeats: bool = True) -> Predictions:
    """Predict the rows in this mask, each at its own time and in its own context."""
    terms = [fitted.users, fitted.items, *fitted.found]
    means, variances = (table[:, held_out].T for table in fitted.moments(terms))
    coefficients = fitted.coefficients
    if fitted.rows.contexts is not None:
        means += coefficients.contexts[fitted.rows.contexts[held_out]].sum(1)
    if knows_repeats:
        means += pad(coefficients.repeats, (0, 0, 1, 0))[fitted.kinds[held_out].long() + 1]
    return Predictions(_fitted_link(fitted), means.cpu(), variances.clamp_min(0).cpu())


def _fitted_link(fitted: Inference) -> JointBehaviours:
    link = JointBehaviours(fitted.behaviours).requires_grad_(False)
    link.exclusions = fitted.link.exclusions
    link.bias.copy_(fitted.coefficients.intercepts)
    link.links.copy_(fitted.coefficients.links)
    return link.to(CPU)


def model_of(fitted: Inference, catalogue: Catalogue) -> PosteriorModel:
    """Return the model as it stands at the time of the last row that it knows."""
    posterior = Posterior(*moved(list(_posterior(fitted)), CPU))
    if not all(table.isfinite().all() for table in posterior):
        raise InputError("the fit diverged on this log. Fit it with --model recurrent.")
    link = _fitted_link(fitted)
    tensors = posterior._asdict() | link.state_dict(prefix="link.")
    if fitted.dataset.contexts.n_codes > 1:
        tensors["context_biases"] = fitted.coefficients.contexts.cpu()
    with CPU:
        model = PosteriorModel(catalogue, fitted.settings, "calibrated")
        model.load_state_dict(tensors)
        model.link.exclusions = link.exclusions
        return model.requires_grad_(False).eval()


def _posterior(fitted: Inference) -> Posterior:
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

    for factor in fitted.of_kind(Factor):
        add_traits(factor.users.means, factor.users.variances, factor)
        items.append((factor.items.means, factor.items.variances))
    taste_codes = [0] * len(items)
    names = fitted.dataset.item_attributes.names
    for taste in fitted.of_kind(Taste):
        add_tastes(taste)
        own = [code for code, name in enumerate(names, 1) if name.startswith(f"{taste.name}=")]
        taste_codes += own[: taste.shape[1]]
        design = taste.design()
        items.append((design, torch.zeros_like(design)))
    users.append((fitted.users.effects.means, fitted.users.effects.variances))
    bias_means, bias_variances, ageing = _item_biases(fitted)
    items.append((bias_means, bias_variances))
    loadings.append(torch.eye(fitted.behaviours))
    errors.append(0.0)
    codes = [torch.zeros(0, dtype=torch.int64)]
    for of_context in fitted.of_kind(ContextTaste):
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
        skews=fitted.skews,
        feature_stds=_of_features(fitted).sqrt(),
        item_shrinkage=fitted.items.effects.shrinkage,
        taste_codes=torch.tensor(taste_codes, dtype=torch.int64),
        item_ageing=ageing,
    )


def _of_features(fitted: Inference) -> Tensor:
    """Return the variances of the item features' coefficients, by their codes."""
    effects = fitted.items.effects
    return pad(effects.uncertainties[1 : effects.covariates.n_codes], (0, 0, 1, 0))


def _item_biases(fitted: Inference) -> tuple[Tensor, Tensor, Tensor]:
    """Return the items' (N, F) means, variances and `item_ageing` at the last known time."""
    effects, codes = fitted.items.effects, fitted.dataset.item_attributes.codes
    # A world draws the features' part once, for all the items that have a feature.
    shared = embedding_bag(codes, _of_features(fitted), mode="sum") * effects.shrinkage.square()
    means, variances = effects.means, effects.variances - shared
    times, items = fitted.dataset.times[fitted.known], fitted.rows.items[fitted.known]
    now, ageing = end_time(times), torch.zeros_like(means)
    for trend in fitted.of_kind(Trend):
        place: tuple[Tensor, int | slice]
        if trend.name == AGE:  # An item that is older than any row's counts as that old.
            ages = times.minimum(now) - fitted.first_times[items]
            place = age_steps((now - fitted.first_times).minimum(ages.max())), 0
            is_fresh = ages < ages.min().clamp_min(0) + DAY_MS
            when_fresh = trend.effects.means[age_steps(ages[is_fresh])].mean()
            ageing = (trend.effects.means[place] - when_fresh).outer(trend.loadings)
        else:
            place = fitted.period(now), slice(None)
        means = means + trend.effects.means[place].outer(trend.loadings)
        variances = variances + trend.effects.variances[place].outer(trend.loadings.square())
    return means, variances, ageing


def repeat_model(fitted: Inference) -> RepeatModel | None:
    shifts = fitted.coefficients.repeats
    return RepeatModel.of(fitted.kinds, shifts, fitted.dataset.behaviours.names)


def taste_report(fitted: Inference) -> TasteReport:
    """Measure each term by the standard deviation of what it adds to the primary logit."""
    primary = fitted.dataset.behaviours.primary_index

    def std(term: SharedTerm) -> float:
        means, variances = term.of_rows()
        has_term = (variances > 0) | (means != 0)
        total = means[has_term].var(correction=0) + variances[has_term].mean()
        return float(total.sqrt() * term.loadings[primary].abs())

    def of_main(term: MainEffects) -> float:
        means, variances = term.effects.means[:, primary], term.effects.variances[:, primary]
        return float((means.var(correction=0) + variances.mean()).sqrt())

    return TasteReport(
        factors=len(fitted.of_kind(Factor)),
        factor_std=math.hypot(*map(std, fitted.of_kind(Factor))),
        features={taste.name: std(taste) for taste in fitted.of_kind(Taste)},
        contexts={taste.name: std(taste) for taste in fitted.of_kind(ContextTaste)},
        user_std=of_main(fitted.users),
        item_std=of_main(fitted.items),
        trend_std=math.hypot(*(std(own) for own in fitted.of_kind(Trend) if own.name != SITE)),
    )
