"""What a fit's report says of amounts, of a log of positives, and of what is fitted or assumed.

Both the page and `kuaisim fit` show these parts.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from kuaisim.reporting.tables import Table

_MEAN_ERROR, _QUANTILE_ERROR = 0.1, 0.2
_MIN_POSITIVES = 100
_STATISTICS = {"mean": "mean", "median": "median", "p90": "90th percentile"}


def amounts(report: Mapping[str, Any]) -> Iterator[Table]:
    if found := report.get("amounts"):
        rows = [
            [
                name,
                *(f"{it['logged'][key]:.4g} / {it['simulated'][key]:.4g}" for key in _STATISTICS),
            ]
            for name, it in found.items()
        ]
        caption = "Amounts on the test rows, as logged / simulated"
        yield Table(["amount", *_STATISTICS.values()], rows, caption)


def amount_weaknesses(report: Mapping[str, Any]) -> Iterator[str]:
    for name, it in (report.get("amounts") or {}).items():
        for key, title in _STATISTICS.items():
            logged, simulated = it["logged"][key], it["simulated"][key]
            if abs(simulated - logged) > logged * (
                _MEAN_ERROR if key == "mean" else _QUANTILE_ERROR
            ):
                yield (
                    f"On the test rows, the simulated {title} of {name} is {simulated:.4g}, and "
                    f"the logged one {logged:.4g}."
                )


def choices(report: Mapping[str, Any]) -> Iterator[Table | str]:
    found = report["choices"]
    yield (
        "The log has only positives, so the simulator is a model of which items each user chooses. "
        f"Its rate on random items is {found['rate']:g}, which is "
        + ("as stated." if found["rate_is_stated"] else "assumed. State one as `random_rates`.")
    )
    rows = [
        ["simulator", f"{found['precision']:.4f}"],
        ["recent popularity", f"{found['popularity_precision']:.4f}"],
    ]
    caption = f"Items that are new to a user, among the test rows of {found['users']:,} users"
    yield Table(["ranked by", f"precision@{found['top']}"], rows, caption)


def choice_weaknesses(report: Mapping[str, Any]) -> Iterator[str]:
    found = report["choices"]
    yield (
        "A log of positives cannot show what users saw and passed over. So it cannot show the true "
        "rates, the effect of position, when users leave, or whether recommending an item makes "
        "anyone choose it. An item that the platform promoted looks like one that users want."
    )
    if found["precision"] <= found["popularity_precision"]:
        yield "On the test rows, it ranks a user's new items no better than popularity does."
    if found["repeat_share"] > 0.1:
        yield (
            f"{found['repeat_share']:.0%} of the choices on the test rows are repeats, and by "
            "default an item among a user's last 50 gets no feedback."
        )


def fitted_or_assumed(report: Mapping[str, Any], primary: str) -> Iterator[Table]:
    """Say of each effect whether the log shows it. An env assumes it unless a setting says so."""
    if "leaving" in report and report["preset"] != "paper":  # Release 0.1.0 fitted none.
        rows = [
            ["leaving", *_leaving(report["leaving"], primary)],
            ["position", *_positions(report, primary)],
            ["a repeated item", *_repeats(report["repeats"], primary)],
        ]
        caption = "Fitted or assumed. An env uses a fitted effect only with its setting"
        yield Table(["effect", "is", "setting", "from the log"], rows, caption)


def _leaving(found: Mapping[str, Any] | None, primary: str) -> list[str]:
    if not found:
        return ["assumed", "", "needs the items shown in whole sessions"]
    slope = "no slope, as every request has a response"
    if found["slope"] is not None:
        slope = f"logit {found['slope']:+.2f} x the share with {primary}"
    return ["fitted", "leave=fitted", f"{found['sessions']:,} sessions; {slope}"]


def _positions(report: Mapping[str, Any], primary: str) -> list[str]:
    if not (found := report.get("positions")):
        return ["assumed", "", "needs the positions of the items shown"]
    shifts = found["shifts"][primary]
    listed = ", ".join(f"{it - shifts[0]:+.2f}" for it in shifts[1:6])
    state = "fitted" if report["positives"][primary] >= _MIN_POSITIVES else "mostly noise"
    return [state, "positions=fitted", f"logit of {primary} against the first: {listed}"]


def _repeats(found: Mapping[str, Any] | None, primary: str) -> list[str]:
    if not found:
        return ["assumed", "", "needs 100 repeats"]
    listed = (
        f"{it['shifts'][primary]:+.2f} {kind.replace('_', ' ')}"
        for kind, it in found.items()
        if it["shifts"]
    )
    return ["fitted", "repeats=fitted", f"logit of {primary}: {', '.join(listed)}"]
