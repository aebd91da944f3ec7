"""What `compare` found, laid out for the terminal and for a page that a manager can read."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

import numpy as np
from scipy.special import ndtri

from kuaisim.core.statistics import half_width
from kuaisim.envs.registry import task_named
from kuaisim.evaluation.comparison import Comparison
from kuaisim.evaluation.gate import POWER, as_share, as_shares
from kuaisim.evaluation.held_out import HeldOut
from kuaisim.reporting.page import Bullets, Chart, Charts, Decision, Heading, Part, Series, render
from kuaisim.reporting.tables import Table, interval, number

Challengers = Mapping[str, Comparison]
"""Each challenger's comparison, by its name."""

_MEASURES = {
    "listwise": "reward ({}) per item shown",
    "session": "reward ({}) per session",
    "retention": "days until a user returns",
}
_ADVICE = {
    "better": ("good", "Run the A/B test", "{b} is likely to do better than {a}."),
    "worse": ("bad", "Do not run the A/B test", "{b} is likely to do worse than {a}."),
    "tie": (
        "plain",
        "No clear gain",
        "The log shows no gain of {b} over {a} that is worth a test.",
    ),
    "cannot_judge": ("doubt", "The log cannot decide", "It cannot tell whether {b} beats {a}."),
}
_CHECKS = {
    "user_auc": "logged: per-user AUC",
    "later_reward": "logged: reward per new item",
    "avg_l_reward": "randomised: reward",
}
_MEANINGS = {
    "request/avg_l_reward": "the mean reward of a slate's items",
    "request/max_l_reward": "the mean reward of the best of 128 users' slates",
    "request/coverage": "the number of different items in 128 users' slates",
    "request/catalogue_coverage": "the share of all items that were shown",
    "request/ild": "intra-list diversity, or how unlike each other a slate's items are",
}
_AUC_USERS = (
    "Per-user AUC compares only rows that have the same user, and the same position and context if "
    "the log names those, since they change the response too. So it counts only the users who "
    "have such rows both with and without a response."
)
_ASSUMPTIONS = {
    "rho": "How much users skip items that resemble the rest of a slate",
    "kappa": "How slowly users return to their starting state",
    "repeats": "Whether an item that was seen lately gets a response",
    "initial_temper": "How patient users are",
    "lambda_": "How much a good session brings users back",
    "selection_correction": "How much of the logging policy's taste is assumed to be the users'",
}


def for_terminal(a: str, challengers: Challengers, conditions: str) -> Iterator[Table | str]:
    """Each verdict follows its evidence, so that it is the last thing on the screen."""
    yield conditions
    for b, result in challengers.items():
        yield f"\nA is {a}\nB is {b}"
        yield _metrics(result)
        yield _variants(result)
        yield from _sign_changes(result)
        yield from (*_held_out(result), _segments(result), *_guards(result))
        yield from result.notes
        yield f"\nQuestion: {result.question}\nVerdict on B: {result.verdict}"
        yield from (f"- {line}" for line in (*result.reasons, *_figures(result)))
    if len(challengers) > 1:
        yield _overview(challengers)


def page(a: str, challengers: Challengers) -> str:
    """Return one HTML file, with the decisions first."""
    if len(challengers) == 1:
        ((b, result),) = challengers.items()
        return render(f"Does {b} deserve an A/B test?", [*_challenger(a, b, result)])
    parts: list[Part] = [f"Each challenger is compared with the current ranker, {a}."]
    parts.append(_overview(challengers))
    for b, result in challengers.items():
        parts += [Heading(f"Does {b} deserve one?"), *_challenger(a, b, result)]
    return render("Which ranker deserves an A/B test?", parts)


