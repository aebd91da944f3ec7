"""The fidelity report, as a page."""

from collections.abc import Iterator, Mapping
from typing import Any

from kuaisim.envs.retention import RetentionSettings
from kuaisim.envs.session import SessionSettings
from kuaisim.reporting.fidelity import findings, selection
from kuaisim.reporting.fidelity.evidence import Evidence, mean_length
from kuaisim.reporting.fidelity.weaknesses import PARTIAL_LOG, weaknesses
from kuaisim.reporting.page import LOG_AXIS, Bullets, Chart, Charts, Heading, Part, Series, render
from kuaisim.reporting.tables import Table, number
from kuaisim.simulator.response import KAPPA

_PREDICTORS = {"": "simulator", "two_means_": "two means", "item_mean_": "item mean"}
_METRICS = {
    "auc": ("AUC", ".3f"),
    "user_auc": ("per-user AUC", ".3f"),
    "log_loss": ("log loss", ".4f"),
}
_CORRECTION = (
    "selection_correction: 1. The share of the correction that is applied. Its match term rewards "
    "a policy for imitating the platform, whether or not the platform was right."
)


def fidelity_page(evidence: Evidence) -> str:
    return render(f"How far to trust the simulator of {evidence.simulator.name}", _parts(evidence))


def _parts(evidence: Evidence) -> Iterator[Part]:
    simulator, report = evidence.simulator, evidence.report
    rows = report["rows"]
    yield (
        f"The {report['model']} model, {report['preset']} preset, seed {report['seed']}; checksum "
        f"{simulator.checksum[:12]}. {len(simulator.user_ids):,} users and {simulator.n_items:,} "
        f"items. Trained on {rows['train']:,} rows, stopped on {rows['valid']:,}, and tested on "
        f"{rows['test']:,} test rows."
    )
    has_choices = "choices" in report
    yield Heading("Checks on the test rows" if has_choices else "Checks on randomised rows")
    yield from findings.choices(report) if has_choices else selection.randomised_checks(report)
    yield Heading("Where it is poor")
    found = weaknesses(evidence)
    yield Bullets(found, warn=True) if found else "No check on this page found a weakness."
    yield from report["notes"]
    yield from findings.amounts(report) if has_choices else _fitted_responses(evidence)
    yield Heading("What is fitted, and what is assumed")
    yield from findings.fitted_or_assumed(report, evidence.primary)
    yield "By default an env assumes these. Vary each setting before you trust a conclusion."
    yield Bullets(_assumptions(evidence))


def _fitted_responses(evidence: Evidence) -> Iterator[Part]:
    report = evidence.report
    yield Heading("The selection correction")
    yield (
        "The response model predicts the response to items that the platform chose. For an item "
        "that a policy chooses, each logit gains a level, a weight times how well the item matches "
        "what the platform shows this user, and a weight times the item's log popularity."
    )
    yield from selection.correction(report)

    yield Heading("Responses on the test rows")
    yield (
        "Two means is a logistic regression on the item's mean and the user's running mean. Only "
        "what the simulator gains over it can be personal taste. Per-user AUC compares one user's "
        "items at one moment and in one context, as a recommender must. A lower log loss is "
        "better. The platform chose these items, so the correction is not applied."
    )
    yield from _responses(report)
    yield from findings.amounts(report)
    if unbiased := report["unbiased"]:
        yield Heading("Responses on the unbiased rows")
        yield "These are the rows of the first section, predicted as an env predicts them."
        yield from _responses(unbiased)
    yield from _drift(report)
    yield from _sessions_and_returns(evidence)


def _responses(metrics: Mapping[str, Any]) -> Iterator[Part]:
    names = list(metrics["auc"])
    rows = [
        [
            name,
            f"{metrics['positives'][name]:,}",
            *(number(metrics[key][name]) for key in ("logged_rate", "simulated_rate")),
            *(
                " / ".join(number(metrics[prefix + key][name], spec) for prefix in _PREDICTORS)
                for key, (_, spec) in _METRICS.items()
            ),
        ]
        for name in names
    ]
    headers = ["behaviour", "positives", "logged rate", "simulated rate"]
    caption = f"Each metric as {' / '.join(_PREDICTORS.values())}"
    yield Table([*headers, *(title for title, _ in _METRICS.values())], rows, caption)
    yield "Calibration. Rows are binned by prediction, and a rare behaviour has fewer bins."
    yield Charts([_calibration(metrics, name) for name in names], columns=4)
    if len(names) > 1:
        rows = [
            [name, *(_pair(metrics, name, other) if other != name else "" for other in names)]
            for name in names
        ]
        caption = "Co-occurrence: the share with the column's behaviour too, as logged / simulated"
        yield Table(["of rows with", *names], rows, caption)


def _pair(metrics: Mapping[str, Any], name: str, other: str) -> str:
    shares = (metrics[key][name][other] for key in ("logged_given", "simulated_given"))
    return " / ".join(number(share, ".3f") for share in shares)


