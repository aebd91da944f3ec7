"""Commands on logs: download, inspect, fit and synthesize."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from kuaisim.cli.output import Json, quiet_stdout, show, stderr
from kuaisim.cli.progress import fit_with_progress
from kuaisim.core.errors import InputError
from kuaisim.reporting.tables import Table, number

if TYPE_CHECKING:
    from kuaisim.simulator.simulator import Simulator

_NAMES = "kuairand-pure, kuairand-1k, kuairand-27k, kuairec, ml-1m or jester"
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
    show(summary, json, inspection(summary))


def fit(
    data: Data,
    out: Annotated[str, typer.Option(help="The folder or URI for the simulator.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="The model's settings, as in epochs=4."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="posterior, recurrent, transformer, rl4rs, recsim, recogym, virtual_taobao, or "
            "your own as package.module:Class. The default is posterior, or under the paper "
            "preset recurrent."
        ),
    ] = None,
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
    subset: Annotated[
        Literal["kuairand-v1", "jester-v1"] | None,
        typer.Option(help="Read only the benchmark's rows of an official data set."),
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
    from kuaisim.reporting.fidelity.judgement import judge
    from kuaisim.reporting.fidelity.layout import fidelity_text
    from kuaisim.reporting.fidelity.weaknesses import weaknesses
    from kuaisim.simulator.fit import FitSettings
    from kuaisim.simulator.stored_form import FORMAT

    limits = {"max_users": max_users, "max_items": max_items, "min_interactions": min_interactions}
    config = {"model": model, "settings": as_mapping(settings or []), "preset": preset}
    options = FitSettings.parse(limits | config | {"seed": seed, "split": split, "subset": subset})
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
        "judgement": asdict(judge(evidence)),
        "weaknesses": weaknesses(evidence),
        "session_length_distance": evidence.depth_distance,
        "run_id": _track(simulator, page, storage, tracking),
        **simulator.fit_report,
    }
    for note in options.mismatch_note(simulator):
        stderr.print(note, soft_wrap=True)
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


def inspection(summary: Mapping[str, Any]) -> Iterator[Table | str]:
    """Lay out the summary of a log, which `inspect --json` prints as it is."""
    yield from _description(summary)
    yield from _sizes(summary)
    yield from _unbiased_rows(summary)
    yield from summary["notes"]
    yield _rates(summary)
    if summary["amounts"]:
        rows = [
            [name, *(f"{value:.4g}" for value in statistics.values())]
            for name, statistics in summary["amounts"].items()
        ]
        yield Table(["amount", "mean", "median", "largest"], rows)
    yield from _contexts(summary)


def _description(summary: Mapping[str, Any]) -> Iterator[str]:
    if summary["doubts"]:
        yield "This log needs a description."
        yield from (f"- {doubt}" for doubt in summary["doubts"])
        yield (
            "What follows is read with this guess. Check it, save it as a .yaml file, and give "
            "that to `fit`.\n"
        )
    elif summary["description"]:
        yield "The log is read as follows. To change that, save this as a .yaml file and edit it.\n"
    if summary["description"]:
        yield summary["description"]


def _sizes(summary: Mapping[str, Any]) -> Iterator[Table | str]:
    timed = summary["sessions"] is not None
    if timed:
        yield f"{summary['name']}, {summary['first_day']} to {summary['last_day']}"
    else:
        yield summary["name"]
    yield from (f"  {file}" for file in summary["files"])
    counts = ("rows", "users", "items")
    read, dropped, kept = (
        [f"{stage[count]:,}" for count in counts]
        for stage in (summary["read"], summary["dropped"], summary)
    )
    reasons = ([f"  {reason}", f"{rows:,}"] for reason, rows in summary["dropped_rows"].items())
    yield Table(["", *counts], [["read", *read], ["dropped", *dropped], *reasons, ["kept", *kept]])
    if timed:
        yield f"{summary['sessions']:,} sessions ({summary['session_rule']})."
    yield f"{summary['duplicate_rows']:,} of the rows read are exact duplicates, and are kept."
    for kind, count in summary["without_features"].items():
        if count:
            yield f"{count:,} of the {summary[kind]:,} {kind} have no features."
    if summary["return_gaps"]:
        gaps = list(summary["return_gaps"].items())[:3]
        shares = ", ".join(f"{days} d {share:.1%}" for days, share in gaps)
        yield f"Return gaps: {shares}; mean {summary['mean_return_gap']:.2f} days."


def _unbiased_rows(summary: Mapping[str, Any]) -> Iterator[str]:
    unbiased = summary["unbiased"]
    if not unbiased:
        return
    why = "".join(f"; {reason}: {rows:,}" for reason, rows in unbiased["dropped_rows"].items())
    if summary["randomised"]:
        yield f"Of {unbiased['read']:,} randomised rows, {unbiased['rows']:,} are kept{why}."
        yield (
            "The rows of half of their users will fit the selection correction, and those of "
            "the other half will test it."
        )
    else:
        yield f"Of {unbiased['read']:,} unbiased rows, {unbiased['rows']:,} will test a fit{why}."


def _rates(summary: Mapping[str, Any]) -> Table:
    marks = {summary["primary"]: " (primary)"} | dict.fromkeys(summary["negative"], " (negative)")
    columns = {"rate": summary["rates"]}
    if summary["randomised"]:
        columns["rate on\nrandom items"] = summary["unbiased"]["rates"]
    if summary["random_rates"]:
        columns["stated rate on\nrandom items"] = summary["random_rates"]
    rates = [
        [name + marks.get(name, ""), *(number(column.get(name)) for column in columns.values())]
        for name in summary["rates"]
    ]
    return Table(["behaviour", *columns], rates)


def _contexts(summary: Mapping[str, Any]) -> Iterator[Table | str]:
    for name, values in summary["contexts"].items():
        rows = [
            [value or "(empty)", f"{found['rows']:,}", number(found["rate"])]
            for value, found in values.items()
        ]
        yield Table([name, "rows", f"{summary['primary']} rate"], rows)
    commonest = summary["commonest_context"]
    if commonest:
        named = ", ".join(f"{name} = {value or '(empty)'}" for name, value in commonest.items())
        yield f"The commonest context is {named}. An env serves it by default."
