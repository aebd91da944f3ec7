"""Commands on logs: download, inspect, fit and synthesize."""

from typing import Annotated, Literal

import typer

from kuaisim.cli import reports
from kuaisim.cli.output import Json, show
from kuaisim.cli.progress import fit_aloud

_NAMES = "kuairand-pure, kuairand-1k, kuairand-27k, kuairec or ml-1m"
Data = Annotated[
    str,
    typer.Argument(
        help=f"An official archive, its folder or its name ({_NAMES}); or your own CSV or Parquet "
        "file, a folder of them, or a YAML description."
    ),
]
MinInteractions = Annotated[
    int,
    typer.Option(min=1, help="Drop users and items with fewer rows, until none is left to drop."),
]
MaxUsers = Annotated[int | None, typer.Option(min=1, help="Read a sample of this many users.")]
MaxItems = Annotated[int | None, typer.Option(min=1, help="Read this many most shown items.")]
SeedOption = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]


def download(name: Annotated[str, typer.Argument(help=f"{_NAMES}.")], json: Json = False) -> None:
    """Fetch an official archive into the cache, unless it is there, and check it."""
    from kuaisim.data.files.download import ARCHIVES, download

    path, md5 = download(name), ARCHIVES[name.lower()].md5
    checked = "Its checksum is right." if md5 else "No checksum of it is known."
    show({"path": str(path), "md5": md5}, json, [f"{name} is at {path}", checked])


def inspect(
    data: Data,
    min_interactions: MinInteractions = 5,
    max_users: MaxUsers = None,
    max_items: MaxItems = None,
    json: Json = False,
) -> None:
    """Show what is read from a log, what is dropped and what is kept."""
    from kuaisim.data.prepare import prepare
    from kuaisim.data.readers.registry import read_log
    from kuaisim.data.readers.rows import Cut
    from kuaisim.data.summary import summarise

    log = read_log(data, Cut.parse({"max_users": max_users, "max_items": max_items}))
    summary = summarise(log, prepare(log, min_interactions))
    show(summary, json, reports.inspection(summary))


def fit(
    data: Data,
    out: Annotated[str, typer.Option(help="The folder or URI for the simulator.")],
    min_interactions: MinInteractions = 5,
    max_users: MaxUsers = None,
    max_items: MaxItems = None,
    split: Annotated[
        Literal["days", "last_rows", "last_share"] | None,
        typer.Option(
            help="What is held out: the last days, or each user's last 5 + 5 rows, or last "
            "15% + 15%. By default, what suits the data set."
        ),
    ] = None,
    seed: SeedOption = 0,
    device: Annotated[str, typer.Option(help="Where to train: cpu, cuda or cuda:N.")] = "cpu",
    json: Json = False,
) -> None:
    """Fit a simulator to a log, save it, and show how well it agrees with the test rows."""
    from kuaisim.data.prepare import prepare
    from kuaisim.data.readers.registry import read_log
    from kuaisim.data.readers.rows import Cut
    from kuaisim.devices import device_named
    from kuaisim.location import Location
    from kuaisim.simulator.simulator import FORMAT

    device_named(device)
    Location.of(out).check_lasting("Give --out an absolute path or a URI.")
    FORMAT.check_writable(Location.of(out))
    cut = Cut.parse({"max_users": max_users, "max_items": max_items})
    simulator = fit_aloud(prepare(read_log(data, cut), min_interactions, split), seed, device)
    simulator.save(out)
    primary = simulator.catalogue.behaviours.primary
    report = {"simulator": out, "checksum": simulator.checksum, "primary": primary}
    report |= simulator.fit_report
    show(report, json, reports.fidelity(report, primary))


def synthesize(
    out: Annotated[str, typer.Argument(help="The folder for the log.")],
    users: int = 2000,
    items: int = 500,
    days: int = 14,
    rows_per_session: Annotated[float, typer.Option(help="The mean.")] = 4,
    seed: SeedOption = 0,
    json: Json = False,
) -> None:
    """Write a synthetic log in KuaiRand's layout."""
    from kuaisim.data.synthetic import SyntheticLog
    from kuaisim.location import local_path

    size = {"users": users, "items": items, "days": days, "rows_per_session": rows_per_session}
    rows = SyntheticLog.parse({**size, "seed": seed}).write(local_path(out))
    show({"path": out, "rows": rows}, json, [f"Wrote {rows:,} rows to {out}"])
