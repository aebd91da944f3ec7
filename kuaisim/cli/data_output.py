"""What `inspect` and `fit` print."""

from collections.abc import Iterator, Mapping
from typing import Any

from kuaisim.reporting.fidelity import findings, selection
from kuaisim.reporting.tables import Table, number

_SPLITS = {
    "days": "the test days",
    "last_rows": "each user's last 5 rows",
    "last_share": "the last 15% of each user's rows",
}
_RATES = {"logged_rate": "logged\nrate", "simulated_rate": "simulated\nrate"}


def inspection(summary: Mapping[str, Any]) -> Iterator[Table | str]:
    timed = summary["sessions"] is not None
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
    yield summary["name"] + f", {summary['first_day']} to {summary['last_day']}" * timed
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
    if gaps := list(summary["return_gaps"].items())[:3]:
        shares = ", ".join(f"{days} d {share:.1%}" for days, share in gaps)
        yield f"Return gaps: {shares}; mean {summary['mean_return_gap']:.2f} days."
    if extra := summary["unbiased"]:
        why = "".join(f"; {reason}: {rows:,}" for reason, rows in extra["dropped_rows"].items())
        if summary["randomised"]:
            yield f"Of {extra['read']:,} randomised rows, {extra['rows']:,} are kept{why}."
            yield (
                "The rows of half of their users will fit the selection correction, and those of "
                "the other half will test it."
            )
        else:
            yield f"Of {extra['read']:,} unbiased rows, {extra['rows']:,} will test a fit{why}."
    yield from summary["notes"]
    marks = {summary["primary"]: " (primary)"} | dict.fromkeys(summary["negative"], " (negative)")
    columns = {"rate": summary["rates"]}
    if summary["randomised"]:
        columns["rate on\nrandom items"] = extra["rates"]
    if summary["random_rates"]:
        columns["stated rate on\nrandom items"] = summary["random_rates"]
    rates = [
        [name + marks.get(name, ""), *(number(column.get(name)) for column in columns.values())]
        for name in summary["rates"]
    ]
    yield Table(["behaviour", *columns], rates)
    if amounts := summary["amounts"]:
        rows = [[name, *(f"{value:.4g}" for value in it.values())] for name, it in amounts.items()]
        yield Table(["amount", "mean", "median", "largest"], rows)
    yield from _contexts(summary)


def _contexts(summary: Mapping[str, Any]) -> Iterator[Table | str]:
    for name, values in summary["contexts"].items():
        rows = [
            [value or "(empty)", f"{found['rows']:,}", number(found["rate"])]
            for value, found in values.items()
        ]
        yield Table([name, "rows", f"{summary['primary']} rate"], rows)
    if commonest := summary["commonest_context"]:
        named = ", ".join(f"{name} = {value or '(empty)'}" for name, value in commonest.items())
        yield f"The commonest context is {named}. An env serves it by default."


def fidelity(report: Mapping[str, Any], primary: str) -> Iterator[Table | str]:
    yield from findings.choices(report) if "choices" in report else _responses(report, primary)
    yield from findings.amounts(report)
    yield from findings.fitted_or_assumed(report, primary)
    if (distance := report["session_length_distance"]) is not None:
        yield (
            f"With leave=fitted, simulated session lengths are {distance:.3f} in total variation "
            "from the held-out ones."
        )
    if returns := report["returns"]:
        yield (
            f"Returns, on a held-out fifth of the users: log-likelihood "
            f"{number(returns['log_likelihood'])} a session, against "
            f"{number(returns['constant_log_likelihood'])} for a constant hazard each day;\n"
            f"simulated return days are {number(returns['total_variation'], '.3f')} in total "
            f"variation from the logged ones."
        )
    yield from ["", "Where it is poor:"] if report["weaknesses"] else ()
    yield from (f"- {weakness}" for weakness in report["weaknesses"])
    yield f"\nSaved to {report['simulator']} (checksum {report['checksum'][:12]})."


def _responses(report: Mapping[str, Any], primary: str) -> Iterator[Table | str]:
    yield from selection.randomised_checks(report)
    yield from selection.correction(report)
    days = report["days"]
    yield Table(
        ["", "rows", *(("from", "to") if days["train"] else ())],
        [[part, f"{rows:,}", *(days[part] or ())] for part, rows in report["rows"].items()],
    )
    yield f"On {_SPLITS[report['split']]}:"
    given = {
        key: {name: shares[primary] for name, shares in report[key].items()}
        for key in ("logged_given", "simulated_given")
    }
    yield _by_behaviour(
        {**report, **given},
        auc="AUC",
        two_means_auc="two-means\nAUC",
        **_RATES,
        logged_given=f"logged with\n{primary}",
        simulated_given=f"drawn with\n{primary}",
    )
    yield (
        "The two-means baseline knows only each item's rate and each user's. The last two columns "
        f"are\nthe share of a behaviour's rows that also have {primary}, in the log and simulated."
    )
    drift = report["drift"]
    yield (
        f"Over {drift['items']} simulated items, the mean {primary} propensity goes from "
        f"{drift['propensity_before']:.3f} to {drift['propensity_after']:.3f};\n"
        f"its correlation across users with the start is {number(drift['correlation'], '.2f')}."
    )


def _by_behaviour(report: Mapping[str, Any], **columns: str) -> Table:
    rows = [[name, *(number(report[key][name]) for key in columns)] for name in report["auc"]]
    return Table(["behaviour", *columns.values()], rows)