def _challenger(a: str, b: str, result: Comparison) -> Iterator[Part]:
    tone, advice, finding = _ADVICE[result.verdict]
    lines = [finding.format(a=a, b=b)]
    is_undecided = result.lift_verdict == "cannot_judge"
    if result.verdict != result.lift_verdict:
        advice = advice if result.verdict == "worse" else "Check a guardrail first"
        lines = [guard.sentence() for guard in result.guards if guard.status != "passed"]
    elif is_undecided:
        lines += result.reasons[:1]
    lines += [
        f"Caution: {a if name == 'A' else b} may have been trained on the rows that test it."
        for name in result.suspects
    ]
    yield Decision(advice, lines + _figures(result, b), tone)
    yield f"A is the current ranker, {a}, and B is {b}. The question was: {result.question}"
    if half_width(result.judged_lift) and not is_undecided:
        yield _distribution(result)
    yield Heading("Why")
    yield Bullets([reason for reason in result.reasons if reason not in result.warnings])
    if result.warnings:
        yield Bullets(result.warnings, warn=True)
    yield Heading("Guardrails and other metrics")
    if not result.guards:
        yield "No guardrail was set."
    yield from _guards(result)
    yield _metrics(result)
    yield (
        f"This table is the simulator's alone. The verdict's lift in {_metric(result)} also allows "
        "for what the rankers may know and the simulator does not, so it can differ, and its "
        "interval is usually wider. Go by the verdict's."
    )
    yield Bullets([f"{name} is {text}." for name, text in _MEANINGS.items() if name in result.lift])
    yield Heading("Segments")
    yield "With many segments, one or two will seem to differ by chance."
    yield _segments(result)
    if result.held_out != HeldOut():
        yield Heading("Real rows that were held out")
        yield from _held_out(result)
    yield Heading("Example slates")
    for example in result.examples:
        rows = list(zip_longest(example.history, example.a, example.b, fillvalue=""))
        headers = ["Lately responded to", f"A: {a}", f"B: {b}"]
        yield Table(headers, rows, f"A {example.user} user", is_text=True)
    yield Heading("Assumptions")
    yield (
        "The users are simulated from the log. Nothing here measures what happens over weeks, such "
        "as boredom or a lost habit. The table repeats the simulation with one assumption changed."
    )
    yield _variants(result, explains=True)
    yield from _sign_changes(result)
    yield from (note for note in result.notes if note not in result.warnings)


def _measure(result: Comparison) -> str:
    return _MEASURES[result.task].format(result.reward)


def _metric(result: Comparison) -> str:
    return task_named(result.task).primary_metric


def _base(result: Comparison) -> float:
    return result.a[_metric(result)]["mean"]


def _chance(probability: float) -> str:
    """No model deserves a claim of certainty."""
    if probability > 0.99:
        return "over 99%"
    return "under 1%" if probability < 0.01 else f"{probability:.0%}"


def _figures(result: Comparison, b: str = "B") -> list[str]:
    """A lift that cannot be judged is no forecast, so it gets none of these."""
    if result.lift_verdict == "cannot_judge":
        return []
    least = as_share(result.min_lift, _base(result)).removeprefix("+")
    gain = f"gains more than {least}" if result.min_lift else "gains"
    lines = [
        f"The expected change in {_measure(result)} is "
        f"{as_shares(result.judged_lift, _base(result))}, with {100 * result.confidence:.3g}% "
        f"confidence. The chance that {b} {gain} is {_chance(result.probability_better)}."
    ]
    if result.sample_size and result.verdict != "worse":
        visit = "one simulated visit each. If real users see fewer items, it needs more of them"
        if result.items_per_visit:
            visit = (
                f"one visit each, of {result.items_per_visit:,.1f} items, which is the mean of the "
                "log's sessions"
            )
        lines.append(
            f"An A/B test would need at least {result.sample_size:,} users in each arm, for an "
            f"{POWER:.0%} chance of finding a change of that size. That is for {visit}."
        )
    return lines


def _overview(challengers: Challengers) -> Table:
    rows = []
    for name, result in challengers.items():
        figures = [as_shares(result.judged_lift, _base(result)), _chance(result.probability_better)]
        unmet = [f"{own.metric} {own.status}" for own in result.guards if own.status != "passed"]
        guards = [", ".join(unmet) or "passed"] if result.guards else []
        rows.append([name, result.verdict, *(figures if _figures(result) else ["-", "-"]), *guards])
    headers = ["challenger", "verdict", "change", "chance of a gain", "guardrails"]
    caption = f"The intervals allow for there being {len(rows)} challengers."
    return Table(headers[: len(rows[0])], rows, caption)


