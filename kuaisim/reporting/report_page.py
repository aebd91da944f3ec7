"""A report's HTML page: the leaderboards, the curves, and the effect of each swept setting."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import pandas as pd

from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.leaderboard import TIERS
from kuaisim.platform.tracking.mlflow_reader import LoggedRun
from kuaisim.reporting.columns import row_name
from kuaisim.reporting.curves import Curve, band_note, curves
from kuaisim.reporting.grouping import Leaderboard, Report
from kuaisim.reporting.page import (
    LOG_AXIS,
    Bullets,
    Chart,
    Charts,
    Details,
    Heading,
    Part,
    Series,
    axis_range,
    render,
)
from kuaisim.reporting.report_tables import (
    across_scenarios,
    explanations,
    leaderboard_tables,
    side_by_side,
)
from kuaisim.reporting.styles import Style, row_styles
from kuaisim.reporting.tables import heading

_DIVERSITY = ("request/coverage", "request/ild")


def html(report: Report) -> str:
    return render(", ".join(report.names), _parts(report))


def _parts(report: Report) -> Iterator[Part]:
    zoom = "Drag in a plot to zoom, and double-click to go back."
    yield Bullets([*report.notes, *explanations(report), zoom])
    yield from across_scenarios(report)
    yield from side_by_side(report)
    styles = row_styles(
        {
            leaderboard.first_label(row): leaderboard.learns(row)
            for leaderboard in report.leaderboards
            for row in leaderboard.rows
        }
    )
    for leaderboard in report.leaderboards:
        yield Heading(leaderboard.title)
        conditions = (
            f"{key}={text}"
            for key, text in sorted(leaderboard.conditions.items())
            if text != "None"
        )
        yield Details("Every setting and checksum", ", ".join(conditions))
        for table in leaderboard_tables(leaderboard, report.options.columns):
            yield replace(table, caption=table.caption.removeprefix(leaderboard.title).lstrip(": "))
        yield from _learning_curves(report, leaderboard, styles)
        yield Charts(list(_trade_offs(leaderboard, styles)), columns=2)
    for trials in report.searches:
        charts = list(_setting_effects(trials))
        if charts:
            yield Heading(f"{trials[0].experiment}: the search of {trials[0].row_label}")
            yield (
                "Each point is a trial's last score on the search's evaluation users. The other "
                "settings vary too, and a trial that was stopped early had less training."
            )
            yield Charts(charts, columns=min(4, max(2, len(charts))))


def _learning_curves(
    report: Report, leaderboard: Leaderboard, styles: Mapping[str, Style]
) -> Iterator[Part]:
    metrics = [TIERS[tier].primary_metric for tier in leaderboard.rows[0].tiers]
    band = report.options.band
    drawn = {metric: curves(report.reader, leaderboard, metric, band) for metric in metrics}
    yield f"Learning curves. {band_note(drawn[metrics[0]], band)}"
    charts = []
    for metric in metrics:
        chart = _chart(metric, drawn[metric], styles)
        charts += [chart, _close_up(chart)]
    yield Charts(charts, columns=2, height_px=400)


def _chart(metric: str, drawn: list[Curve], styles: Mapping[str, Style]) -> Chart:
    series = [
        Series(
            curve.name,
            curve.steps,
            curve.means,
            "line" if curve.learns else "dashes",
            curve.band,
            styles[curve.label],
        )
        for curve in drawn
    ]
    return Chart(heading(metric), "user-steps", heading(metric), series)


def _close_up(chart: Chart) -> Chart:
    """Leave the untrained first point off the axis, or the learners' curves would overlap."""
    learned = [value for line in chart.series if line.style == "line" for value in line.y[1:]]
    best = chart.series[0].y[-1]
    return replace(chart, title=f"{chart.y}, close up", y_axis=axis_range([*learned, best]))


def _trade_offs(leaderboard: Leaderboard, styles: Mapping[str, Style]) -> Iterator[Chart]:
    """Plot each row's primary metric against each measure of its slates' diversity."""
    reward = TASKS[leaderboard.task].primary_metric
    for metric in _DIVERSITY:
        if metric in leaderboard.rows[0].metrics:
            series = [
                Series(
                    row_name(row.label, row.offline),
                    [row.metrics[metric]["mean"]],
                    [row.metrics[reward]["mean"]],
                    "points",
                    row_style=styles[leaderboard.first_label(row)],
                )
                for row in leaderboard.rows
            ]
            x, y = heading(metric), heading(reward)
            axis = LOG_AXIS if metric == "request/coverage" else {}
            yield Chart(f"{y} against {x}", x, y, series, axis)


def _setting_effects(trials: list[LoggedRun]) -> Iterator[Chart]:
    """Plot the trials' scores against each setting that varies among them."""
    metric = TASKS[trials[0].params["task"]].primary_metric
    # A trial that failed, or was cut off before it learned, has only the score of its first point.
    scored = [run for run in trials if metric in run.latest and _has_trained(run)]
    table = pd.DataFrame([run.params for run in scored])
    for key in table.columns[table.nunique() > 1]:
        numbers = pd.to_numeric(table[key], errors="coerce")
        values = (numbers if numbers.notna().all() else table[key]).tolist()
        series = []
        for name, finished in (("finished", True), ("stopped early", False)):
            rows = [row for row, run in enumerate(scored) if bool(run.metrics) == finished]
            scores = [scored[row].latest[metric] for row in rows]
            series.append(Series(name, [values[row] for row in rows], scores, "points"))
        is_wide = numbers.notna().all() and 0 < 8 * numbers.min() < numbers.max()
        setting = str(key).removeprefix("settings.")
        yield Chart(setting, setting, heading(metric), series, LOG_AXIS if is_wide else {})


def _has_trained(run: LoggedRun) -> bool:
    return any(name.startswith("train/") for name in run.latest)
