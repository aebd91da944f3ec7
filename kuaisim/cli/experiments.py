"""Commands on experiments: init, run, sweep, demo, ui and report."""

from collections.abc import Iterable
from dataclasses import asdict
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from kuaisim.cli.output import (
    Json,
    LatexLabel,
    Out,
    Rename,
    Rerun,
    StorageOption,
    Tracking,
    quiet_stdout,
    show,
    stderr,
)
from kuaisim.cli.progress import print_failure, reporting_progress
from kuaisim.cli.run_output import address_lines, leaderboard, planned_trials, search_results
from kuaisim.reporting.tables import Table

if TYPE_CHECKING:
    from kuaisim.platform.config.experiment import Experiment
    from kuaisim.platform.execution.run import ExperimentResult

File = Annotated[str, typer.Argument(help="An experiment file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Keys that replace the file's, as in env.rho=0 seeds=[0,1]."
    ),
]


def init(
    folder: Annotated[str, typer.Argument(help="The folder to write them in.")] = "experiments",
    json: Json = False,
) -> None:
    """Write the example experiments and the benchmark's files. Existing files are left alone."""
    from kuaisim.core.paths import Location
    from kuaisim.platform.config.experiment import ready_folder

    ready = ready_folder()
    written, kept = [], []
    sources = [
        *ready.glob("*.yaml"),
        *ready.glob("benchmark/**/*.yaml"),
        *ready.glob("benchmark/*.json"),
    ]
    for source in sorted(sources):
        target = Location.of(folder) / source.relative_to(ready).as_posix()
        if target.exists():
            kept.append(str(target))
        else:
            target.write(source.read_bytes())
            written.append(str(target))
    lines = [f"Wrote {path}" for path in written] + [f"Kept your {path}" for path in kept]
    show({"written": written, "kept": kept}, json, lines)


def run(
    file: File,
    overrides: Overrides = None,
    rerun: Rerun = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the file and list its trials. Start nothing.")
    ] = False,
    json: Json = False,
) -> None:
    """Train every algorithm on every seed, record each in MLflow, and rank them."""
    from kuaisim.platform.config.experiment import load_experiment

    experiment = load_experiment(file, overrides or [])
    if dry_run:
        _dry_run(experiment, rerun, json)
    else:
        _run(experiment, rerun, json)


def sweep(
    file: File, overrides: Overrides = None, rerun: Rerun = False, json: Json = False
) -> None:
    """Try settings from the file's search spaces, then train the best ones on fresh seeds."""
    from kuaisim.platform.config.experiment import load_experiment

    experiment = load_experiment(file, overrides or [])
    with reporting_progress(_primary_metric(experiment), rerun) as reporter:
        from kuaisim.platform.sweeps.sweep import run_sweep

        result = run_sweep(experiment, reporter, rerun)
    _show_result(result, json, chain(search_results(result), leaderboard(result, experiment)))


def demo(storage: StorageOption = "runs", json: Json = False) -> None:
    """Fit a simulator to a synthetic log, and train a policy past the best playlist, offline."""
    from kuaisim.core.paths import local_path
    from kuaisim.data.synthetic import SyntheticLog
    from kuaisim.platform.config.experiment import Experiment
    from kuaisim.platform.storage.layout import Storage

    log = local_path(str(Storage(storage).experiment("demo") / "synthetic"))
    n_rows = SyntheticLog().write(log)
    stderr.print(f"Wrote a synthetic log of {n_rows:,} rows")
    experiment = Experiment.parse(
        {
            "name": "demo",
            "data": str(log),
            "task": "session",
            "env": {"scenario": ["hidden_interests", "filter_bubble"], "leave": "probabilistic"},
            "algorithms": {
                "slot_ppo": {"gamma": 0.9},
                "myopic_slot_ppo": {"algorithm": "slot_ppo", "gamma": 0},
                "playlist": {},
                "adaptive": {},
            },
            "user_steps": 80_000,
            "evaluation": {"every": 10_000, "users": 1024},
            "resources": {"backend": "ray"},
            "storage": storage,
        }
    )
    _run(experiment, rerun=False, json=json)


