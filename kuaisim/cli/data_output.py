"""What `inspect` prints."""

from collections.abc import Iterator, Mapping
from typing import Any

from kuaisim.reporting.tables import Table, number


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
