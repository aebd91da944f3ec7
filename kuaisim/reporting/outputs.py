"""The files that a report can write, and the checks of its options against them and its runs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kuaisim.core.errors import InputError, unknown
from kuaisim.core.paths import Location
from kuaisim.reporting.columns import NOT_METRICS, metric_named
from kuaisim.reporting.formats import as_csv, document, flat_rows, markdown
from kuaisim.reporting.grouping import Report
from kuaisim.reporting.options import FIGURE_OPTIONS, ReportOptions
from kuaisim.reporting.report_page import html
from kuaisim.reporting.report_tables import parts
from kuaisim.reporting.tables import Table

_FIGURES = {".pdf": "pdf", ".svg": "svg", ".png": "png"}
_BY_SUFFIX = {".html": "html", ".md": "markdown", ".tex": "latex", ".csv": "csv"} | _FIGURES


@dataclass(frozen=True)
class Content:
    """What a report or a benchmark has to show, from which each format is made."""

    parts: Sequence[Table | str]
    flat_rows: Sequence[dict[str, Any]]
    latex_label: str
    page: Callable[[], str]
    figure: Callable[[str], bytes]

    @staticmethod
    def of(report: Report) -> "Content":
        def figure(kind: str) -> bytes:
            # Importing matplotlib is slow, and its first import builds a font cache.
            from kuaisim.reporting.figures import figure_file

            return figure_file(report, kind)

        name = "-".join(re.findall(r"\w+", " ".join(report.names), re.ASCII)) or "results"
        label = report.options.latex_label or f"tab:{name}"
        return Content(list(parts(report)), flat_rows(report), label, lambda: html(report), figure)

    def text(self, kind: str) -> str:
        if kind == "html":
            return self.page()
        if kind == "latex":
            return document(self.parts, self.latex_label)
        return as_csv(self.flat_rows) if kind == "csv" else markdown(self.parts)


@dataclass(frozen=True)
class Output:
    file: Location
    kind: str

    def write(self, content: Content) -> None:
        is_figure = self.kind in _FIGURES.values()
        self.file.write(
            content.figure(self.kind) if is_figure else content.text(self.kind).encode()
        )


def outputs(paths: Sequence[str], options: ReportOptions, printed: str = "") -> list[Output]:
    """List the files to write. Refuse an option that neither they nor `printed` would use."""
    found = [_output(path) for path in paths]
    kinds = {printed, *(output.kind for output in found)}
    for name in FIGURE_OPTIONS:
        if getattr(options, name) is not None and kinds.isdisjoint(_FIGURES.values()):
            raise InputError(f"{name} applies to figures. Also write a .pdf, .svg or .png file.")
    if options.latex_label and "latex" not in kinds:
        raise InputError("the LaTeX label applies to LaTeX tables. Also write a .tex file.")
    if options.columns and kinds.isdisjoint(("table", "html", "markdown", "latex")):
        raise InputError(
            "columns applies to tables, and CSV, JSON and data frames always have every column. "
            "Also write a .tex, .md or .html file."
        )
    return found


def check_names(report: Report) -> None:
    """Refuse a metric, a column or a curve that no leaderboard has, before writing any file."""
    options = report.options
    leaderboards = report.leaderboards
    full_names = (name for leaderboard in leaderboards for name in leaderboard.rows[0].metrics)
    metrics = dict.fromkeys(name.partition("/")[2] for name in full_names)
    for name in options.columns or ():
        if name not in NOT_METRICS and not any(
            metric_named(name, leaderboard.rows) for leaderboard in leaderboards
        ):
            raise unknown("column", name, [*NOT_METRICS, *metrics])
    if options.metric is not None:
        leaderboards = [
            leaderboard
            for leaderboard in leaderboards
            if metric_named(options.metric, leaderboard.rows)
        ]
        if not leaderboards:
            raise unknown("metric", options.metric, metrics)
    labels = dict.fromkeys(row.label for leaderboard in leaderboards for row in leaderboard.rows)
    for label in options.curves or ():
        if label not in labels:
            raise unknown("curve", label, labels)


def _output(path: str) -> Output:
    file = Location.of(path)
    file.check_persistent("Give --out an absolute path or a URI.")
    suffix = Path(file.path).suffix.lower()
    if suffix not in _BY_SUFFIX:
        raise InputError(f"{path} names no format. End it with one of {', '.join(_BY_SUFFIX)}.")
    return Output(file, _BY_SUFFIX[suffix])
