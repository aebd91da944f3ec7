"""What a fit's report says about selection bias: the checks on randomised rows, and the correction.

Both the page and `kuaisim fit` show these parts. A report from release 0.1.0 has no correction.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from kuaisim.reporting.tables import Table, number


def randomised_checks(report: Mapping[str, Any]) -> Iterator[Table | str]:
    """Compare the simulator with the rows that no recommender chose, or say that there are none."""
    unbiased = report["unbiased"]
    if not unbiased:
        yield (
            "There are no randomised rows. So nothing checks the response to items that the "
            "platform would not have shown, which is what a new policy shows. Accuracy on logged "
            "rows cannot check it."
        )
        return
    rows = f"{unbiased['rows']:,}"
    if not report.get("correction"):
        yield f"No recommender chose the items of these {rows} unbiased rows."
    elif unbiased["randomised"]:
        yield f"These {rows} randomised rows are of users whose random rows the fit did not use."
    else:
        yield (
            f"There are no randomised rows. These {rows} unbiased rows are a dense block of some "
            "users and items, not a random sample, so they test the correction but do not fit it."
        )
    columns = {
        "real rate": ("logged_rate",),
        "rate": ("simulated_rate", "uncorrected_rate"),
        "per-user AUC": ("user_auc", "uncorrected_user_auc"),
        "log loss": ("log_loss", "uncorrected_log_loss"),
    }
    count, caption = (2, "With / without the correction") if report.get("correction") else (1, "")
    table = [
        [
            name,
            *(" / ".join(number(unbiased[k][name]) for k in it[:count]) for it in columns.values()),
        ]
        for name in unbiased["auc"]
    ]
    yield Table(["behaviour", *columns], table, caption)


def correction(report: Mapping[str, Any]) -> Iterator[Table | str]:
    """Describe the selection correction: where its terms come from, and what they do."""
    if not (fitted := report.get("correction")):
        yield "This simulator has no selection correction, so its rates are probably too high."
        return
    yield _source(fitted)
    exposure = report["exposure"]
    if not exposure["personal"]:
        yield (
            "The validation rows show no sign that the platform personalised, so the correction "
            "has no term for how well an item matches a user."
        )
    elif exposure["auc"] is not None:
        yield (
            "The exposure model tells a user's test item from an equally popular one with an AUC "
            f"of {exposure['auc']:.3f}."
        )

    def term(name: str, key: str) -> str:
        errors = fitted["standard_errors"]
        half = f" ± {1.96 * errors[name][key]:.2f}" if errors else ""
        return f"{fitted['terms'][name][key]:+.2f}{half}"

    rows = [
        [
            name,
            *(term(name, key) for key in terms),
            *(number(fitted[key][name]) for key in ("random_rates", "uncorrected_rates")),
        ]
        for name, terms in fitted["terms"].items()
    ]
    headers = ["behaviour", "level", "match", "popularity", "random items' rate", "uncorrected"]
    yield Table(headers, rows)
    if context := ", ".join(f"{key}={value}" for key, value in report["context"].items()):
        yield f"An env serves the commonest context, {context}, unless env.context names another."


def _source(fitted: Mapping[str, Any]) -> str:
    if fitted["source"] == "randomised_rows":
        return f"The selection correction is fitted on {fitted['rows']:,} randomised rows."
    assumed = "The weight of the match is an assumption."
    others = [
        name for name in fitted["terms"] if name not in (*fitted["stated_rates"], *fitted["exempt"])
    ]
    if stated := ", ".join(f"{name} {rate:g}" for name, rate in fitted["stated_rates"].items()):
        return (
            f"The selection correction's level is solved from the stated rates of random items: "
            f"{stated}. Matching them is calibration, not evidence. {assumed}"
            + f" No rate is stated for {', '.join(others)}, which may stay too high."
            * bool(others)
        )
    return (
        "The selection correction cannot set the level of the rates, because the log has neither "
        "`random_rates` nor a `random_log` of 500 rows or more. So absolute rates are probably too "
        f"high. {assumed}"
    )