def ui(
    name: Annotated[
        str | None, typer.Argument(help="The experiment; by default the newest.")
    ] = None,
    storage: StorageOption = "runs",
    tracking: Tracking = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to serve on.")] = 5000,
    json: Json = False,
) -> None:
    """Serve MLflow on 127.0.0.1, and print the addresses of an experiment's curves and runs."""
    from kuaisim.platform.storage.layout import Storage
    from kuaisim.platform.tracking.mlflow_reader import MlflowReader
    from kuaisim.platform.tracking.server import addresses, check_free, serve
    from kuaisim.platform.tracking.tracker import is_server

    reader = MlflowReader.of(Storage(storage), tracking)
    found = addresses(reader, name, port)
    if not is_server(reader.uri):
        check_free(port)
    show(asdict(found), json, address_lines(found))
    if not is_server(reader.uri):
        stderr.print("Starting MLflow. Ctrl-C stops it.")
        serve(reader.uri, Storage(storage), port)


def report(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The experiments' names.")],
    output_format: Annotated[
        Literal["table", "markdown", "latex", "csv"],
        typer.Option("--format", help="The format of the printed output."),
    ] = "table",
    out: Out = None,
    earlier: Annotated[
        bool, typer.Option("--all", help="Also show the runs of earlier settings and code.")
    ] = False,
    baseline: Annotated[
        str | None,
        typer.Option(help="Compare every other label with this one, with Holm-corrected p-values."),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(
            help="The tables' columns, separated by commas: any metrics, seeds, difference, p, "
            "significant and gap_closed."
        ),
    ] = None,
    rename: Rename = None,
    latex_label: LatexLabel = None,
    band: Annotated[
        Literal["se", "range", "bootstrap"],
        typer.Option(
            help="The band over seeds around a curve: one standard error, the minimum to the "
            "maximum, or a 95% bootstrap interval."
        ),
    ] = "se",
    metric: Annotated[
        str | None, typer.Option(help="The metric in a figure. By default it is the primary one.")
    ] = None,
    curves: Annotated[
        list[str] | None,
        typer.Option(
            "--curve", help="Draw only this label in a figure. You can repeat this option."
        ),
    ] = None,
    width: Annotated[
        float | None,
        typer.Option(
            help="A figure's width in inches. By default it is 3.25, or 6.75 with over three "
            "leaderboards."
        ),
    ] = None,
    ylim: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="The limits of a figure's vertical axis."),
    ] = None,
    storage: StorageOption = "runs",
    tracking: Tracking = None,
    json: Json = False,
) -> None:
    """Rank the runs that MLflow holds, and write tables and figures of them."""
    from kuaisim.platform.storage.layout import Storage
    from kuaisim.platform.tracking.mlflow_reader import MlflowReader
    from kuaisim.reporting import formats
    from kuaisim.reporting.grouping import read_report
    from kuaisim.reporting.options import ReportOptions
    from kuaisim.reporting.outputs import Content, check_names, outputs

    options = ReportOptions.parse(
        {
            "baseline": baseline,
            "columns": columns,
            "latex_label": latex_label,
            "band": band,
            "metric": metric,
            "curves": curves,
            "width": width,
            "ylim": ylim,
            "rename": rename,
        }
    )
    files = outputs(out or (), options, printed="json" if json else output_format)
    with quiet_stdout():
        found = read_report(MlflowReader.of(Storage(storage), tracking), names, earlier, options)
    check_names(found)
    content = Content.of(found)
    for output in files:
        output.write(content)
        stderr.print(f"Wrote {output.file}", soft_wrap=True)
    if json or output_format == "table":
        document = {"rows": formats.rows(found), "aggregate": formats.aggregate_rows(found)}
        show(document | {"notes": found.notes}, json, content.parts)
    else:
        print(content.text(output_format), end="")
        if output_format == "csv":  # A CSV file has no place for the notes.
            for note in found.notes:
                stderr.print(note, soft_wrap=True)


def _run(experiment: "Experiment", rerun: bool, json: bool) -> None:
    with reporting_progress(_primary_metric(experiment), rerun) as reporter:
        from kuaisim.platform.execution.run import run_experiment

        result = run_experiment(experiment, reporter, rerun)
    _show_result(result, json, leaderboard(result, experiment))


def _dry_run(experiment: "Experiment", rerun: bool, json: bool) -> None:
    from kuaisim.platform.execution.dry_run import dry_run

    with quiet_stdout():
        found = dry_run(experiment, rerun)
    show(asdict(found), json, planned_trials(found))


def _primary_metric(experiment: "Experiment") -> str:
    from kuaisim.envs.registry import task_named

    return task_named(experiment.task).primary_metric


def _show_result(result: "ExperimentResult", json: bool, parts: Iterable[Table | str]) -> None:
    show(result.as_json(), json, parts)
    for failure in result.failures:
        print_failure(failure.name, failure.error, failure.traceback)
    if result.failures:
        raise typer.Exit(1)
