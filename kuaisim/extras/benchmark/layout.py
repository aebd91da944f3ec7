"""Sets the user's row among the published ones: a table for each task, with its notes."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.leaderboard import ORACLES
from kuaisim.extras.benchmark.results import VERSION, Published, Row
from kuaisim.extras.benchmark.run import Entry
from kuaisim.extras.benchmark.settings import Setting
from kuaisim.reporting.columns import Column, best_of, format_of, row_name, table_of
from kuaisim.reporting.formats import flat_estimates
from kuaisim.reporting.options import ReportOptions
from kuaisim.reporting.outputs import Content
from kuaisim.reporting.page import render
from kuaisim.reporting.tables import INTERVALS, Table, gap_note, heading, interval

NO_ROWS = "There are no published rows for this benchmark."


class Line(NamedTuple):
    """A row as it is shown."""

    row: Row
    name: str
    is_published: bool
    is_comparable: bool

    @property
    def marked_name(self) -> str:
        name = row_name(self.name, self.row.offline)
        return name if self.is_comparable else f"{name} (not comparable)"


@dataclass(frozen=True)
class TaskTable:
    task: str
    settings: list[str]
    aggregated: list[str]
    lines: list[Line]
    """The rows, best first."""
    gaps: list[str]
    """The sentences that say how the aggregate is made."""
    warnings: list[str]

    def table(self) -> Table:
        metric = TASKS[self.task].primary_metric
        lowest = TASKS[self.task].lower_is_better
        columns = []
        for name in self.settings:
            results = {line.name: line.row.results.get(name) for line in self.lines}
            estimates = {key: result.estimate for key, result in results.items() if result}
            columns.append(self._column(name, estimates, format_of(metric), lowest))
        if self.aggregated:
            scores = {line.name: line.row.aggregate for line in self.lines if line.row.aggregate}
            columns.append(self._column("gap closed", scores, ".1%", lowest=False))
        caption = f"kuaisim benchmark, version {VERSION}, {self.task} task: {heading(metric)}"
        if lowest:
            caption += " (lower is better)"
        names = {line.name: line.marked_name for line in self.lines}
        note = " ".join([*self.warnings, *self.gaps, INTERVALS])
        return replace(table_of(names, columns, caption, note), is_wide=len(columns) > 2)

    def _column(
        self, header: str, estimates: Mapping[str, Mapping[str, Any]], spec: str, lowest: bool
    ) -> Column:
        means = {
            line.name: estimates[line.name]["mean"]
            for line in self.lines
            if line.name in estimates and line.is_comparable and line.row.algorithm not in ORACLES
        }
        texts = {name: interval(estimate, spec) for name, estimate in estimates.items()}
        return Column(header, texts, best_of(means, spec, lowest))


def row_names(
    settings: Sequence[Setting], published: Published | None, label: str | None
) -> list[str]:
    """List the names that `--rename` takes. The last is the user's row, which has this label."""
    names = [row.label for row in published.rows] if published else []
    for setting in settings:
        names += [*setting.gap_rows(), *setting.unlisted_baselines]
    if label:
        names.append(_own_name(label, published))
    return list(dict.fromkeys(names))


def _own_name(label: str, published: Published | None) -> str:
    is_taken = published and any(row.label == label for row in published.rows)
    return f"{label} (yours)" if is_taken else label


def task_tables(
    settings: Sequence[Setting],
    published: Published | None,
    entries: Sequence[Entry],
    tasks: Collection[str],
    names: Mapping[str, str],
) -> list[TaskTable]:
    """Lay out these tasks, with new `names` for some rows."""
    by_task = {entry.row.task: entry for entry in entries}
    lines = {task: _lines(task, published, by_task.get(task)) for task in TASKS if task in tasks}
    tables = []
    for task in filter(lines.get, lines):
        columns = [setting.name for setting in settings if setting.task == task]
        entry = by_task.get(task)
        known = published.settings if published else {}
        gaps = (entry.gaps if entry else {}) | {name: known[name].gap for name in known}
        aggregated = [name for name in columns if name in known and known[name].aggregated]
        aggregated = entry.aggregated if entry else aggregated
        renamed = [line._replace(name=names.get(line.name, line.name)) for line in lines[task]]
        own = next((line for line in renamed if entry and line.row is entry.row), None)
        tables.append(
            TaskTable(
                task,
                columns,
                aggregated,
                sorted(renamed, key=lambda line: _rank(line.row, columns)),
                list(_gap_notes(columns, aggregated, gaps, names)),
                list(_warnings(entry, own.name)) if entry and own else [],
            )
        )
    return tables


