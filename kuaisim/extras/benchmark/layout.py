"""Sets the user's row among the published ones: a table for each task, with its notes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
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
from kuaisim.reporting.tables import INTERVALS, Table, gap_note, heading, in_words, interval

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

    @property
    def is_set_aside(self) -> bool:
        return not self.is_comparable or self.row.algorithm in ORACLES


@dataclass(frozen=True)
class TaskTable:
    task: str
    settings: list[str]
    """The settings that are shown, which may be only some of the task's."""
    aggregated: list[str]
    """The settings that the aggregate needs."""
    lines: list[Line]
    """The rows, best first."""
    gaps: list[str]
    """The sentences that say how the aggregate is made, or why there is none."""
    warnings: list[str]

    @property
    def has_aggregate(self) -> bool:
        return _covers(self.settings, self.aggregated)

    def table(self) -> Table:
        metric = TASKS[self.task].primary_metric
        lowest = TASKS[self.task].lower_is_better
        columns = []
        for name in self.settings:
            results = {line.name: line.row.results.get(name) for line in self.lines}
            estimates = {key: result.estimate for key, result in results.items() if result}
            columns.append(self._column(name, estimates, format_of(metric), lowest))
        if self.has_aggregate:
            scores = {line.name: line.row.aggregate for line in self.lines if line.row.aggregate}
            columns.append(self._column("gap closed", scores, ".1%", lowest=False))
        caption = f"kuaisim benchmark, version {VERSION}, {self.task} task: {heading(metric)}"
        if lowest:
            caption += " (lower is better)"
        names = {line.name: line.marked_name for line in self.lines}
        note = " ".join([*self.warnings, *self.gaps, INTERVALS])
        aside = [line.name for line in self.lines if line.is_set_aside]
        return replace(table_of(names, columns, caption, note, aside), is_wide=len(columns) > 2)

    def _column(
        self, header: str, estimates: Mapping[str, Mapping[str, Any]], spec: str, lowest: bool
    ) -> Column:
        means = {
            line.name: estimates[line.name]["mean"]
            for line in self.lines
            if line.name in estimates and not line.is_set_aside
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
    wanted: Sequence[Setting],
    names: Mapping[str, str],
) -> list[TaskTable]:
    """Lay out the wanted settings, or those that the user's row finished, with new `names`."""
    by_task = {entry.row.task: entry for entry in entries}
    known = published.settings if published else {}
    tables = []
    for task in TASKS:
        entry = by_task.get(task)
        of_task = [setting.name for setting in settings if setting.task == task]
        chosen = entry.row.results if entry else [setting.name for setting in wanted]
        columns = [name for name in of_task if name in chosen]
        lines = [
            line._replace(name=names.get(line.name, line.name))
            for line in _lines(task, published, entry)
            if line.row.results.keys() & columns
        ]
        if not lines:
            continue
        gaps = (entry.gaps if entry else {}) | {name: known[name].gap for name in known}
        aggregated = [name for name in of_task if name in known and known[name].aggregated]
        aggregated = entry.aggregated if entry else aggregated
        warnings = list(_warnings(entry, lines[-1].name)) if entry else []
        by_aggregate = _covers(columns, aggregated)
        lines.sort(key=lambda line: _rank(line.row, columns, by_aggregate))
        if by_aggregate or not aggregated:
            notes = list(_gap_notes(columns, aggregated, gaps, names))
        else:
            notes = [_partial_note(columns, aggregated, gaps)]
        tables.append(TaskTable(task, columns, aggregated, lines, notes, warnings))
    return tables


def _covers(settings: Sequence[str], aggregated: Sequence[str]) -> bool:
    return bool(aggregated) and set(aggregated) <= set(settings)


def _lines(task: str, published: Published | None, entry: Entry | None) -> list[Line]:
    """The user's row is the last."""
    rows = [row for row in published.rows if row.task == task] if published else []
    lines = [Line(row, row.label, is_published=True, is_comparable=True) for row in rows]
    if entry is None:
        return lines
    if not lines:  # The local references stand in for the published rows.
        lines = [Line(row, row.label, False, True) for row in entry.references]
    name = _own_name(entry.row.label, published)
    return [*lines, Line(entry.row, name, False, is_comparable=not entry.differences)]


def _rank(row: Row, settings: Sequence[str], by_aggregate: bool) -> tuple[int, float]:
    """Rank by the aggregate, else by the mean gap closed, else by the first setting's score."""
    if by_aggregate and row.aggregate:
        return -2, -row.aggregate["mean"]
    shares = [row.results[name].gap_closed for name in settings if name in row.results]
    known = [share for share in shares if share is not None]
    if len(known) == len(settings):
        return -1, -fmean(known)
    sign = 1 if TASKS[row.task].lower_is_better else -1
    place = next(place for place, name in enumerate(settings) if name in row.results)
    return place, sign * row.results[settings[place]].mean


def _partial_note(
    settings: Sequence[str], aggregated: Sequence[str], gaps: Mapping[str, tuple[str, str] | None]
) -> str:
    missing = [name for name in aggregated if name not in settings]
    is_mean = len(settings) > 1 and all(map(gaps.get, settings))
    order = "mean gap closed on them" if is_mean else f"score on {settings[0]}"
    return (
        f"These results are of {in_words(settings)} only. The task's aggregate needs "
        f"{in_words(missing)} too. Complete rows are in the order of their {order}."
    )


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
    if _covers(list(entry.row.results), entry.aggregated) and not entry.row.aggregate:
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
        for setting in filter(line.row.results.get, table.settings):
            yield (
                {"task": table.task, "setting": setting, "label": line.row.label}
                | _about(line)
                | {"metric": TASKS[table.task].primary_metric}
                | line.row.results[setting].model_dump()
                | flat_estimates({"aggregate": line.row.aggregate})
            )