def _calibration(metrics: Mapping[str, Any], name: str) -> Chart:
    series = []
    for prefix, predictor in _PREDICTORS.items():
        points = metrics[f"{prefix}calibration"][name]
        x, y = ([point[key] for point in points] for key in ("predicted", "logged"))
        series.append(Series(predictor, x, y))
    ends = [0, max(value for line in series for value in line.x)]
    return Chart(name, "predicted", "logged", [*series, Series("perfect", ends, ends, "dashes")])


def _drift(report: Mapping[str, Any]) -> Iterator[Part]:
    drift, requests = report["drift"], report["drift"]["requests"]
    yield Heading("Drift over a long rollout")
    yield (
        f"Users are shown {drift['items']} items drawn from the log. Each line is their mean "
        "probability of the behaviour on fixed probe items, and should stay level. It need not "
        "start at the logged rate, in which active users count for more, and contexts are mixed."
    )
    charts = []
    for name, rate in report["logged_rate"].items():
        series = [
            Series(f"with mean reversion, κ = {KAPPA}", requests, drift["rates"][name]),
            Series("without it, κ = 1", requests, drift["free_rates"][name]),
            Series("logged rate", [0, requests[-1]], [rate, rate], "dashes"),
        ]
        charts.append(Chart(name, "requests", "rate", series, y_axis={"rangemode": "tozero"}))
    yield Charts(charts, columns=4)


def _sessions_and_returns(evidence: Evidence) -> Iterator[Part]:
    if evidence.logged_lengths is None:
        return
    lengths = {"logged": evidence.logged_lengths, "simulated": evidence.simulated_lengths}
    yield Heading("Sessions and returns")
    logged, simulated = map(mean_length, lengths.values())
    if evidence.report.get("partial"):
        yield PARTIAL_LOG
    yield (
        f"A logged session has {logged:.1f} items on average. In the session task, with items "
        f"drawn from the log, one has {simulated:.1f}."
    )
    series = [
        Series(name, counts.index.tolist(), (counts.cumsum() / counts.sum()).tolist())
        for name, counts in lengths.items()
    ]
    axes = LOG_AXIS, {"rangemode": "tozero"}
    charts = [Chart("Session length", "items", "cumulative share", series, *axes)]
    if (depths := evidence.depths) is not None:
        yield (
            "With leave=fitted, the number of requests in a session is "
            f"{evidence.depth_distance:.3f} in total variation from that of the held-out sessions."
        )
        series = [
            Series(str(name), it.index.tolist(), it.tolist(), "bars")
            for name, it in depths.head(20).items()
        ]
        charts.append(Chart("Session length with leave=fitted", "requests", "share", series))
    if (returns := evidence.report["returns"])["logged_days"]:
        yield (
            f"Returns are for a held-out fifth of the users, simulated with λ = 0 and censored as "
            f"the log is. The total variation is {returns['total_variation']:.3f}. A session's "
            f"log-likelihood is {returns['log_likelihood']:.4f}, against "
            f"{returns['constant_log_likelihood']:.4f} for one hazard for everyone on each day."
        )
        days = range(1, len(returns["logged_days"]) + 1)
        series = [Series(name, days, returns[f"{name}_days"], "bars") for name in lengths]
        charts.append(Chart("Return day", "days to next session", "share", series, {"dtick": 1}))
    yield Charts(charts, columns=2)


def _assumptions(evidence: Evidence) -> list[str]:
    session, returns = SessionSettings(), evidence.report["returns"]
    always = [
        f"initial_temper: {session.initial_temper:g}. Temper falls by clip(2 - L-reward, 0, 2) a "
        "request, and the user leaves when it is below 1.",
        "The interaction filter favours users who return.",
    ]
    if evidence.simulator.preset == "paper":
        return [
            "Behaviours are independent, and each has a probability between .5 and .73.",
            f"rho: {session.rho}. It scales a similarity that is at most 1/64, so it does little.",
            "repeats: allowed, and kappa: 1. An item can be shown again at no cost.",
            "The retention task ignores the return model above, and draws a geometric day.",
            *always,
        ]
    fitted = f" The log puts it at {returns['fitted_lambda']:.3f}." if returns else ""
    return [
        *[_CORRECTION] * bool(evidence.report.get("correction")),
        f"rho: {session.rho}. An item is passed over with this probability, times its mean "
        "similarity to the rest of its slate.",
        f"repeats: {session.repeats}. An item among the last 50 shown gets no feedback.",
        f"kappa: {session.kappa}. After a request, a user keeps this share of their distance from "
        "where the episode began.",
        f"lambda_: {RetentionSettings().lambda_:g}. Each day's return logit gains this, times the "
        f"session's mean L-reward less the log's.{fitted}",
        *always,
    ]