def _lines(task: str, published: Published | None, entry: Entry | None) -> list[Line]:
    rows = [row for row in published.rows if row.task == task] if published else []
    lines = [Line(row, row.label, is_published=True, is_comparable=True) for row in rows]
    if entry is None:
        return lines
    if not lines:  # The local references stand in for the published rows.
        lines = [Line(row, row.label, False, True) for row in entry.references]
    name = _own_name(entry.row.label, published)
    return [*lines, Line(entry.row, name, False, is_comparable=not entry.differences)]


def _rank(row: Row, settings: Sequence[str]) -> tuple[int, float]:
    """Rows with no aggregate follow the others, in the order of their first setting's score."""
    if row.aggregate:
        return -1, -row.aggregate["mean"]
    sign = 1 if TASKS[row.task].lower_is_better else -1
    for place, name in enumerate(settings):
        if name in row.results:
            return place, sign * row.results[name].mean
    return len(settings), 0


def _gap_notes(
    settings: Sequence[str],
    aggregated: Sequence[str],
    gaps: Mapping[str, tuple[str, str] | None],
    names: Mapping[str, str],
) -> Iterator[str]:
    by_ends: dict[tuple[str, str], list[str]] = {}
    for name in aggregated:
        ends = gaps.get(name)
        if ends:
            by_ends.setdefault(ends, []).append(name)
    for ends, same in by_ends.items():
        note = gap_note([names.get(label, label) for label in ends])
        yield note if len(by_ends) == 1 else f"{', '.join(same)}: {note}"
    left_out = [name for name in settings if name not in aggregated]
    if len(aggregated) == 1 and left_out:
        yield f"It is that of {aggregated[0]} alone."
    elif len(aggregated) > 1:
        apart = f" other than {' and '.join(left_out)}" if left_out else ""
        yield f"It is the mean over the settings{apart}."


def _warnings(entry: Entry, name: str) -> Iterator[str]:
    if entry.differences:
        yield f"{name} is not comparable with the published rows."
    by_settings = defaultdict(list)
    for reason, settings in entry.differences.items():
        by_settings[", ".join(settings)].append(reason)
    for where, reasons in by_settings.items():
        yield f"On {where}, {'; '.join(reasons)}."
    missing = [each for each in entry.aggregated if each not in entry.row.results]
    if missing:
        yield f"{name} has no aggregate, because it has no result on {', '.join(missing)}."
    elif entry.aggregated and not entry.row.aggregate:
        yield f"{name} has no aggregate, because the references have no gap on one setting."
    for note, settings in entry.notes.items():
        yield f"{name} on {', '.join(settings)}: {note}"


def as_json(tables: Sequence[TaskTable], published: Published | None) -> dict[str, Any]:
    tasks = {}
    for table in tables:
        tasks[table.task] = {
            "metric": TASKS[table.task].primary_metric,
            "settings": table.settings,
            "aggregated": table.aggregated,
            "rows": [_about(line) | line.row.model_dump() for line in table.lines],
            "notes": [*table.warnings, *table.gaps],
        }
    return {"version": VERSION, "tasks": tasks, "notes": [] if published else [NO_ROWS]}


def _about(line: Line) -> dict[str, Any]:
    return {"name": line.name, "published": line.is_published, "comparable": line.is_comparable}


def content_of(
    tables: Sequence[TaskTable], published: Published | None, options: ReportOptions
) -> Content:
    parts: list[Table | str] = []
    for table in tables:
        parts += [table.table(), *filter(None, map(" ".join, (table.warnings, table.gaps)))]
    if tables:
        parts.append(INTERVALS)
    if not published:
        parts.append(NO_ROWS)

    def figure(kind: str) -> bytes:
        from kuaisim.extras.benchmark.figure import figure_file  # Importing matplotlib is slow.

        return figure_file(tables, kind)

    title = f"kuaisim benchmark, version {VERSION}"
    label = options.latex_label or "tab:benchmark"
    flat = [row for table in tables for row in _flat_rows(table)]
    return Content(parts, flat, label, lambda: render(title, parts), figure)


def _flat_rows(table: TaskTable) -> Iterator[dict[str, Any]]:
    """Make a dict for each row on each setting. Each repeats its row's aggregate."""
    for line in table.lines:
        for setting, result in line.row.results.items():
            yield (
                {"task": table.task, "setting": setting, "label": line.row.label}
                | _about(line)
                | {"metric": TASKS[table.task].primary_metric}
                | result.model_dump()
                | flat_estimates({"aggregate": line.row.aggregate})
            )
