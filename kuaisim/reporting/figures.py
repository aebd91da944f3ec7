"""Draws learning curves for a paper, as PDF, SVG or PNG. It uses no pyplot state."""

import io
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from kuaisim.envs.registry import TASKS
from kuaisim.reporting.columns import LOWER_IS_BETTER, metric_named
from kuaisim.reporting.curves import Curve, band_note, curves
from kuaisim.reporting.grouping import Report, experiment_names
from kuaisim.reporting.styles import row_styles
from kuaisim.reporting.tables import heading
from kuaisim.reporting.titles import contrasts

COLUMN_INCHES, PAGE_INCHES = 3.25, 6.75
_MOST_PANELS_IN_A_COLUMN = 3
_NARROWEST_PANEL_INCHES = 2.2
_CHARACTERS_PER_INCH = 17
"""About this many fit at 7 points. Longer titles and labels are wrapped."""
_CJK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei", "Arial Unicode MS")
_STYLE: dict[Any, Any] = {
    # Publishers refuse the Type 3 fonts that matplotlib embeds by default. Type 42 is TrueType.
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "kuaisim",
    "text.parse_math": False,
    "font.size": 7,
    "legend.fontsize": 6.5,
    "legend.title_fontsize": 6.5,
    "axes.labelsize": 8,
    "axes.titlesize": 7,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "savefig.dpi": 300,
}
_NO_DATE: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


@dataclass(frozen=True)
class Panel:
    title: str
    metric: str
    curves: Sequence[Curve]


def figure_file(report: Report, kind: str) -> bytes:
    """Draw a panel for each leaderboard that has the chosen metric and rows."""
    options = report.options
    panels = []
    shown = []
    for leaderboard in report.leaderboards:
        metric = metric_named(
            options.metric or TASKS[leaderboard.task].primary_metric, leaderboard.rows
        )
        if metric is None:
            continue
        drawn = curves(report.reader, leaderboard, metric, options.band, options.curves)
        if drawn:
            panels.append(Panel(leaderboard.title, metric, drawn))
            shown.append(leaderboard)
    first_runs = [next(iter(leaderboard.runs.values()))[0] for leaderboard in shown]
    titles = experiment_names(shown) or contrasts(first_runs)
    if titles:
        panels = [replace(panel, title=title) for panel, title in zip(panels, titles, strict=True)]
    note = band_note([curve for panel in panels for curve in panel.curves], options.band)
    return render(panels, note, kind, options.width, options.ylim)


def render(
    panels: Sequence[Panel],
    note: str,
    kind: str,
    width: float | None = None,
    ylim: tuple[float, float] | None = None,
) -> bytes:
    width = width or (COLUMN_INCHES if len(panels) <= _MOST_PANELS_IN_A_COLUMN else PAGE_INCHES)
    return saved(lambda: _figure(panels, note, width, ylim), kind)


def saved(draw: Callable[[], Figure], kind: str) -> bytes:
    """Return the figure's file. The user's matplotlib settings are neither used nor changed."""
    installed = {font.name for font in fontManager.ttflist}
    fonts = ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed), "sans-serif"]
    stream = io.BytesIO()
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE | {"font.family": fonts})
        draw().savefig(stream, format=kind, metadata=_NO_DATE.get(kind))
    return stream.getvalue()


def _figure(
    panels: Sequence[Panel], note: str, width: float, ylim: tuple[float, float] | None
) -> Figure:
    rows = math.ceil(len(panels) / max(1, width // _NARROWEST_PANEL_INCHES))
    across = math.ceil(len(panels) / rows)
    styles = _styles(panels)
    figure = Figure((width, 1), layout="constrained")
    FigureCanvasAgg(figure)  # The legend can be measured only on a canvas.
    title_lines = 0
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, across, place)
        _draw(axes, panel, styles)
        axes.set_ylim(ylim)
        if len(panels) > 1:  # A single panel is described by the paper's own caption.
            title = _wrapped(panel.title, width / across - 0.5)
            axes.set_title(title, loc="left")
            title_lines = max(title_lines, 1 + title.count("\n"))
    legend_height = _legend(figure, styles, note).get_window_extent().height / figure.dpi
    panel_height = min(3.2, max(1.6, 0.62 * width / across)) + 0.12 * title_lines
    figure.set_figheight(rows * panel_height + legend_height)
    return figure


def _styles(panels: Sequence[Panel]) -> dict[str, dict[str, Any]]:
    """A name has one style in every panel. Markers and dashes tell the lines apart in grey."""
    drawn = sorted((curve for panel in panels for curve in panel.curves), key=_legend_order)
    by_label = row_styles({curve.label: curve.learns for curve in drawn})
    styles: dict[str, dict[str, Any]] = {}
    for curve in drawn:
        style = by_label[curve.label]
        if style.dashes:
            line: dict[str, Any] = {"dashes": style.dashes, "linewidth": 0.8, "zorder": 1.5}
        else:
            line = {"marker": style.marker.matplotlib, "markersize": 3, "linewidth": 1.1}
        if style.is_hollow:
            line |= {"markerfacecolor": "white", "markeredgewidth": 0.7, "markersize": 4}
        styles[curve.name] = line | {"color": style.colour}
    return styles


def _legend_order(curve: Curve) -> tuple[bool, str]:
    return not curve.learns, curve.name.casefold()


def _draw(axes: Axes, panel: Panel, styles: dict[str, dict[str, Any]]) -> None:
    for curve in reversed(panel.curves):  # The best is drawn on top.
        style = styles[curve.name]
        if curve.band:
            axes.fill_between(curve.steps, *curve.band, color=style["color"], alpha=0.18, lw=0)
        every = 1 + len(curve.steps) // 10
        axes.plot(curve.steps, curve.means, markevery=every, **style)
    axes.set_ylabel(axis_label(panel.metric))
    axes.set_xlabel("User-steps")
    axes.margins(x=0.02)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.tick_params(length=2.5, width=0.6)


def axis_label(metric: str) -> str:
    name = heading(metric) + (" ↓" if metric in LOWER_IS_BETTER else "")
    return name[0].upper() + name[1:]


def _legend(figure: Figure, styles: dict[str, dict[str, Any]], note: str) -> Legend:
    """Put a legend under the panels, in as many columns as fit."""
    width = figure.get_figwidth()
    entries = [
        (Line2D([], [], **style), _wrapped(name, width - 0.9)) for name, style in styles.items()
    ]
    # Learners tend to have the long names, so they may fit in one column beside the baselines.
    # Blank entries then fill the shorter of the two columns.
    learners = sum("marker" in style for style in styles.values())
    blank = (Line2D([], [], lw=0), "")
    padding = [blank] * abs(len(entries) - 2 * learners)
    place = learners if 2 * learners < len(entries) else len(entries)
    layouts = [(entries, columns) for columns in range(min(len(entries), 8), 1, -1)]
    layouts += [([*entries[:place], *padding, *entries[place:]], 2), (entries, 1)]
    for shown, columns in layouts:
        legend = figure.legend(
            [handle for handle, _ in shown],
            [label for _, label in shown],
            loc="outside lower center",
            ncols=columns,
            title=_wrapped(note, width),
            frameon=False,
            handlelength=2.6,
            handletextpad=0.5,
            columnspacing=1,
            labelspacing=0.35,
            borderpad=0.1,
        )
        if columns == 1 or legend.get_window_extent().width <= 0.98 * figure.bbox.width:
            break
        legend.remove()
    return legend


def _wrapped(text: str, inches: float) -> str:
    return textwrap.fill(" ".join(text.split()), int(inches * _CHARACTERS_PER_INCH))
