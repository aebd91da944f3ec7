"""Draws each row's aggregate gap closed with its interval, in a panel for each task."""

import textwrap
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kuaisim.core.errors import InputError
from kuaisim.extras.benchmark.layout import Line, TaskTable
from kuaisim.reporting.figures import COLUMN_INCHES, saved
from kuaisim.reporting.styles import row_styles


def figure_file(tables: Sequence[TaskTable], kind: str) -> bytes:
    panels = {
        table.task: [line for line in table.lines if line.row.aggregate or not line.is_published]
        for table in tables
        if any(line.row.aggregate for line in table.lines)
    }
    if not panels:
        raise InputError("a figure shows the aggregates, and no row has one. Run every setting.")
    return saved(lambda: _figure(panels), kind)


def _figure(panels: dict[str, list[Line]]) -> Figure:
    heights = [len(lines) + 1 for lines in panels.values()]
    inches = 0.15 * sum(heights) + 0.45 * len(panels) + 0.2
    figure = Figure((COLUMN_INCHES, inches), layout="constrained")
    grid = figure.add_gridspec(len(panels), height_ratios=heights)
    styles = row_styles(
        {line.row.label: line.row.learns for each in panels.values() for line in each}
    )
    for place, (task, lines) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[place])
        beside_names = axes.get_yaxis_transform()
        for end in (0, 1):
            axes.axvline(end, color="0.85", linewidth=0.6, zorder=0)
        for height, line in enumerate(lines):
            style, score = styles[line.row.label], line.row.aggregate
            if score is None:
                axes.text(0.02, height, "no aggregate", va="center", transform=beside_names)
                continue
            axes.plot([score["low"], score["high"]], [height] * 2, color=style.colour, lw=1.1)
            axes.plot(score["mean"], height, style.marker.matplotlib, color=style.colour, ms=4)
        names = [textwrap.fill(line.marked_name, 34) for line in lines]
        axes.set_yticks(range(len(lines)), names, linespacing=0.8)
        axes.set_ylim(len(lines) - 0.4, -0.6)
        axes.set_title(f"{task.capitalize()} task", loc="left")
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.tick_params(length=2.5, width=0.6)
    figure.supxlabel("Gap closed, with its 95% interval", fontsize=8)
    return figure
