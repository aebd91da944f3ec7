"""The fidelity report's sections on how well the simulator predicts users' responses."""

from collections.abc import Iterator, Mapping

from kuaisim.reporting.page import (
    Chart,
    Charts,
    Entry,
    PageOnly,
    Part,
    Series,
)
from kuaisim.reporting.tables import Table, number, side_by_side
from kuaisim.simulator.report import (
    Accuracy,
    BehaviourReport,
    CorrectionReport,
    FitReport,
    ResponseReport,
    UnbiasedReport,
)
from kuaisim.simulator.response import KAPPA


def taste_effects(responses: ResponseReport, primary: str) -> Iterator[Entry]:
    taste = responses.taste
    if taste is None:
        return
    effects = {"item": taste.item_std, "user": taste.user_std}
    if taste.trend_std:
        effects["item, over time"] = taste.trend_std
    effects |= {f"user x {name}": std for name, std in taste.features.items()}
    if taste.factors:
        effects[f"user x item, {taste.factors} latent factor(s)"] = taste.factor_std
    effects |= {f"user x {name} (context)": std for name, std in taste.contexts.items()}
    rows = [[name, f"{std:.2f}"] for name, std in effects.items()]
    caption = f"The effects that the fit found, in logits of {primary}"
    yield Table(["effect of", "standard deviation"], rows, caption)


def randomised_checks(responses: ResponseReport) -> Iterator[Entry]:
    """Compare the simulator with the rows that no recommender chose, if there are any."""
    unbiased = responses.unbiased
    if unbiased is None:
        return
    count = f"{unbiased.rows:,}"
    if responses.correction is None:
        yield f"No recommender chose the items of these {count} unbiased rows."
    elif unbiased.randomised:
        yield f"These {count} randomised rows are of users whose random rows the fit did not use."
    else:
        yield (
            f"There are no randomised rows. These {count} unbiased rows are a dense block of some "
            "users and items, not a random sample, so they test the correction but do not fit it."
        )
    rows = []
    for name, behaviour in unbiased.behaviours.items():
        rates: list[float | None] = [behaviour.simulated_rate]
        predictors = [behaviour.simulator]
        if responses.correction is not None and behaviour.uncorrected is not None:
            rates.append(behaviour.uncorrected_rate)
            predictors.append(behaviour.uncorrected)
        user_aucs = side_by_side(predictor.user_auc for predictor in predictors)
        losses = side_by_side(predictor.log_loss for predictor in predictors)
        rows.append([name, number(behaviour.logged_rate), side_by_side(rates), user_aucs, losses])
    caption = "With / without the correction" if responses.correction else ""
    yield Table(["behaviour", "real rate", "rate", "per-user AUC", "log loss"], rows, caption)


def selection_correction(report: FitReport) -> Iterator[Entry]:
    yield PageOnly(
        "The response model predicts the response to items that the logging policy chose. For an "
        "item that another policy chooses, each logit gains a level, a weight times how well the "
        "item matches what the logging policy shows this user, and a weight times the item's log "
        "popularity."
    )
    correction, exposure = report.correction, report.exposure
    if correction is None or exposure is None:
        yield "This simulator has no selection correction, so its rates are probably too high."
        return
    yield _correction_source(correction)
    if not exposure.personal:
        yield (
            "The validation rows show no sign that the logging policy personalised, so the "
            "correction has no term for how well an item matches a user."
        )
    elif exposure.auc is not None:
        yield (
            "The exposure model tells a user's test item from an equally popular one with an AUC "
            f"of {exposure.auc:.3f}."
        )
    rows = []
    for name, terms in correction.terms.items():
        texts = {term: f"{value:+.2f}" for term, value in terms.items()}
        if correction.standard_errors is not None:
            for term, error in correction.standard_errors[name].items():
                texts[term] += f" ± {1.96 * error:.2f}"
        rates = correction.random_rates[name], correction.uncorrected_rates[name]
        rows.append([name, *texts.values(), *map(number, rates)])
    headers = ["behaviour", "level", "match", "popularity", "random items' rate", "uncorrected"]
    yield Table(headers, rows)
    if report.context:
        context = ", ".join(f"{name}={value}" for name, value in report.context.items())
        yield f"An env serves the commonest context, {context}, unless env.context names another."


def _correction_source(correction: CorrectionReport) -> str:
    if correction.source == "randomised_rows":
        return f"The selection correction is fitted on {correction.rows:,} randomised rows."
    if correction.source == "default":
        return (
            "The selection correction cannot set the level of the rates, because the log has "
            "neither `random_rates` nor a `random_log` of 500 rows or more. So absolute rates are "
            "probably too high. The weight of the match is an assumption."
        )
    stated = ", ".join(f"{name} {rate:g}" for name, rate in correction.stated_rates.items())
    text = (
        "The selection correction's level is solved from the stated rates of random items: "
        f"{stated}. Matching them is calibration, not evidence. The weight of the match is an "
        "assumption."
    )
    settled = {*correction.stated_rates, *correction.exempt}
    others = [name for name in correction.terms if name not in settled]
    if others:
        text += f" No rate is stated for {', '.join(others)}, which may stay too high."
    return text


