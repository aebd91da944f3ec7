"""A report's HTML page: the leaderboards, the curves, and the effect of each swept setting."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from kuaisim.envs.intervals import mean_interval
from kuaisim.envs.registry import TASKS
from kuaisim.platform.tracking.mlflow_reader import LoggedRun, MlflowReader
from kuaisim.reporting.boards import Board, Report
from kuaisim.reporting.charts import LOG_AXIS, Chart, Charts, Series, axis_range
from kuaisim.reporting.leaderboards import NOTES, across_scenarios, leaderboards, side_by_side
from kuaisim.reporting.page import Bullets, Heading, Part, render
from kuaisim.reporting.standings import TIERS
from kuaisim.reporting.tables import DIVERSITY, heading


def html(report: Report) -> str:
    return render(", ".join(report.names), _parts(report))


def _parts(report: Report) -> Iterator[Part]:
    yield Bullets([*report.notes, *NOTES, "Drag in a plot to zoom, and double-click to go back."])
    yield from across_scenarios(report)
    yield from side_by_side(report)
    for board in report.boards:
        yield Heading(f"{board.name}, {board.task} task")
        conditions = sorted(board.conditions.items())
        yield ", ".join(f"{key}={value}" for key, value in conditions if value != "None")
        yield from leaderboards(board)
        metrics = (TIERS[tier].primary_metric for tier in board.rows[0].tiers)
        curves = [_curves(report.reader, board, metric) for metric in metrics]
        charts = [it for chart in curves for it in (chart, _close_up(chart))]
        yield Charts(charts, columns=2, height_px=400)
        yield Charts(list(_trade_offs(board)), columns=2)
    for trials in report.searches:
        if charts := list(_setting_effects(trials)):
            yield Heading(f"{trials[0].experiment}: the search of {trials[0].row_label}")
            yield (
                "Each point is a trial's last score on the search's evaluation users. The other "
                "settings vary too, and a trial that was stopped early had less training."
            )
            yield Charts(charts, columns=min(4, max(2, len(charts))))


def _curves(reader: MlflowReader, board: Board, metric: str) -> Chart:
    last = max(int(run.params["user_steps"]) for runs in board.runs.values() for run in runs)
    series = []
    for row in board.rows:
        runs = board.runs.get(row.label, [])
        if not runs or not runs[0].learns:
            series.append(Series(row.label, [0, last], [row.metrics[metric]["mean"]] * 2, "dashes"))
            continue
        table = pd.DataFrame([reader.curve(run, metric) for run in runs]).T.dropna().sort_index()
        points = pd.DataFrame([mean_interval(seeds) for seeds in table.to_numpy()])
        # Before any training, seeds differ so widely that a band would hide all the rest.
        points.loc[0, ["low", "high"]] = points["mean"][0]
        band = points["low"].tolist(), points["high"].tolist()
        series.append(Series(row.label, table.index.tolist(), points["mean"].tolist(), band=band))
    title = f"{heading(metric)}, with 95% bands over seeds"
    return Chart(title, "user-steps", heading(metric), series)


def _close_up(curves: Chart) -> Chart:
    """Zoom in past the first point, since learners differ by far less than they improve."""
    learned = [value for line in curves.series if line.style == "line" for value in line.y[1:]]
    best = curves.series[0].y[-1]
    return replace(curves, title=f"{curves.y}, close up", y_axis=axis_range([*learned, best]))


def _trade_offs(board: Board) -> Iterator[Chart]:
    reward = TASKS[board.task].primary_metric
    rewards = {row.label: row.metrics[reward]["mean"] for row in board.rows}
    for metric in DIVERSITY:
        if metric in board.rows[0].metrics:
            series = [
                Series(it.label, [it.metrics[metric]["mean"]], [rewards[it.label]], "points")
                for it in board.rows
            ]
            x, y = heading(metric), heading(reward)
            axis = LOG_AXIS if metric == "request/coverage" else {}
            yield Chart(f"{y} against {x}", x, y, series, axis)


def _setting_effects(trials: list[LoggedRun]) -> Iterator[Chart]:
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
