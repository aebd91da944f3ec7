"""One score for each label across the leaderboards of a task: its mean share of the gap closed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kuaisim.core.statistics import Estimate, interval_around, linearised
from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.leaderboard import LeaderboardRow
from kuaisim.policies.registry import gap_ends
from kuaisim.reporting.current_runs import grouped
from kuaisim.reporting.grouping import Leaderboard

Ends = tuple[str, str]


@dataclass(frozen=True)
class Aggregate:
    task: str
    label: str
    gap_closed: dict[str, float | None]
    """The label's result on each leaderboard, or None if it was not run there."""
    score: Estimate | None
    """Their mean, or None if one is missing. The interval is over the seeds and the users."""


def aggregates(leaderboards: Sequence[Leaderboard]) -> Iterator[tuple[Ends, list[Aggregate]]]:
    """Yield the rows, best first, of each task whose leaderboards have a gap of the same kind.

    A gap that ends at the myopic oracle does not count, since it leaves out what planning earns.
    """
    groups = defaultdict(list)
    for leaderboard in _latest_evaluations(leaderboards):
        ends = ends_of(leaderboard.current_rows)
        if ends and ends[1] != "myopic_oracle":
            groups[leaderboard.task, leaderboard.preset, ends].append(leaderboard)
    for (task, _, ends), group in groups.items():
        if len(group) > 1:
            labels = {row.label for leaderboard in group for row in leaderboard.current_rows}
            by_name = {leaderboard.name: leaderboard.rows for leaderboard in group}
            rows = [aggregate(task, label, by_name) for label in sorted(labels)]
            yield ends, sorted(rows, key=lambda row: -row.score["mean"] if row.score else np.inf)


def ends_of(rows: Sequence[LeaderboardRow]) -> Ends | None:
    """Return the policies at 0% and 100% of a leaderboard's gap closed, if it has a gap."""
    has_gap = any(row.gap_closed is not None for row in rows)
    return gap_ends({row.algorithm for row in rows}) if has_gap else None


def _latest_evaluations(leaderboards: Sequence[Leaderboard]) -> list[Leaderboard]:
    """Of leaderboards that differ only in how they were evaluated, keep the one last run.

    One that was evaluated in its own simulator comes first, as it does in the benchmark.
    """

    def setting(leaderboard: Leaderboard) -> dict[str, str]:
        return {
            key: text for key, text in leaderboard.conditions.items() if "evaluation." not in key
        }

    def preference(leaderboard: Leaderboard) -> tuple[bool, str]:
        runs = [run for seeds in leaderboard.runs.values() for run in seeds]
        is_own = "evaluation.simulator" not in leaderboard.conditions
        return is_own, max(run.requested_at for run in runs)

    return [max(reversed(same), key=preference) for same in grouped(leaderboards, setting)]


def aggregate(
    task: str, label: str, leaderboards: Mapping[str, Sequence[LeaderboardRow]]
) -> Aggregate:
    """Average a label's gap closed over these leaderboards, which are given by name."""
    gaps = []
    means: dict[str, float | None] = dict.fromkeys(leaderboards)
    for name, rows in leaderboards.items():
        gap = _gap_closed(task, label, rows)
        if gap:
            gaps.append(gap)
            means[name] = float(np.mean(list(gap.by_seed.values())))
    if len(gaps) < len(leaderboards):
        return Aggregate(task, label, means, None)
    # The leaderboards may share their users and seeds, so their errors are not independent.
    # They are therefore added episode by episode, and seed by seed.
    longest = max(len(gap.errors) for gap in gaps)
    by_user = np.zeros(longest)
    for gap in gaps:
        by_user[: len(gap.errors)] += gap.errors * longest / len(gap.errors) / len(gaps)
    if all(gap.by_seed.keys() == gaps[0].by_seed.keys() for gap in gaps):
        seeds = gaps[0].by_seed
        by_seed = [np.mean([[gap.by_seed[seed] for seed in seeds] for gap in gaps], 0)]
    else:
        by_seed = [np.array([*gap.by_seed.values()]) / len(gaps) for gap in gaps]
    mean = float(sum(sample.mean() for sample in by_seed))
    return Aggregate(task, label, means, interval_around(mean, [by_user, *by_seed]))


class _Gap(NamedTuple):
    by_seed: dict[int, float]
    errors: NDArray[np.float64]
    """A value for each episode. Their mean has the error that sampling the users gives."""


def _gap_closed(task: str, label: str, rows: Sequence[LeaderboardRow]) -> _Gap | None:
    own = next((row for row in rows if row.label == label), None)
    ends = ends_of(rows)
    if own is None or ends is None:
        return None
    metric = TASKS[task].primary_metric

    def episodes(row: LeaderboardRow) -> NDArray[np.float64]:
        return np.array([score.episodes[metric] for score in row.scores.values()])

    by_algorithm = {row.algorithm: row for row in rows}
    floor, ceiling = (episodes(by_algorithm[name]).mean(0) for name in ends)
    gap = ceiling - floor
    gains = episodes(own) - floor
    by_seed = dict(zip(own.scores, (gains.mean(1) / gap.mean()).tolist(), strict=True))
    values = linearised(gains.mean(0), gap)
    return _Gap(by_seed, values - values.mean())
