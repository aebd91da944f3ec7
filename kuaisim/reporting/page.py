"""Renders one HTML file that needs no network. All text in it is escaped."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import cycle
from typing import Any, Literal

import jinja2
import plotly.io
from plotly.offline import get_plotlyjs

from kuaisim.reporting.styles import Style
from kuaisim.reporting.tables import Table

# Okabe and Ito's colours, which readers with a colour deficiency can tell apart, and then others.
COLOURS = (
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222", "#8c564b",
    "#7b52ab", "#9a9a00", "#e0306a", "#888888", "#00b8b8", "#274e13",
)  # fmt: skip
LOG_AXIS = {"type": "log", "dtick": "D2"}

_TOOLS = ["toImage", "zoom2d", "pan2d", "resetScale2d"]
"""More buttons than these would wrap, in a narrow chart, onto its title."""
_UNDER_THE_TOOLBAR = {"y": 1, "yanchor": "top", "pad": {"t": 34}}


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[Any]
    y: Sequence[float | None]
    style: Literal["line", "curve", "points", "bars", "dashes"] = "line"
    band: tuple[Sequence[float], Sequence[float]] | None = None
    """The lower and the upper edge of a shaded interval."""
    row_style: Style | None = None
    """How it is drawn if it is a leaderboard's row. Any other series takes the next colour."""

    def traces(self, colour: str) -> Iterator[dict[str, Any]]:
        x = [_escaped(value) if isinstance(value, str) else value for value in self.x]
        if self.band:
            low, high = self.band
            outline = {"x": x + x[::-1], "y": [*low, *reversed(high)], "mode": "none"}
            yield outline | {"fill": "toself", "fillcolor": f"{colour}26", "hoverinfo": "skip"}
        line = {"color": colour, "width": 1.8}
        styles: dict[str, dict[str, Any]] = {
            "line": {"mode": "lines+markers", "line": line, "marker": {"size": 4}},
            "curve": {"mode": "lines", "line": line, "hoverinfo": "x"},
            "dashes": {"mode": "lines", "line": line | {"dash": "dash", "width": 1.2}},
            "points": {"mode": "markers", "marker": {"color": colour, "size": 9, "opacity": 0.85}},
            "bars": {"type": "bar", "marker": {"color": colour}},
        }
        style = styles[self.style]
        if self.row_style:
            style = _as_row(style, self.row_style)
        yield {"name": _escaped(self.name), "x": x, "y": list(self.y), **style}


def _as_row(trace: dict[str, Any], style: Style) -> dict[str, Any]:
    """Give a trace its row's marker, or its dashes."""
    if "marker" not in trace:
        dash = ",".join(f"{1.5 * length:g}px" for length in style.dashes)
        return trace | {"line": trace["line"] | {"dash": dash}}
    marker = {"symbol": style.marker.plotly, "size": max(7, trace["marker"]["size"])}
    if style.is_hollow:
        marker |= {"color": "white", "line": {"color": style.colour, "width": 1.5}}
    return trace | {"marker": trace["marker"] | marker}


@dataclass(frozen=True)
class Chart:
    title: str
    x: str
    y: str
    series: Sequence[Series]
    x_axis: Mapping[str, Any] = field(default_factory=dict)
    """Extra Plotly settings for the axis."""
    y_axis: Mapping[str, Any] = field(default_factory=dict)

    def html(self, element: str, grid: "Charts") -> str:
        axis = {"gridcolor": "#e8ebee", "zeroline": False, "automargin": True}
        axis |= {"exponentformat": "none", "separatethousands": True, "minorloglabels": "complete"}
        layout = {
            "title": {"text": _escaped(self.title), "font": {"size": 14}, **_UNDER_THE_TOOLBAR},
            "xaxis": {"title": {"text": _escaped(self.x)}, **axis, **self.x_axis},
            "yaxis": {"title": {"text": _escaped(self.y)}, **axis, **self.y_axis},
            "font": {"family": "system-ui, sans-serif", "size": 11},
            "margin": {"l": 55, "r": 15, "t": 60, "b": 45},
            "hoverlabel": {"namelength": -1},
            "showlegend": False,
        }
        colours = grid.colours
        data = [trace for series in self.series for trace in series.traces(colours[series.name])]
        return str(
            plotly.io.to_html(
                {"data": data, "layout": layout},
                config={"displaylogo": False, "modeBarButtons": [_TOOLS]},
                include_plotlyjs=False,
                full_html=False,
                default_height=f"{grid.height_px}px",
                validate=False,
                div_id=element,
            )
        )


@dataclass(frozen=True)
class Charts:
    """A grid of charts that share one legend."""

    charts: Sequence[Chart]
    columns: int = 3
    height_px: int = 300

    @property
    def legend(self) -> dict[str, Series]:
        return {series.name: series for chart in self.charts for series in chart.series}

    @property
    def colours(self) -> dict[str, str]:
        return {
            name: series.row_style.colour if series.row_style else colour
            for (name, series), colour in zip(self.legend.items(), cycle(COLOURS))
        }


def axis_range(values: Iterable[float | None]) -> dict[str, Any]:
    """Make axis settings that cover all the values, so that several charts can share a range."""
    known = [value for value in values if value is not None] or [0]
    margin = (max(known) - min(known)) / 15 or 0.1
    return {"range": [min(known) - margin, max(known) + margin]}


def _escaped(text: str) -> str:
    """Plotly interprets HTML tags in its labels."""
    return escape(text, quote=False)


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]
    warn: bool = False
    leads: Sequence[str] = ()
    """If given, the words that open each item. A page has them in bold."""

    def lines(self) -> list[str]:
        """Return the items as plain text."""
        openings = [f"- {lead}" for lead in self.leads] or ["-"] * len(self.items)
        return [f"{opening} {item}" for opening, item in zip(openings, self.items, strict=True)]


@dataclass(frozen=True)
class Details:
    """Text that stays folded until its summary is clicked."""

    summary: str
    text: str


@dataclass(frozen=True)
class Decision:
    """A box whose colour gives its `tone` at a glance: `good`, `bad`, `plain` or `doubt`."""

    headline: str
    lines: Sequence[str]
    tone: str


Part = str | Decision | Heading | Bullets | Details | Table | Charts


@dataclass(frozen=True)
class PageOnly:
    """A chart, an explanation or a detail, which the terminal leaves out."""

    part: Part


Entry = str | Table | Bullets | PageOnly


def render(title: str, parts: Iterable[Part]) -> str:
    loader = jinja2.PackageLoader(__package__, "")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return templates.get_template("page.html").render(
        title=title, parts=list(parts), plotly=get_plotlyjs()
    )
