"""Turns a report into tables and notes, which every output format shares."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.leaderboard import TIERS, row_notes
from kuaisim.reporting.aggregate import aggregates, ends_of
from kuaisim.reporting.columns import (
    Column,
    best_of,
    metric_column,
    oracles_of,
    row_name,
    table_of,
    tier_table,
)
from kuaisim.reporting.current_runs import grouped
from kuaisim.reporting.grouping import Leaderboard, Report, experiment_names
from kuaisim.reporting.tables import INTERVALS, Table, gap_note, heading, in_words, interval, number

_ONE_SEED = "With one seed, this compares two policies, not their algorithms."


def parts(report: Report) -> Iterator[Table | str]:
    """Yield all of a report's tables, and then the sentences that go under them."""
    yield from across_scenarios(report)
    yield from side_by_side(report)
    for leaderboard in report.leaderboards:
        yield from leaderboard_tables(leaderboard, report.options.columns)
    yield from explanations(report)
    yield from report.notes


def leaderboard_tables(leaderboard: Leaderboard, chosen: Sequence[str] | None) -> Iterator[Table]:
    """Yield a table for each tier, or one table of the chosen columns on the task's own tier."""
    rows = leaderboard.rows
    tiers = [rows[0].own_tier] if chosen else list(rows[0].tiers)
    shows_tests = not chosen or "p" in chosen or "significant" in chosen
    for tier in tiers:
        ranked = sorted(rows, key=lambda row: row.tiers[tier].rank)
        note = " ".join([INTERVALS, *row_notes(ranked)])
        if leaderboard.baseline and shows_tests:
            note += (
                f" Differences in {heading(TIERS[tier].primary_metric)} from {leaderboard.baseline}"
                f" are tested with Holm's correction for {len(rows) - 1} comparisons."
            )
        caption = leaderboard.title if chosen else f"{leaderboard.title}: {tier} tier"
        yield replace(tier_table(rows, tier, chosen), caption=caption, note=note)


def across_scenarios(report: Report) -> Iterator[Table]:
    """Yield a table for each task, of the gap closed on each of its leaderboards and the mean."""
    rows = [row for leaderboard in report.leaderboards for row in leaderboard.rows]
    offline = {row.label for row in rows if row.offline}
    oracles = oracles_of(rows)

    def best(shares: Mapping[str, float | None], spec: str) -> set[str]:
        return best_of({label: shares[label] for label in shares.keys() - oracles}, spec)

    for (floor, ceiling), ranking in aggregates(report.leaderboards):
        columns = []
        for name in ranking[0].gap_closed:
            shares = {row.label: row.gap_closed[name] for row in ranking}
            texts = {label: number(share, ".0%") for label, share in shares.items()}
            columns.append(Column(name, texts, best(shares, ".0%")))
        scores = {row.label: row.score for row in ranking if row.score}
        texts = {label: interval(score, ".1%") for label, score in scores.items()}
        means = {label: score["mean"] for label, score in scores.items()}
        columns.append(Column("mean", texts, best(means, ".1%")))
        names = {row.label: row_name(row.label, row.label in offline) for row in ranking}
        caption = f"{ranking[0].task} task: gap closed from {floor} to {ceiling}, and its mean"
        yield table_of(names, columns, caption, INTERVALS, oracles)


def side_by_side(report: Report) -> Iterator[Table]:
    """Give each leaderboard of a task a column. The paper preset always has a separate table."""
    by_task = defaultdict(list)
    for leaderboard in report.leaderboards:
        by_task[leaderboard.task, leaderboard.preset].append(leaderboard)
    for (task, _), leaderboards in by_task.items():
        if len(leaderboards) == 1:
            continue
        metric = TASKS[task].primary_metric
        columns = []
        headers = experiment_names(leaderboards) or [each.name for each in leaderboards]
        for header, leaderboard in zip(headers, leaderboards, strict=True):
            by_label = metric_column(metric, leaderboard.rows)
            names = {row.label: row_name(row.label, row.offline) for row in leaderboard.rows}
            texts = {names[label]: text for label, text in by_label.texts.items()}
            best = {names[label] for label in by_label.best}
            columns.append(Column(header, texts, best))
        all_names = sorted({name for column in columns for name in column.texts})
        caption = f"{task} task: {heading(metric)}, side by side. Compare within a column"
        oracles = oracles_of(row for leaderboard in leaderboards for row in leaderboard.rows)
        yield table_of({name: name for name in all_names}, columns, caption, INTERVALS, oracles)


def explanations(report: Report) -> Iterator[str]:
    yield INTERVALS
    with_leader = [each for each in report.leaderboards if each.baseline is None]
    if with_leader:
        oracles = oracles_of(row for leaderboard in with_leader for row in leaderboard.rows)
        aside = f" other than {in_words(oracles)}" if oracles else ""
        yield (
            f"The leader is the best row{aside}. A paired difference from it is significant if its "
            f"interval excludes zero, with no correction for the number of rows. {_ONE_SEED}"
        )
    if report.options.baseline is not None:
        yield (
            f"A paired difference from {report.options.baseline} is significant if p is below "
            "0.05. The p-values are from two-sided t-tests, with Holm's correction for the number "
            f"of rows in the table. The intervals are not corrected. {_ONE_SEED}"
        )
    for same in grouped(report.leaderboards, lambda leaderboard: ends_of(leaderboard.rows)):
        ends = ends_of(same[0].rows)
        if ends and len(same) == len(report.leaderboards):
            yield gap_note(ends)
        elif ends:
            yield f"{'; '.join(leaderboard.title for leaderboard in same)}. {gap_note(ends)}"
    if any(leaderboard.task == "retention" for leaderboard in report.leaderboards):
        yield "A lower return day is better."
