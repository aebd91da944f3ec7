"""Commands on storage: list, delete and clean."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from kuaisim.cli.output import Json, StorageOption, Tracking, quiet_stdout, show, stderr
from kuaisim.core.errors import InputError
from kuaisim.reporting.tables import Table

if TYPE_CHECKING:
    from kuaisim.platform.housekeeping.clean import Leftover
    from kuaisim.platform.housekeeping.inventory import Summary
    from kuaisim.platform.storage.layout import Storage
    from kuaisim.platform.tracking.mlflow_reader import MlflowReader

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


def list_experiments(
    storage: StorageOption = "runs", tracking: Tracking = None, json: Json = False
) -> None:
    """List the experiments in storage, with their trials, their sizes and their MLflow runs."""
    from kuaisim.platform.housekeeping.inventory import experiments_in

    with quiet_stdout():
        store, reader = _open(storage, tracking)
        summaries = [experiment.summary() for experiment in experiments_in(store, reader)]
    rows = [
        [
            summary.name,
            f"{summary.finished:,}",
            f"{summary.unfinished:,}",
            decimal(summary.bytes),
            "-" if summary.mlflow_runs is None else f"{summary.mlflow_runs:,}",
            "running" if summary.running else "",
        ]
        for summary in summaries
    ]
    listing = Table(["experiment", "finished", "unfinished", "size", "MLflow runs", ""], rows)
    document = {
        "storage": str(store.root),
        "experiments": [asdict(summary) for summary in summaries],
    }
    show(document, json, [listing if summaries else f"{store.root} holds no experiments."])


def delete(
    name: Annotated[str, typer.Argument(help="The experiment.")],
    storage: StorageOption = "runs",
    tracking: Tracking = None,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Delete an experiment's results, policies and MLflow runs. It asks first."""
    from kuaisim.platform.housekeeping.delete import delete_experiment

    def confirm(summary: "Summary") -> bool:
        folder = store.experiment(summary.name)
        place = folder.resolve() if folder.is_link else store.root
        return yes or _ask(
            f"Delete {summary.name} from {place} for good? It has {summary.finished:,} finished "
            f"and {summary.unfinished:,} unfinished trials ({decimal(summary.bytes)}), and "
            f"{summary.mlflow_runs or 0:,} MLflow runs."
        )

    with quiet_stdout():
        store, reader = _open(storage, tracking)
        done = delete_experiment(name, store, reader, confirm)
    deleted = [
        f"Deleted {summary.name} ({decimal(summary.bytes)})." for summary in done.experiments
    ]
    show(asdict(done), json, [*deleted, *done.notes])


def clean(
    storage: StorageOption = "runs",
    tracking: Tracking = None,
    checkpoints: Annotated[
        bool,
        typer.Option(
            "--checkpoints", help="Remove every checkpoint. Interrupted trials then start again."
        ),
    ] = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Remove the files that no result needs. It asks first, and keeps every finished trial."""
    from kuaisim.platform.housekeeping.clean import clean

    def confirm(leftovers: Sequence["Leftover"]) -> bool:
        sizes: Counter[str] = Counter()
        for leftover in leftovers:
            prefix = f"{leftover.experiment}: " if leftover.experiment else ""
            sizes[prefix + leftover.kind] += leftover.bytes
        for kind, size in sizes.items():
            stderr.print(f"  {kind} ({decimal(size)})", soft_wrap=True)
        return yes or _ask(f"Remove these from {store.root}?")

    with quiet_stdout():
        store, reader = _open(storage, tracking)
        done = clean(store, reader, checkpoints, confirm)
    freed = sum(leftover.bytes for leftover in done.removed)
    experiments = [
        {
            "name": name,
            "bytes": sum(
                leftover.bytes for leftover in done.removed if leftover.experiment == name
            ),
            "running": name in done.running,
        }
        for name in done.experiments
    ]
    lines = [f"Freed {decimal(freed)}." if done.removed else "Nothing was removed."]
    for name in done.running:
        lines.append(f"{name} is running, so it and the simulators were left alone.")
    if done.killed_runs:
        lines.append(f"Marked {done.killed_runs} abandoned MLflow run(s) as killed.")
    document = {
        "experiments": experiments,
        "removed": [str(leftover.place) for leftover in done.removed],
        "bytes": freed,
        "killed_runs": done.killed_runs,
    }
    show(document, json, lines)


def _open(storage: str, tracking: str | None) -> tuple["Storage", "MlflowReader | None"]:
    from kuaisim.platform.storage.layout import Storage
    from kuaisim.platform.tracking.mlflow_reader import MlflowReader

    store = Storage(storage)
    return store, MlflowReader.if_any(store, tracking)


def _ask(question: str) -> bool:
    stderr.print(f"{question} [y/N] ", end="", soft_wrap=True)
    try:
        return input().strip().lower() in ("y", "yes")
    except EOFError:
        stderr.print()
        raise InputError(
            "there was no answer, so nothing was deleted. Add --yes to go ahead."
        ) from None
