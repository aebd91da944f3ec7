"""The layout of the fidelity report, which both the terminal and the page show.

`sections` lists the report's sections in order. Each has a function below that yields its
sentences, tables and charts.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from kuaisim.envs.retention import RetentionSettings
from kuaisim.envs.session import SessionSettings
from kuaisim.reporting.fidelity.evidence import Evidence, mean_length
from kuaisim.reporting.fidelity.judgement import MODEL_NAMES, judge
from kuaisim.reporting.fidelity.weaknesses import MIN_POSITIVES, weaknesses
from kuaisim.reporting.page import LOG_AXIS, Bullets, Chart, Charts, Heading, Part, Series, render
from kuaisim.reporting.tables import Table, number
from kuaisim.simulator.report import (
    Accuracy,
    BehaviourReport,
    CorrectionReport,
    FitReport,
    ResponseReport,
    UnbiasedReport,
)
from kuaisim.simulator.response import KAPPA
from kuaisim.simulator.slate_effects import MIN_ROWS


@dataclass(frozen=True)
class PageOnly:
    """A chart, an explanation or a detail, which the terminal leaves out."""

    part: Part


Entry = str | Table | Bullets | PageOnly


@dataclass(frozen=True)
class Section:
    title: str
    entries: Iterable[Entry]
    is_conclusion: bool = False
    """The terminal prints such a section last, because that is what stays on the screen."""


def sections(evidence: Evidence) -> Iterator[Section]:
    """Yield the report's sections in the page's order. One without entries is not shown."""
    report, responses = evidence.report, evidence.report.responses
    yield Section("What it can be used for", _judgement(evidence))
    yield Section("Beside ordinary models", _ranking(report, evidence.primary))
    yield Section("Where it is poor", _weaknesses(evidence), is_conclusion=True)
    yield Section("The fit", _overview(evidence))
    if responses is not None:
        yield Section("What differs among users and items", _taste(responses, evidence.primary))
        yield Section("Checks on randomised rows", _randomised_checks(responses))
        yield Section("The selection correction", _correction(report))
        yield Section("Responses on the test rows", _test_responses(responses))
        yield Section("Responses on the unbiased rows", _unbiased_responses(responses.unbiased))
        yield Section("Drift over a long rollout", _drift(responses, evidence.primary))
    yield Section("Amounts", _amounts(report))
    yield Section("Sessions and returns", _sessions_and_returns(evidence))
    yield Section("What is fitted, and what is assumed", _fitted_and_assumed(evidence))


def fidelity_page(evidence: Evidence) -> str:
    """Return the report as an HTML page."""
    parts: list[Part] = []
    for section in sections(evidence):
        shown = [entry.part if isinstance(entry, PageOnly) else entry for entry in section.entries]
        if shown:
            parts.append(Heading(section.title))
        parts += shown
    return render(f"How far to trust the simulator of {evidence.simulator.name}", parts)


def fidelity_text(evidence: Evidence) -> Iterator[Table | str]:
    """Yield the report as lines and tables for a terminal."""
    for section in sorted(sections(evidence), key=lambda section: section.is_conclusion):
        shown = [entry for entry in section.entries if not isinstance(entry, PageOnly)]
        if shown:
            yield f"\n{section.title}:"
        for entry in shown:
            if isinstance(entry, Bullets):
                yield from entry.lines()
            else:
                yield entry


def _judgement(evidence: Evidence) -> Iterator[Entry]:
    judgement = judge(evidence)
    yield judgement.summary
    if judgement.uses:
        leads = [f"{use.job}: {use.answer}." for use in judgement.uses]
        yield Bullets([use.reason for use in judgement.uses], leads=leads)


def _ranking(report: FitReport, primary: str) -> Iterator[Entry]:
    ranking, choices = report.ranking, report.choices
    metric = f"precision@{choices.top}" if choices else "per-user AUC"
    subject = "Items that are new to a user" if choices else f"The ranking for {primary}"
    if ranking is None and choices is not None:
        scores = {"simulator": choices.precision, "recent popularity": choices.popularity_precision}
        rows = [[name, number(score)] for name, score in scores.items()]
        caption = f"{subject}, on the test rows of {choices.users:,} users"
        yield Table(["ranked by", metric], rows, caption)
    if ranking is None or ranking.score is None:
        return
    rows = [["simulator", number(ranking.score), ""]]
    for name, model in ranking.ordinary.items():
        lead = f"{ranking.score - model.score:+.4f} ± {(model.lead_high - model.lead_low) / 2:.4f}"
        rows.append([MODEL_NAMES[name], number(model.score), lead])
    caption = f"{subject}, on the test rows of {ranking.users:,} users"
    yield Table(["ranked by", metric, "simulator's lead"], rows, caption)
    yield PageOnly(
        "The ordinary models learn from every row but the test rows, and the validation rows "
        "choose their settings. Each lead has a 95% interval, paired over the users."
    )
    if ranking.sampled_users is not None:
        yield (
            f"The personalised models learned from a sample of {ranking.sampled_users:,} users, so "
            "they would do somewhat better with the whole log."
        )


_TEST_ROWS = {
    "days": "those of the last days",
    "last_rows": "each user's last 5",
    "last_share": "the last 15% of each user's",
}


def _overview(evidence: Evidence) -> Iterator[Entry]:
    simulator, report = evidence.simulator, evidence.report
    yield PageOnly(
        f"The {report.model} model, {report.preset} preset, seed {report.seed}; checksum "
        f"{simulator.checksum[:12]}."
    )
    yield (
        f"The simulator has {len(simulator.user_ids):,} users and {simulator.n_items:,} items. "
        f"The test rows are {_TEST_ROWS[report.split]}."
    )
    headers = ["", "rows", "from", "to"] if report.days["train"] else ["", "rows"]
    rows = [[part, f"{count:,}", *(report.days[part] or ())] for part, count in report.rows.items()]
    yield Table(headers, rows)
    if report.knows_test_rows:
        yield (
            "The saved simulator knows the whole log. The checks are of a fit that never saw the "
            "test rows."
        )
    if report.choices is not None:
        choices = report.choices
        source = "as stated." if choices.rate_is_stated else "assumed. State one as `random_rates`."
        yield (
            "The log has only positives, so the simulator is a model of which items each user "
            f"chooses. Its rate on random items is {choices.rate:g}, which is {source}"
        )
        yield PageOnly(
            "Such a log cannot show the effect of position, or when users leave. An item that the "
            "logging policy promoted looks like one that users want."
        )
    yield from map(PageOnly, report.notes)  # The terminal showed them before the fit began.


def _weaknesses(evidence: Evidence) -> Iterator[Entry]:
    found = weaknesses(evidence)
    yield Bullets(found, warn=True) if found else "No check found a weakness."


def _taste(responses: ResponseReport, primary: str) -> Iterator[Entry]:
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


def _randomised_checks(responses: ResponseReport) -> Iterator[Entry]:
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
        user_aucs = _side_by_side(predictor.user_auc for predictor in predictors)
        losses = _side_by_side(predictor.log_loss for predictor in predictors)
        rows.append([name, number(behaviour.logged_rate), _side_by_side(rates), user_aucs, losses])
    caption = "With / without the correction" if responses.correction else ""
    yield Table(["behaviour", "real rate", "rate", "per-user AUC", "log loss"], rows, caption)


def _correction(report: FitReport) -> Iterator[Entry]:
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


def _test_responses(responses: ResponseReport) -> Iterator[Entry]:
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


def _unbiased_responses(unbiased: UnbiasedReport | None) -> Iterator[Entry]:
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
        aucs = _side_by_side((predictor.auc for predictor in predictors), ".3f")
        user_aucs = _side_by_side((predictor.user_auc for predictor in predictors), ".3f")
        losses = _side_by_side(predictor.log_loss for predictor in predictors)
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
            row.append("" if other == name else _side_by_side(shares, ".3f"))
        rows.append(row)
    caption = "Co-occurrence: the share with the column's behaviour too, as logged / simulated"
    return Table(["of rows with", *behaviours], rows, caption)


def _drift(responses: ResponseReport, primary: str) -> Iterator[Entry]:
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


def _amounts(report: FitReport) -> Iterator[Entry]:
    if not report.amounts:
        return
    rows = [
        [
            name,
            _side_by_side([amount.logged.mean, amount.simulated.mean], ".4g"),
            _side_by_side([amount.logged.median, amount.simulated.median], ".4g"),
            _side_by_side([amount.logged.p90, amount.simulated.p90], ".4g"),
        ]
        for name, amount in report.amounts.items()
    ]
    caption = "On the test rows, as logged / simulated"
    yield Table(["amount", "mean", "median", "90th percentile"], rows, caption)


def _sessions_and_returns(evidence: Evidence) -> Iterator[Entry]:
    charts = []
    if evidence.logged_lengths is not None:
        if evidence.report.partial:
            yield (
                "The logged sessions and return gaps are of a partial log. They measure when one "
                "of its items was shown, not when the user came."
            )
        yield (
            f"A logged session has {mean_length(evidence.logged_lengths):.1f} items on average. In "
            "the session task, with items drawn from the log, one has "
            f"{mean_length(evidence.simulated_lengths):.1f}."
        )
        lengths = {"logged": evidence.logged_lengths, "simulated": evidence.simulated_lengths}
        series = [
            Series(name, counts.index.tolist(), (counts.cumsum() / counts.sum()).tolist())
            for name, counts in lengths.items()
        ]
        axes = LOG_AXIS, {"rangemode": "tozero"}
        charts.append(Chart("Session length", "items", "cumulative share", series, *axes))

    if evidence.depths is not None:
        yield (
            "With leave=fitted, the number of requests in a session is "
            f"{evidence.depth_distance:.3f} in total variation from that of the held-out sessions."
        )
        series = [
            Series(str(name), shares.index.tolist(), shares.tolist(), "bars")
            for name, shares in evidence.depths.head(20).items()
        ]
        charts.append(Chart("Session length with leave=fitted", "requests", "share", series))

    returns = evidence.report.returns
    if returns is not None and returns.logged_days and returns.simulated_days:
        yield (
            "Returns are for a held-out fifth of the users, simulated with λ = 0 and censored as "
            f"the log is. The total variation is {returns.total_variation:.3f}. A session's "
            f"log-likelihood is {returns.log_likelihood:.4f}, against "
            f"{returns.constant_log_likelihood:.4f} for one hazard for everyone on each day."
        )
        days = range(1, len(returns.logged_days) + 1)
        series = [
            Series("logged", days, returns.logged_days, "bars"),
            Series("simulated", days, returns.simulated_days, "bars"),
        ]
        charts.append(Chart("Return day", "days to next session", "share", series, {"dtick": 1}))
    if charts:
        yield PageOnly(Charts(charts, columns=2))


def _fitted_and_assumed(evidence: Evidence) -> Iterator[Entry]:
    # Release 0.1.0 had no exposure model, and did not look for these effects in a log either.
    if evidence.report.exposure is not None and evidence.report.preset != "paper":
        rows = [
            ["leaving", *_leaving(evidence)],
            ["position", *_positions(evidence)],
            ["a repeated item", *_repeats(evidence)],
        ]
        caption = "An env uses a fitted effect only with its setting"
        yield Table(["effect", "is", "setting", "from the log"], rows, caption)
    yield PageOnly(
        "By default an env assumes these. Vary each setting before you trust a conclusion."
    )
    yield PageOnly(Bullets(list(_assumptions(evidence.report))))


def _leaving(evidence: Evidence) -> list[str]:
    model = evidence.simulator.leave_model
    if model is None:
        return ["assumed", "", "needs the items shown in whole sessions"]
    slope = "no slope, as every request has a response"
    if model.slope is not None:
        slope = f"logit {model.slope:+.2f} x the share with {evidence.primary}"
    return ["fitted", "leave=fitted", f"{model.sessions:,} sessions; {slope}"]


def _positions(evidence: Evidence) -> list[str]:
    model, responses = evidence.simulator.position_model, evidence.report.responses
    if model is None or responses is None:
        return ["assumed", "", "needs the positions of the items shown"]
    primary = evidence.primary
    first, *later = model.shifts[primary]
    listed = ", ".join(f"{shift - first:+.2f}" for shift in later[:5])
    state = "fitted" if responses.test[primary].positives >= MIN_POSITIVES else "mostly noise"
    return [state, "positions=fitted", f"logit of {primary} against the first: {listed}"]


def _repeats(evidence: Evidence) -> list[str]:
    model, primary = evidence.simulator.repeat_model, evidence.primary
    if model is None:
        return ["assumed", "", f"needs {MIN_ROWS} repeats"]
    effects = {"after no response": model.after_no_response, "after response": model.after_response}
    listed = ", ".join(
        f"{effect.shifts[primary]:+.2f} {when}" for when, effect in effects.items() if effect.shifts
    )
    return ["fitted", "repeats=fitted", f"logit of {primary}: {listed}"]


def _assumptions(report: FitReport) -> Iterator[str]:
    session = SessionSettings()
    if report.preset == "paper":
        yield "Behaviours are independent, and each has a probability between .5 and .73."
        yield f"rho: {session.rho}. It scales a similarity that is at most 1/64, so it does little."
        yield "repeats: allowed, and kappa: 1. An item can be shown again at no cost."
        yield "The retention task ignores the return model above, and draws a geometric day."
    else:
        if report.correction is not None:
            yield (
                "selection_correction: 1. The share of the correction that is applied. Its match "
                "term rewards a policy for imitating the logging policy, whether or not that was "
                "right."
            )
        yield (
            f"rho: {session.rho}. An item is passed over with this probability, times its mean "
            "similarity to the rest of its slate."
        )
        yield f"repeats: {session.repeats}. A recently seen item gets no feedback."
        if report.responses is not None and report.responses.drift is not None:
            yield (
                f"kappa: {session.kappa}. After a request, a user keeps this share of their "
                "distance from where the episode began."
            )
        fitted = ""
        if report.returns is not None:
            fitted = f" The log puts it at {report.returns.fitted_lambda:.3f}."
        yield (
            f"lambda_: {RetentionSettings().lambda_:g}. Each day's return logit gains this, times "
            f"the session's mean L-reward less the log's.{fitted}"
        )
    yield (
        f"initial_temper: {session.initial_temper:g}. Temper falls by clip(2 - L-reward, 0, 2) a "
        "request, and the user leaves when it is below 1."
    )
    yield "The interaction filter favours users who return."


def _side_by_side(values: Iterable[float | None], spec: str = ".4f") -> str:
    return " / ".join(number(value, spec) for value in values)
