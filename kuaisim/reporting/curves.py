"""A leaderboard's learning curves and their bands, which the page and the figures both draw."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kuaisim.core.statistics import bootstrap_intervals
from kuaisim.platform.tracking.mlflow_reader import MlflowReader
from kuaisim.reporting.columns import row_name
from kuaisim.reporting.grouping import Leaderboard
from kuaisim.reporting.options import BANDS, Band


@dataclass(frozen=True)
class Curve:
    """One row's mean over its seeds. A row that does not learn is level from start to end."""

    label: str
    """The row's label in its experiment, which decides its colour."""
    name: str
    steps: list[int]
    means: list[float]
    learns: bool
    seeds: int = 1
    band: tuple[list[float], list[float]] | None = None
    """The lower and the upper edge. A single seed has none."""


def curves(
    reader: MlflowReader,
    leaderboard: Leaderboard,
    metric: str,
    band: Band,
    only: Sequence[str] | None = None,
) -> list[Curve]:
    """Return each row's curve, best first. `only` keeps the rows with those labels."""
    rows = [row for row in leaderboard.rows if not only or row.label in only]
    all_runs = [run for runs in leaderboard.runs.values() for run in runs]
    learners = [run for row in rows for run in leaderboard.runs.get(row.label, []) if run.learns]
    last = max(int(run.params["user_steps"]) for run in learners or all_runs)
    found = []
    for row in rows:
        label, name = leaderboard.first_label(row), row_name(row.label, row.offline)
        if not leaderboard.learns(row):
            level = [row.metrics[metric]["mean"]] * 2
            found.append(Curve(label, name, [0, last], level, learns=False))
            continue
        runs = leaderboard.runs[row.label]
        table = pd.DataFrame([reader.curve(run, metric) for run in runs]).T.dropna().sort_index()
        means = table.mean(axis=1).tolist()
        edges = band_edges(table.to_numpy(), band) if len(runs) > 1 else None
        steps = table.index.tolist()
        found.append(Curve(label, name, steps, means, learns=True, seeds=len(runs), band=edges))
    return found


def band_edges(values: NDArray[np.float64], band: Band) -> tuple[list[float], list[float]]:
    """`values` has a row for each step and a column for each seed."""
    seeds = values.shape[1]
    if band == "range":
        low, high = values.min(1), values.max(1)
    elif band == "se":
        error = values.std(1, ddof=1) / np.sqrt(seeds)
        low, high = values.mean(1) - error, values.mean(1) + error
    else:
        low, high = bootstrap_intervals(values)
    return low.tolist(), high.tolist()


def band_note(drawn: Sequence[Curve], band: Band) -> str:
    """Say how many seeds the curves have, and what their bands are."""
    seeds = [curve.seeds for curve in drawn if curve.learns]
    if not seeds:
        return "No row learns, so each line is level."
    if max(seeds) == 1:
        return "One seed, so there are no bands."
    count = f"{min(seeds)} to {max(seeds)}" if min(seeds) < max(seeds) else seeds[0]
    return f"Mean of {count} seeds. Bands: {BANDS[band]}."