def _distribution(result: Comparison) -> Charts:
    base, lift = _base(result), result.judged_lift
    scale, unit = (100 / base, "%") if base > 0 else (1, "")
    reach = float(ndtri((1 + result.confidence) / 2))

    def curve(deviations: float) -> tuple[list[float], list[float]]:
        steps = np.linspace(-deviations, deviations, 81)
        lifts = (lift["mean"] + steps * half_width(lift) / reach) * scale
        return lifts.tolist(), np.exp(-(steps**2) / 2).tolist()

    inside = curve(reach)
    series = [
        Series("the likely range", *inside, "curve", ([0] * len(inside[1]), inside[1])),
        Series("the likely range", *curve(reach + 2), "curve"),
        Series("no change", [0, 0], [0, 1.05], "dashes"),
    ]
    if result.min_lift:
        least = result.min_lift * scale * (-1 if task_named(result.task).lower_is_better else 1)
        series.append(Series("the smallest gain worth having", [least] * 2, [0, 1.05], "dashes"))
    title, x = "How likely each change is", f"Change in {_measure(result)}"
    axes = {"ticksuffix": unit}, {"visible": False}
    return Charts([Chart(title, x, "", series, *axes)], columns=1, height_px=250)


def _metrics(result: Comparison) -> Table:
    verdicts = dict.fromkeys(result.gains, "better") | dict.fromkeys(result.harms, "WORSE")
    for guard in result.guards:
        if guard.status == "passed" and guard.metric in result.harms:
            verdicts[guard.metric] = "worse, within its guardrail"
    rows = []
    for name, lift in result.lift.items():
        means = (number(metrics[name]["mean"]) for metrics in (result.a, result.b))
        rows.append([name, *means, interval(lift, "+.4f"), verdicts.get(name, "")])
    return Table(["metric", "A", "B", "lift ± 95%", "simulated B is"], rows)


def _variants(result: Comparison, explains: bool = False) -> Table:
    metric, rows = _metric(result), []
    for variant in result.variants:
        setting = f"{variant.setting}={variant.value}"
        label = f"{_ASSUMPTIONS[variant.setting]}: {setting}" if explains else setting
        rows.append([label, interval(variant.lift[metric], "+.4f")])
    return Table(["with", f"lift in {metric}"], rows)


def _sign_changes(result: Comparison) -> list[str]:
    changes = [
        f"With {variant.setting}={variant.value}, the lift changes sign in "
        f"{', '.join(variant.sign_changes)}."
        for variant in result.variants
        if variant.sign_changes
    ]
    return changes or ["No significant lift changes sign under these assumptions."]


def _guards(result: Comparison) -> Sequence[Table]:
    rows = []
    for guard in result.guards:
        limit, change = as_share(guard.limit, guard.a), as_shares(guard.lift, guard.a)
        rows.append([guard.metric, f"{guard.a:.4g}", limit, change, guard.status])
    return [Table(["guardrail", "A", "limit", "change", "status"], rows)] if rows else []


def _segments(result: Comparison) -> Table:
    rows = [
        [
            segment.description,
            f"{segment.users:,}",
            number(segment.a),
            as_shares(segment.lift, segment.a),
        ]
        for segment in result.segments
    ]
    return Table(["segment", "users", "A", "change, with its 95% interval"], rows)


def _held_out(result: Comparison) -> Iterator[Table | str]:
    held_out, rows = result.held_out, []
    top = held_out.top_k
    if top:
        for name, found in (("Recall", top.recall), ("NDCG", top.ndcg)):
            means = number(found.a["mean"]), number(found.b["mean"]), ""
            lift = interval(found.lift, "+.4f")
            rows.append([f"logged: {name}@{top.k}", f"{top.users:,}", *means, lift])
    for check in filter(None, (held_out.logged, held_out.randomised)):
        scores = [number(estimate["mean"]) for estimate in (check.a, check.b, check.simulator)]
        rows.append(
            [_CHECKS[check.metric], f"{check.users:,}", *scores, interval(check.lift, "+.4f")]
        )
    estimate = held_out.off_policy
    if estimate:
        scores = [number(own["mean"] if own else None) for own in (estimate.a, estimate.b)]
        lift = "too little overlap"
        if estimate.lift and not estimate.warnings:
            lift = interval(estimate.lift, "+.4f")
        rows.append(["off-policy estimate: reward", f"{estimate.users:,}", *scores, "", lift])
    if rows:
        headers = ["real held-out rows", "users", "A", "B", "simulator", "lift ± 95%"]
        names = " and ".join(result.suspects)
        caption = names and f"{names} may have seen the test rows, so those confirm nothing."
        yield Table(headers, rows, caption)
    if held_out.logged and held_out.logged.metric == "user_auc":
        yield _AUC_USERS
