"""Draws each row's aggregate gap closed with its interval, in a panel for each task.

A task that is shown without its aggregate gets a panel for each of its settings.
"""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kuaisim.core.errors import InputError
from kuaisim.envs.registry import TASKS
from kuaisim.extras.benchmark.layout import NO_ROWS, Line, TaskTable
from kuaisim.reporting.figures import COLUMN_INCHES, PAGE_INCHES, axis_label, saved
from kuaisim.reporting.styles import Style, row_styles

_MOST_PANELS_ACROSS_A_COLUMN = 2


def figure_file(tables: Sequence[TaskTable], kind: str) -> bytes:
    if not tables:
        raise InputError(f"there is nothing to draw. {NO_ROWS}")
    return saved(lambda: _figure(tables), kind)


def _figure(tables: Sequence[TaskTable]) -> Figure:
    across = max(1 if table.has_aggregate else len(table.settings) for table in tables)
    width = COLUMN_INCHES if across <= _MOST_PANELS_ACROSS_A_COLUMN else PAGE_INCHES
    heights = [0.15 * len(_drawn(table)) + 0.8 for table in tables]
    figure = Figure((width, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(tables), height_ratios=heights, squeeze=False)
    styles = row_styles({line.row.label: line.row.learns for each in tables for line in each.lines})
    for table, part in zip(tables, parts.flat, strict=True):
        lines = _drawn(table)
        title = f"{table.task.capitalize()} task"
        if table.has_aggregate:
            axes = part.subplots()
            for end in (0, 1):
                axes.axvline(end, color="0.85", linewidth=0.6, zorder=0)
            _draw(axes, lines, [line.row.aggregate for line in lines], styles, ticks=5)
            axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            measure = "Gap closed"
        else:
            panels = part.subplots(1, len(table.settings), sharey=True, squeeze=False)
            for setting, axes in zip(table.settings, panels.flat, strict=True):
                results = [line.row.results.get(setting) for line in lines]
                scores = [result.estimate if result else None for result in results]
                _draw(axes, lines, scores, styles, ticks=3)
                axes.set_title(setting, fontsize=6.5)
            title += ", on these settings only" if table.aggregated else ""
            measure = axis_label(TASKS[table.task].primary_metric)
        part.suptitle(title, fontsize=8)
        part.supxlabel(f"{measure}, with its 95% interval", fontsize=8)
    return figure


def _drawn(table: TaskTable) -> list[Line]:
    if not table.has_aggregate:
        return table.lines
    return [line for line in table.lines if line.row.aggregate or not line.is_published]


def _draw(
    axes: Axes,
    lines: Sequence[Line],
    scores: Sequence[Mapping[str, Any] | None],
    styles: Mapping[str, Style],
    ticks: int,
) -> None:
    for height, (line, score) in enumerate(zip(lines, scores, strict=True)):
        if score is None:
            axes.text(0.02, height, "no score", va="center", transform=axes.get_yaxis_transform())
            continue
        style = styles[line.row.label]
        axes.plot([score["low"], score["high"]], [height] * 2, color=style.colour, lw=1.1)
        axes.plot(score["mean"], height, style.marker.matplotlib, color=style.colour, ms=4)
    names = [textwrap.fill(line.marked_name, 34) for line in lines]
    axes.set_yticks(range(len(lines)), names, linespacing=0.8)
    axes.set_ylim(len(lines) - 0.4, -0.6)
    axes.xaxis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 2.5, 5, 10]))
    axes.tick_params(length=2.5, width=0.6)
