"""Commands on logs: download, inspect, fit and synthesize."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from kuaisim.cli import data_output
from kuaisim.cli.output import Json, quiet_stdout, show, stderr
from kuaisim.cli.progress import fit_with_progress
from kuaisim.core.errors import InputError

if TYPE_CHECKING:
    from kuaisim.simulator.simulator import Simulator

_NAMES = "kuairand-pure, kuairand-1k, kuairand-27k, kuairec or ml-1m"
Data = Annotated[
    str,
    typer.Argument(
        help=f"An official archive, its folder or its name ({_NAMES}); or your own CSV, Parquet "
        "or JSON Lines file, a folder of them, or a YAML description."
    ),
]
MinInteractions = Annotated[
    int,
    typer.Option(min=1, help="Drop users and items with fewer rows, until none is left to drop."),
]
MaxUsers = Annotated[int | None, typer.Option(min=1, help="Read a sample of this many users.")]
MaxItems = Annotated[int | None, typer.Option(min=1, help="Read only the N most shown items.")]
SeedOption = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]


def download(name: Annotated[str, typer.Argument(help=f"{_NAMES}.")], json: Json = False) -> None:
    """Fetch an official archive into the cache, unless it is there, and check it."""
    from kuaisim.data.files.download import ARCHIVES, download

    path = download(name)
    md5 = ARCHIVES[name.lower()].md5
    show({"path": str(path), "md5": md5}, json, [f"{name} is at {path}", "Its checksum is right."])


def inspect(
    data: Data,
    min_interactions: MinInteractions = 5,
    max_users: MaxUsers = None,
    max_items: MaxItems = None,
    json: Json = False,
) -> None:
    """Show what is read from a log, what is dropped and what is kept."""
    from kuaisim.data.guessing.draft import DescriptionNeeded
    from kuaisim.data.load import LoadSettings
    from kuaisim.data.summary import summarise

    limits = {"max_users": max_users, "max_items": max_items, "min_interactions": min_interactions}
    settings = LoadSettings.parse(limits)
    try:
        summary = summarise(*settings.load(data))
    except DescriptionNeeded as needed:
        try:
            summary = summarise(*settings.load(needed.keys["log"], needed.keys), needed)
        except InputError as error:
            cause = error.reason if isinstance(error, DescriptionNeeded) else str(error)
            reason = f"{needed.reason}\nEven with the description below, {cause}"
            raise DescriptionNeeded(reason, needed.keys) from None
    show(summary, json, data_output.inspection(summary))


def fit(
    data: Data,
    out: Annotated[str, typer.Option(help="The folder or URI for the simulator.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="The model's settings, as in epochs=4."),
    ] = None,
    model: Annotated[
        str,
        typer.Option(
            help="recurrent, transformer, rl4rs, recsim, recogym, virtual_taobao, or your own as "
            "package.module:Class."
        ),
    ] = "recurrent",
    preset: Annotated[
        Literal["calibrated", "paper"],
        typer.Option(help="paper restores the original KuaiSim's objective and dynamics."),
    ] = "calibrated",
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
    storage: Annotated[str, typer.Option(help="Where MLflow's database is kept.")] = "runs",
    tracking: Annotated[str | None, typer.Option(help="An MLflow URI to use instead.")] = None,
    json: Json = False,
) -> None:
    """Fit a simulator to a log, save it, and report how far it can be trusted."""
    from kuaisim.core.devices import resolve_device
    from kuaisim.core.paths import Location
    from kuaisim.core.serialization import PAGE
    from kuaisim.platform.config.experiment import as_mapping
    from kuaisim.reporting.fidelity.layout import fidelity_text
    from kuaisim.reporting.fidelity.weaknesses import weaknesses
    from kuaisim.simulator.fit import FitSettings
    from kuaisim.simulator.simulator import FORMAT

    limits = {"max_users": max_users, "max_items": max_items, "min_interactions": min_interactions}
    config = {"model": model, "settings": as_mapping(settings or []), "preset": preset}
    options = FitSettings.parse(limits | config | {"seed": seed, "split": split})
    folder = Location.of(out)
    resolve_device(device)
    folder.check_persistent("Give --out an absolute path or a URI.")
    FORMAT.check_writable(folder)
    evidence, page = fit_with_progress(options.dataset(data), options, folder, device)
    simulator = evidence.simulator
    document = {
        "simulator": out,
        "checksum": simulator.checksum,
        "primary": evidence.primary,
        "page": str(folder / PAGE),
        "weaknesses": weaknesses(evidence),
        "session_length_distance": evidence.depth_distance,
        "run_id": _track(simulator, page, storage, tracking),
        **simulator.fit_report,
    }
    saved = f"\nSaved to {out} (checksum {simulator.checksum[:12]})."
    show(document, json, [*fidelity_text(evidence), saved])


def _track(simulator: "Simulator", page: str, storage: str, uri: str | None) -> str | None:
    """Log the fit to MLflow. The simulator is already saved, so a failure is only a warning."""
    from kuaisim.core.serialization import PAGE
    from kuaisim.platform.storage.layout import Storage
    from kuaisim.platform.tracking.tracker import FIT_EXPERIMENT, log_summary
    from kuaisim.reporting.fidelity.record import fit_record

    try:
        with quiet_stdout():
            record = fit_record(simulator, {PAGE: page})
            return log_summary(record, FIT_EXPERIMENT, Storage(storage), uri, stderr.print)
    except InputError as error:
        stderr.print(f"The fit was not logged to MLflow: {error}", soft_wrap=True)
        return None


def synthesize(
    out: Annotated[str, typer.Argument(help="The folder for the log.")],
    users: Annotated[int, typer.Option(help="The number of users.")] = 2000,
    items: Annotated[int, typer.Option(help="The number of items.")] = 500,
    days: Annotated[int, typer.Option(help="The number of days.")] = 14,
    rows_per_session: Annotated[float, typer.Option(help="The mean session length.")] = 4,
    platform: Annotated[
        Literal["promotes", "random", "personalises", "personalises_wrongly"],
        typer.Option(
            help="How items are chosen: good ones for everyone, uniformly, by the user's taste, "
            "or by another user's."
        ),
    ] = "promotes",
    random_rows: Annotated[
        int, typer.Option(min=0, help="Also write a random log of this many rows.")
    ] = 0,
    seed: SeedOption = 0,
    json: Json = False,
) -> None:
    """Write a synthetic log in KuaiRand's layout."""
    from kuaisim.core.paths import local_path
    from kuaisim.data.synthetic import SyntheticLog

    size = {"users": users, "items": items, "days": days, "rows_per_session": rows_per_session}
    log = SyntheticLog.parse(
        size | {"platform": platform, "random_rows": random_rows, "seed": seed}
    )
    rows = log.write(local_path(out))
    written = f"{rows:,} rows"
    if random_rows:
        written += f" and {random_rows:,} random rows"
    report = {"path": out, "rows": rows, "random_rows": random_rows}
    show(report, json, [f"Wrote {written} to {out}"])
