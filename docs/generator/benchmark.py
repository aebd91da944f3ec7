"""The page of the benchmark's published rows, from the file that benchmarks/publish.py writes."""

from collections.abc import Iterator
from pathlib import Path

from kuaisim.extras.benchmark.layout import NO_ROWS, TaskTable, task_tables
from kuaisim.extras.benchmark.results import Published
from kuaisim.extras.benchmark.settings import default_folder, load_settings
from kuaisim.reporting.formats import markdown
from kuaisim.reporting.tables import INTERVALS, Table, number


def page(folder: Path | None = None) -> Iterator[str]:
    yield "# The benchmark's published rows"
    folder = folder or default_folder()
    published = Published.read(folder)
    if published is None:
        yield NO_ROWS
        return
    yield (
        f"These are the results of kuaisim {published.kuaisim} on "
        "[the benchmark](../explanation/benchmark.md), which `kuaisim benchmark` also prints. "
        "[`kuaisim benchmark LABEL`](../how-to/own-algorithm.md#4-score-it-on-the-benchmark) runs "
        f"one row again. {INTERVALS}"
    )
    settings = load_settings(folder)
    for table in task_tables(settings, published, [], settings, {}):
        yield f"## {table.task.capitalize()}"
        parts = [table.table(), *filter(None, [" ".join(table.gaps)])]
        parts += [_each(table, "gap_closed", ".0%", "Gap closed on each setting")]
        parts += [_each(table, "seconds", ",.0f", "Seconds to train and evaluate one seed")]
        yield markdown(part for part in parts if isinstance(part, str) or part.rows).strip()


def _each(table: TaskTable, field: str, spec: str, caption: str) -> Table:
    """Tabulate a field of the results, without the rows that never have it."""
    rows = []
    for line in table.lines:
        values = [getattr(line.row.results.get(name), field, None) for name in table.settings]
        if any(value is not None for value in values):
            rows.append([line.name, *(number(value, spec) for value in values)])
    return Table(["", *table.settings], rows, caption)
