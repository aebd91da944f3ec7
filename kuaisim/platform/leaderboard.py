"""Runs side by side, with the references."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from kuaisim.algorithms.references import REFERENCES
from kuaisim.envs.intervals import mean_of
from kuaisim.envs.metrics import Metrics, lift

FLOOR, BASELINE, CEILING = "random", "best_rate", "myopic_oracle"


@dataclass(frozen=True)
class Score:
    """One evaluation of one label."""

    label: str
    algorithm: str
    metrics: Metrics
    per_user: pd.DataFrame


@dataclass(frozen=True)
class Row:
    label: str
    algorithm: str
    seeds: int
    """How many the intervals are over. With 1, as for a reference, they are over users."""
    metrics: Metrics
    lift_over_best_rate: Metrics
    gap_closed: float | None
    """On the headline metric: 0 is `random` and 1 is `myopic_oracle`."""


def leaderboard(
    scores: Sequence[Score], references: Mapping[str, Score], headline: str
) -> list[Row]:
    """Best first. `references` are added where the scores lack them."""
    groups: dict[tuple[str, str], list[Score]] = {}
    for score in scores:
        groups.setdefault((score.label, score.algorithm), []).append(score)
    listed = {score.algorithm for score in scores}
    groups |= {(name, name): [score] for name, score in references.items() if name not in listed}
    floor, ceiling = (references[name].metrics[headline]["mean"] for name in (FLOOR, CEILING))

    rows = []
    for (label, algorithm), group in groups.items():
        runs = group[:1] if algorithm in REFERENCES else group  # A seed does not change those.
        metrics = _over_seeds([run.metrics for run in runs])
        lifts = _over_seeds([lift(run.per_user, references[BASELINE].per_user) for run in runs])
        closed = (
            (metrics[headline]["mean"] - floor) / (ceiling - floor) if ceiling > floor else None
        )
        rows.append(Row(label, algorithm, len(runs), metrics, lifts, closed))
    return sorted(rows, key=lambda row: -row.metrics[headline]["mean"])


def _over_seeds(runs: Sequence[Metrics]) -> Metrics:
    if len(runs) == 1:
        return runs[0]
    return {name: mean_of([run[name]["mean"] for run in runs]) for name in runs[0]}
