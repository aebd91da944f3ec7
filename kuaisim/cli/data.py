"""Commands on logs: inspect, fit and synthesize."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer
from rich.console import RenderableType

from kuaisim.cli.output import Json, number, show, table
from kuaisim.cli.progress import fit_aloud

Data = Annotated[str, typer.Argument(help="The folder of an unpacked KuaiRand archive.")]
MinInteractions = Annotated[
    int,
    typer.Option(min=1, help="Drop users and items with fewer rows, until none is left to drop."),
]
SeedOption = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]


def inspect(data: Data, min_interactions: MinInteractions = 5, json: Json = False) -> None:
    """Show what is read from a log, what is dropped and what is kept."""
    from kuaisim.data.kuairand import read_kuairand
    from kuaisim.data.prepare import prepare
    from kuaisim.data.summary import summarise
    from kuaisim.location import local_path

    log = read_kuairand(local_path(data))
    summary = summarise(log, prepare(log, min_interactions))
    show(summary, json, _inspection(summary, min_interactions))


def fit(
    data: Data,
    out: Annotated[str, typer.Option(help="The folder or URI for the simulator.")],
    min_interactions: MinInteractions = 5,
    seed: SeedOption = 0,
    device: Annotated[str, typer.Option(help="Where to train: cpu, cuda or cuda:N.")] = "cpu",
    json: Json = False,
) -> None:
    """Fit a simulator to a log, save it, and show how well it agrees with the test days."""
    from kuaisim.data.kuairand import read_kuairand
    from kuaisim.data.prepare import prepare
    from kuaisim.devices import device_named
    from kuaisim.location import Location, local_path
    from kuaisim.simulator.simulator import FORMAT

    device_named(device)
    Location.of(out).check_lasting("Give --out an absolute path or a URI.")
    FORMAT.check_writable(Location.of(out))
    simulator = fit_aloud(prepare(read_kuairand(local_path(data)), min_interactions), seed, device)
    simulator.save(out)
    report = {"simulator": out, "checksum": simulator.checksum, **simulator.fit_report}
    show(report, json, _fidelity(report, simulator.catalogue.behaviours.primary))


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


def _inspection(summary: Mapping[str, Any], least: int) -> Iterator[RenderableType]:
    yield f"{summary['name']}, {summary['first_day']} to {summary['last_day']}"
    yield from (f"  {file}" for file in summary["files"])
    counts = ("rows", "users", "items")
    stages = {
        "read": summary["read"],
        f"dropped (under {least})": summary["dropped"],
        "kept": summary,
    }
    yield table(
        ["", *counts], ([name, *(f"{of[c]:,}" for c in counts)] for name, of in stages.items())
    )
    yield f"{summary['sessions']:,} sessions (a user's rows of one date)."
    yield f"{summary['duplicate_rows']:,} of the rows read are exact duplicates, and are kept."
    if any((bare := summary["without_features"]).values()):
        yield f"{bare['users']:,} users and {bare['items']:,} items have no row of features."
    if gaps := list(summary["return_gaps"].items())[:3]:
        shares = ", ".join(f"{days} d {share:.1%}" for days, share in gaps)
        yield f"Return gaps: {shares}; mean {summary['mean_return_gap']:.2f} days."
    marks = {summary["primary"]: " (primary)"}
    rates = summary["rates"].items()
    yield table(
        ["behaviour", "rate"], ([name + marks.get(name, ""), number(r)] for name, r in rates)
    )


def _fidelity(report: Mapping[str, Any], primary: str) -> Iterator[RenderableType]:
    days = report["days"]
    yield table(
        ["", "rows", "from", "to"],
        ([part, f"{rows:,}", *days[part]] for part, rows in report["rows"].items()),
    )
    yield "On the test days:"
    columns = {
        "auc": "AUC",
        "two_means_auc": "two-means\nAUC",
        "logged_rate": "logged\nrate",
        "simulated_rate": "simulated\nrate",
        "logged_primary_given": f"logged with\n{primary}",
        "simulated_primary_given": f"drawn with\n{primary}",
    }
    rows = ([name, *(number(report[key][name]) for key in columns)] for name in report["auc"])
    yield table(["behaviour", *columns.values()], rows)
    drift = report["drift"]
    yield (
        f"Over {drift['items']} simulated items, the mean {primary} propensity goes from "
        f"{drift['propensity_before']:.3f} to {drift['propensity_after']:.3f};\n"
        f"its correlation across users with the start is {number(drift['correlation'], '.2f')}."
    )
    returns = report["returns"]
    yield (
        f"Returns, on a held-out fifth of the users: log-likelihood "
        f"{number(returns['log_likelihood'])} a session, against "
        f"{number(returns['constant_log_likelihood'])} for a constant hazard each day;\n"
        f"simulated return days are {number(returns['total_variation'], '.3f')} in total variation "
        f"from the logged ones.\nThe log puts lambda at {returns['fitted_lambda']:.3f}; "
        "the retention task assumes 1 unless env.lambda_ is set."
    )
    yield f"Saved to {report['simulator']} (checksum {report['checksum'][:12]})."
