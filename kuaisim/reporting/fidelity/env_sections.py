"""The fidelity report's sections on the rules that an env adds to the responses."""

from collections.abc import Iterator

from kuaisim.envs.retention import RetentionSettings
from kuaisim.envs.session import SessionSettings
from kuaisim.reporting.fidelity.evidence import Evidence, mean_length
from kuaisim.reporting.fidelity.weaknesses import MIN_POSITIVES
from kuaisim.reporting.page import LOG_AXIS, Bullets, Chart, Charts, Entry, PageOnly, Series
from kuaisim.reporting.tables import Table
from kuaisim.simulator.report import FitReport
from kuaisim.simulator.slate_effects import MIN_ROWS


def sessions_and_returns(evidence: Evidence) -> Iterator[Entry]:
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


def fitted_and_assumed(evidence: Evidence) -> Iterator[Entry]:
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
