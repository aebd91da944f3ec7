"""The `benchmark` command."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kuaisim.cli.output import Json, LatexLabel, Out, Rename, Rerun, show, stderr
from kuaisim.cli.progress import print_failure, reporting_progress
from kuaisim.core.errors import InputError


def benchmark(
    algorithm: Annotated[
        str | None,
        typer.Argument(
            help="A built-in algorithm, a published row's label, package.module:Class or "
            "rllib:NAME. Without one, the published rows are printed."
        ),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="Experiment keys for every setting, as in storage=s3://lab/runs.",
        ),
    ] = None,
    given: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="[TASK.]KEY=VALUE",
            help="One of the algorithm's own settings: lr=0.001 for every task, or "
            "session.gamma=0.9 for one. You can repeat this option.",
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES", help="Run and show only these settings, as in boredom,habit."
        ),
    ] = None,
    tasks: Annotated[
        list[str] | None,
        typer.Option("--task", metavar="NAMES", help="Run only the settings of these tasks."),
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=FOLDER",
            help="Read a data set from a folder or an archive, in place of downloading it, as in "
            "kuairand-pure=data/KuaiRand-Pure. You can repeat this option.",
        ),
    ] = None,
    out: Out = None,
    rename: Rename = None,
    latex_label: LatexLabel = None,
    folder: Annotated[
        Path | None, typer.Option(help="A folder of settings to use in place of kuaisim's own.")
    ] = None,
    rerun: Rerun = False,
    json: Json = False,
) -> None:
    """Run an algorithm on every setting that it supports, and set it beside the published rows."""
    from kuaisim.extras.benchmark import layout, run, settings
    from kuaisim.extras.benchmark.results import Published
    from kuaisim.reporting.options import ReportOptions
    from kuaisim.reporting.outputs import outputs

    if "=" in (algorithm or "") or (given and not algorithm):
        raise InputError("name the algorithm first, as in `kuaisim benchmark ppo storage=runs`.")
    options = ReportOptions.parse({"latex_label": latex_label, "rename": rename})
    files = outputs(out or (), options)
    folder = folder or settings.default_folder()
    published = Published.read(folder)
    shown = settings.load_settings(folder, overrides or (), data or ())
    wanted = settings.chosen(shown, only or (), tasks or ())
    label = settings.label_of(algorithm, shown) if algorithm else None
    names = options.new_names(layout.row_names(shown, published, label))
    entries, failures = [], []
    if algorithm and label:
        experiments = settings.experiments_of(algorithm, given or (), wanted, shown)
        wanted = [setting for setting in wanted if setting.name in experiments]
        results = run.run_all(experiments, partial(reporting_progress, rerun=rerun), rerun)
        entries = list(run.entries_of(label, shown, experiments, results, published))
        failures = run.failures_of(results)
    tables = layout.task_tables(shown, published, entries, wanted, names)
    content = layout.content_of(tables, published, options)
    failed = [asdict(failure) | {"setting": name} for name, failure in failures]
    show(layout.as_json(tables, published) | {"failures": failed}, json, content.parts)
    for name, failure in failures:
        print_failure(f"{name}: {failure.name}", failure.error, failure.traceback)
    for output in files:
        output.write(content)
        stderr.print(f"Wrote {output.file}", soft_wrap=True)
    if failures:
        raise typer.Exit(1)
