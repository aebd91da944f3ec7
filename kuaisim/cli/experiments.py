"""Commands on experiments: run, demo and ui."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kuaisim.cli.leaderboard import leaderboard
from kuaisim.cli.output import Json, notes, quiet_stdout, show
from kuaisim.cli.progress import fit_aloud, trial_progress

if TYPE_CHECKING:
    from kuaisim.platform.experiment import Experiment

StorageOption = Annotated[str, typer.Option(help="The folder that holds the results.")]


def run(
    file: Annotated[Path, typer.Argument(help="An experiment file.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="As in simulator=sims/kuairand seeds=[0,1]."),
    ] = None,
    rerun: Annotated[bool, typer.Option("--rerun", help="Redo finished trials too.")] = False,
    json: Json = False,
) -> None:
    """Train every algorithm on every seed, record each in MLflow, and rank them."""
    from kuaisim.platform.experiment_file import load_experiment

    _run(load_experiment(file, overrides or []), rerun, json)


def demo(storage: StorageOption = "runs", json: Json = False) -> None:
    """From a synthetic log to a simulator, a trained policy and a leaderboard, offline."""
    from kuaisim.data.synthetic import SyntheticLog
    from kuaisim.platform.experiment import Experiment
    from kuaisim.platform.storage import Storage

    log = Storage(storage).root / "demo" / "synthetic"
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
    from kuaisim.envs.registry import task_named
    from kuaisim.platform.source import simulator_folder

    headline = task_named(experiment.task).headline
    simulator = simulator_folder(experiment, fit_aloud)
    with quiet_stdout(), trial_progress(headline) as watch:
        from kuaisim.platform.run import run_experiment

        report = run_experiment(experiment, simulator, watch, rerun)
    show(asdict(report), json, leaderboard(report, experiment))
    for failure in report.failures:
        notes.print(f"Failed: {failure.label} seed {failure.seed}: {failure.error}", soft_wrap=True)
    if report.failures:
        notes.print("Each traceback is in its MLflow run, as error.txt.")
        raise typer.Exit(1)