def on_test_rows(responses: ResponseReport) -> Iterator[Entry]:
    yield (
        "The two-means baseline is a logistic regression on the item's mean and the user's running "
        "mean. Only what the simulator gains over it can be personal taste."
    )
    yield PageOnly(
        "Per-user AUC compares one user's items at one moment and in one context, as a recommender "
        "must. A lower log loss is better. The logging policy chose these items, so the correction "
        "is not applied."
    )
    yield _response_summary(responses.test)
    yield from map(PageOnly, _response_details(responses.test))


def on_unbiased_rows(unbiased: UnbiasedReport | None) -> Iterator[Entry]:
    if unbiased is not None:
        yield PageOnly("These are the unbiased rows above, predicted as an env predicts them.")
        yield PageOnly(_response_summary(unbiased.behaviours))
        yield from map(PageOnly, _response_details(unbiased.behaviours))


def _response_summary(behaviours: Mapping[str, BehaviourReport]) -> Table:
    rows = [
        [
            name,
            f"{behaviour.positives:,}",
            number(behaviour.logged_rate),
            number(behaviour.simulated_rate),
            number(behaviour.simulator.auc),
            number(behaviour.two_means.auc),
        ]
        for name, behaviour in behaviours.items()
    ]
    headers = ["behaviour", "positives", "logged rate", "simulated rate", "AUC", "two-means AUC"]
    return Table(headers, rows)


def _response_details(behaviours: Mapping[str, BehaviourReport]) -> Iterator[Part]:
    rows = []
    for name, behaviour in behaviours.items():
        predictors = _predictors(behaviour).values()
        aucs = side_by_side((predictor.auc for predictor in predictors), ".3f")
        user_aucs = side_by_side((predictor.user_auc for predictor in predictors), ".3f")
        losses = side_by_side(predictor.log_loss for predictor in predictors)
        rows.append([name, aucs, user_aucs, losses])
    caption = "Each metric as simulator / two means / item mean"
    yield Table(["behaviour", "AUC", "per-user AUC", "log loss"], rows, caption)

    yield "Calibration. Rows are binned by prediction, and a rare behaviour has fewer bins."
    charts = [_calibration(name, behaviour) for name, behaviour in behaviours.items()]
    yield Charts(charts, columns=4)
    if len(behaviours) > 1:
        yield _co_occurrence(behaviours)


def _predictors(behaviour: BehaviourReport) -> dict[str, Accuracy]:
    return {
        "simulator": behaviour.simulator,
        "two means": behaviour.two_means,
        "item mean": behaviour.item_mean,
    }


def _calibration(name: str, behaviour: BehaviourReport) -> Chart:
    series = []
    for label, predictor in _predictors(behaviour).items():
        predicted = [point.predicted for point in predictor.calibration]
        series.append(Series(label, predicted, [point.logged for point in predictor.calibration]))
    ends = [0, max(value for line in series for value in line.x)]
    return Chart(name, "predicted", "logged", [*series, Series("perfect", ends, ends, "dashes")])


def _co_occurrence(behaviours: Mapping[str, BehaviourReport]) -> Table:
    rows = []
    for name, behaviour in behaviours.items():
        row = [name]
        for other in behaviours:
            shares = behaviour.logged_given[other], behaviour.simulated_given[other]
            row.append("" if other == name else side_by_side(shares, ".3f"))
        rows.append(row)
    caption = "Co-occurrence: the share with the column's behaviour too, as logged / simulated"
    return Table(["of rows with", *behaviours], rows, caption)


def rollout_drift(responses: ResponseReport, primary: str) -> Iterator[Entry]:
    drift = responses.drift
    if drift is None:
        return
    yield (
        f"Over {drift.items} items drawn from the log, the users' mean probability of {primary} "
        f"goes from {drift.propensity_before:.3f} to {drift.propensity_after:.3f}. Across users, "
        f"its correlation with what it was is {number(drift.correlation, '.2f')}."
    )
    yield PageOnly(
        "Each line is the users' mean probability of the behaviour on fixed probe items, and "
        "should stay level. It need not start at the logged rate, in which active users count for "
        "more, and contexts are mixed."
    )
    charts = []
    for name, behaviour in responses.test.items():
        logged = [behaviour.logged_rate, behaviour.logged_rate]
        series = [
            Series(f"with mean reversion, κ = {KAPPA}", drift.requests, drift.rates[name]),
            Series("without it, κ = 1", drift.requests, drift.free_rates[name]),
            Series("logged rate", [0, drift.requests[-1]], logged, "dashes"),
        ]
        charts.append(Chart(name, "requests", "rate", series, y_axis={"rangemode": "tozero"}))
    yield PageOnly(Charts(charts, columns=4))


def amounts(report: FitReport) -> Iterator[Entry]:
    if not report.amounts:
        return
    rows = [
        [
            name,
            side_by_side([amount.logged.mean, amount.simulated.mean], ".4g"),
            side_by_side([amount.logged.median, amount.simulated.median], ".4g"),
            side_by_side([amount.logged.p90, amount.simulated.p90], ".4g"),
        ]
        for name, amount in report.amounts.items()
    ]
    caption = "On the test rows, as logged / simulated"
    yield Table(["amount", "mean", "median", "90th percentile"], rows, caption)
