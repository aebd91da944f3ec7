"""The layout of the fidelity report, which both the terminal and the page show.

`sections` lists the report's sections in order. Each has a function that yields its sentences,
tables and charts. Those of the opening summary are below, and the others are in `response_sections`
and `env_sections`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kuaisim.reporting.fidelity import env_sections, response_sections
from kuaisim.reporting.fidelity.evidence import Evidence
from kuaisim.reporting.fidelity.judgement import MODEL_NAMES, judge
from kuaisim.reporting.fidelity.weaknesses import weaknesses
from kuaisim.reporting.page import Bullets, Entry, Heading, PageOnly, Part, render
from kuaisim.reporting.tables import Table, number
from kuaisim.simulator.report import FitReport


@dataclass(frozen=True)
class Section:
    title: str
    entries: Iterable[Entry]
    is_conclusion: bool = False
    """The terminal prints such a section last, because that is what stays on the screen."""


def sections(evidence: Evidence) -> Iterator[Section]:
    """Yield the report's sections in the page's order. One without entries is not shown."""
    report, responses = evidence.report, evidence.report.responses
    yield Section("What it can be used for", _judgement(evidence))
    yield Section("Beside ordinary models", _ranking(report, evidence.primary))
    yield Section("New items", _new_items(report, evidence.primary))
    yield Section("Where it is poor", _weaknesses(evidence), is_conclusion=True)
    yield Section("The fit", _overview(evidence))
    if responses is not None:
        yield Section(
            "What differs among users and items",
            response_sections.taste_effects(responses, evidence.primary),
        )
        yield Section("Checks on randomised rows", response_sections.randomised_checks(responses))
        yield Section("The selection correction", response_sections.selection_correction(report))
        yield Section("Responses on the test rows", response_sections.on_test_rows(responses))
        yield Section(
            "Responses on the unbiased rows", response_sections.on_unbiased_rows(responses.unbiased)
        )
        yield Section(
            "Drift over a long rollout",
            response_sections.rollout_drift(responses, evidence.primary),
        )
    yield Section("Amounts", response_sections.amounts(report))
    yield Section("Sessions and returns", env_sections.sessions_and_returns(evidence))
    yield Section("What is fitted, and what is assumed", env_sections.fitted_and_assumed(evidence))


def fidelity_page(evidence: Evidence) -> str:
    """Return the report as an HTML page."""
    parts: list[Part] = []
    for section in sections(evidence):
        shown = [entry.part if isinstance(entry, PageOnly) else entry for entry in section.entries]
        if shown:
            parts.append(Heading(section.title))
        parts += shown
    return render(f"How far to trust the simulator of {evidence.simulator.name}", parts)


def fidelity_text(evidence: Evidence) -> Iterator[Table | str]:
    """Yield the report as lines and tables for a terminal."""
    for section in sorted(sections(evidence), key=lambda section: section.is_conclusion):
        shown = [entry for entry in section.entries if not isinstance(entry, PageOnly)]
        if shown:
            yield f"\n{section.title}:"
        for entry in shown:
            if isinstance(entry, Bullets):
                yield from entry.lines()
            else:
                yield entry


def _judgement(evidence: Evidence) -> Iterator[Entry]:
    judgement = judge(evidence)
    yield judgement.summary
    if judgement.uses:
        leads = [f"{use.job}: {use.answer}." for use in judgement.uses]
        yield Bullets([use.reason for use in judgement.uses], leads=leads)


def _ranking(report: FitReport, primary: str) -> Iterator[Entry]:
    ranking, choices = report.ranking, report.choices
    metric = f"precision@{choices.top}" if choices else "per-user AUC"
    subject = "Items that are new to a user" if choices else f"The ranking for {primary}"
    if ranking is None and choices is not None:
        scores = {"simulator": choices.precision, "recent popularity": choices.popularity_precision}
        rows = [[name, number(score)] for name, score in scores.items()]
        caption = f"{subject}, on the test rows of {choices.users:,} users"
        yield Table(["ranked by", metric], rows, caption)
    if ranking is None or ranking.score is None:
        return
    rows = [["simulator", number(ranking.score), ""]]
    for name, model in ranking.ordinary.items():
        lead = f"{ranking.score - model.score:+.4f} ± {(model.lead_high - model.lead_low) / 2:.4f}"
        rows.append([MODEL_NAMES[name], number(model.score), lead])
    caption = f"{subject}, on the test rows of {ranking.users:,} users"
    yield Table(["ranked by", metric, "simulator's lead"], rows, caption)
    yield PageOnly(
        "The ordinary models learn from every row but the test rows, and the validation rows "
        "choose their settings. Each lead has a 95% interval, paired over the users."
    )
    if ranking.sampled_users is not None:
        yield (
            f"The personalised models learned from a sample of {ranking.sampled_users:,} users, so "
            "they would do somewhat better with the whole log."
        )


def _new_items(report: FitReport, primary: str) -> Iterator[Entry]:
    check = report.new_items
    if check is None:
        return
    rows = [
        ["only its features, as a new item", f"{check.score:.4f} ± {check.margin:.4f}"],
        ["its logged rows too", number(check.known_score)],
    ]
    caption = f"The ranking for {primary}, with each of {check.items:,} items held out whole"
    yield Table(["an item is known by", "per-user AUC"], rows, caption)
    if check.score - check.margin <= 0.5:
        yield "That is not clearly better than chance, so do not trust its ranking of new items."
    yield PageOnly(
        "Each fifth of the items is predicted from the others, and ranked on the test rows. The "
        "95% interval is over those fifths. The users' tastes were learned from all the items."
    )


_TEST_ROWS = {
    "days": "those of the last days",
    "last_rows": "each user's last 5",
    "last_share": "the last 15% of each user's",
}


def _overview(evidence: Evidence) -> Iterator[Entry]:
    simulator, report = evidence.simulator, evidence.report
    yield PageOnly(
        f"The {report.model} model, {report.preset} preset, seed {report.seed}; checksum "
        f"{simulator.checksum[:12]}."
    )
    yield (
        f"The simulator has {len(simulator.user_ids):,} users and {simulator.n_items:,} items. "
        f"The test rows are {_TEST_ROWS[report.split]}."
    )
    headers = ["", "rows", "from", "to"] if report.days["train"] else ["", "rows"]
    rows = [[part, f"{count:,}", *(report.days[part] or ())] for part, count in report.rows.items()]
    yield Table(headers, rows)
    if report.knows_test_rows:
        yield (
            "The saved simulator knows the whole log. The checks are of a fit that never saw the "
            "test rows."
        )
    if report.choices is not None:
        choices = report.choices
        source = "as stated." if choices.rate_is_stated else "assumed. State one as `random_rates`."
        yield (
            "The log has only positives, so the simulator is a model of which items each user "
            f"chooses. Its rate on random items is {choices.rate:g}, which is {source}"
        )
        yield PageOnly(
            "Such a log cannot show the effect of position, or when users leave. An item that the "
            "logging policy promoted looks like one that users want."
        )
    yield from map(PageOnly, report.notes)  # The terminal showed them before the fit began.


def _weaknesses(evidence: Evidence) -> Iterator[Entry]:
    found = weaknesses(evidence)
    yield Bullets(found, warn=True) if found else "No check found a weakness."
