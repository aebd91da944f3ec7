"""Commands on experiments: run, sweep, demo and ui."""

from collections.abc import Iterable
from dataclasses import asdict
from itertools import chain
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from kuaisim.cli.leaderboard import leaderboard, search_results
from kuaisim.cli.output import Json, Rerun, StorageOption, notes, show
from kuaisim.cli.progress import watching

if TYPE_CHECKING:
    from kuaisim.platform.experiment import Experiment
    from kuaisim.platform.run import Report

File = Annotated[str, typer.Argument(help="An experiment file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="As in simulator=sims/kuairand seeds=[0,1]."),
]


def run(file: File, overrides: Overrides = None, rerun: Rerun = False, json: Json = False) -> None:
    """Train every algorithm on every seed, record each in MLflow, and rank them."""
    from kuaisim.platform.experiment_file import load_experiment

    _run(load_experiment(file, overrides or []), rerun, json)


def sweep(
    file: File, overrides: Overrides = None, rerun: Rerun = False, json: Json = False
) -> None:
    """Search the file's spaces with Tune, then train the best settings on fresh seeds."""
    from kuaisim.platform.experiment_file import load_experiment

    experiment = load_experiment(file, overrides or [])
    with watching(_headline(experiment), rerun) as watcher:
        from kuaisim.platform.sweep import run_sweep

        report = run_sweep(experiment, watcher, rerun)
    _conclude(report, json, chain(search_results(report), leaderboard(report, experiment)))


def demo(storage: StorageOption = "runs", json: Json = False) -> None:
    """From a synthetic log to a simulator, a trained policy and a leaderboard, offline."""
    from kuaisim.data.synthetic import SyntheticLog
    from kuaisim.location import local_path
    from kuaisim.platform.experiment import Experiment
    from kuaisim.platform.storage import Storage

    log = local_path(str(Storage(storage).experiment("demo") / "synthetic"))
    notes.print(f"Wrote a synthetic log of {SyntheticLog().write(log):,} rows")
    experiment = Experiment.parse(
        {
            "name": "demo",
            "data": str(log),
            "task": "session",
            "algorithms": {"ddpg": {}, "random": {}, "best_rate": {}, "myopic_oracle": {}},
            "user_steps": 200_000,
            "evaluation": {"every": 25_000, "users": 1024},
            "storage": storage,
        }
    )
    _run(experiment, rerun=False, json=json)


def ui(
    name: Annotated[
        str | None, typer.Argument(help="The experiment; by default the newest.")
    ] = None,
    storage: StorageOption = "runs",
    tracking: Annotated[
        str | None, typer.Option(help="The MLflow URI, if the experiment set one.")
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
    json: Json = False,
) -> None:
    """Serve MLflow on 127.0.0.1, and print the address that compares an experiment's runs."""
    from kuaisim.platform.storage import Storage
    from kuaisim.platform.tracking import is_server
    from kuaisim.platform.ui import locate, serve

    uri, address = locate(name, Storage(storage), tracking, port)
    show({"url": address}, json, [f"Compare the runs at {address}"])
    if not is_server(uri):
        notes.print("Starting MLflow. Ctrl-C stops it.")
        serve(uri, Storage(storage), port)


def _run(experiment: "Experiment", rerun: bool, json: bool) -> None:
    with watching(_headline(experiment), rerun) as watcher:
        from kuaisim.platform.run import run_experiment

        report = run_experiment(experiment, watcher, rerun)
    _conclude(report, json, leaderboard(report, experiment))


def _headline(experiment: "Experiment") -> str:
    from kuaisim.envs.registry import task_named

    return task_named(experiment.task).headline


def _conclude(report: "Report", json: bool, parts: Iterable[RenderableType]) -> None:
    show(asdict(report), json, parts)
    for failure in report.failures:
        notes.print(f"Failed: {failure.name}: {failure.error}", soft_wrap=True)
    if report.failures:
        notes.print("Each traceback is in its MLflow run, as error.txt.")
        raise typer.Exit(1)
