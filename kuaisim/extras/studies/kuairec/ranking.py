"""Averages the tasks' results, and compares each ranking with the fully observed one."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from kuaisim.core.statistics import Estimate, mean_interval
from kuaisim.extras.studies.kuairec.judging import METRICS
from kuaisim.extras.studies.results import kendall_tau

CONDITION = ["setting", "exposure", "density", "imputation"]


@dataclass(frozen=True)
class Ranking:
    """The methods, ranked by their mean turns under one condition."""

    setting: str
    exposure: str
    density: float
    imputation: str | None
    order: list[str]
    """The best method comes first."""
    tau: float | None
    """Kendall's tau with the fully observed ranking."""
    regret: float
    """The turns that its winner takes beyond the true winner's, when fully observed."""
    wrong_winner: bool
    """Whether that regret is significant."""
    reversals: list[tuple[str, str]]
    """The pairs whose first is significantly ahead here, and behind when fully observed."""
    turns_error: Estimate
    """The methods' mean turns minus their fully observed ones."""


def means(results: pd.DataFrame) -> list[dict[str, Any]]:
    """Give each metric's mean over the repeats, with its 95% interval as `_low` and `_high`."""
    rows = []
    for condition, group in _grouped(results, ["method", *CONDITION]):
        for metric in METRICS:
            found = mean_interval(group[metric])
            ends = {f"{metric}_low": found["low"], f"{metric}_high": found["high"]}
            condition |= {metric: found["mean"], **ends}
        rows.append(condition)
    return rows


def rankings(results: pd.DataFrame) -> list[Ranking]:
    """A difference is significant if its interval, paired by repeat, excludes zero."""
    turns = [
        (condition, group.pivot(index="repeat", columns="method", values="turns"))
        for condition, group in _grouped(results, CONDITION)
    ]
    full = {condition["setting"]: it for condition, it in turns if condition["density"] == 1}
    found = []
    for condition, observed in turns:
        truth = full[condition["setting"]]
        order, true_turns = list(observed.mean().sort_values(kind="stable").index), truth.mean()
        reversals = [
            (ahead, behind)
            for ahead, behind in combinations(order, 2)
            if _is_ahead(observed[ahead], observed[behind])
            and _is_ahead(truth[behind], truth[ahead])
        ]
        ranking = Ranking(
            **condition,
            order=order,
            tau=kendall_tau(observed.mean(), true_turns),
            regret=float(true_turns[order[0]] - true_turns.min()),
            wrong_winner=_is_ahead(truth[true_turns.idxmin()], truth[order[0]]),
            reversals=reversals,
            turns_error=mean_interval(np.mean((observed - truth).to_numpy(), 1)),
        )
        found.append(ranking)
    return found


def _is_ahead(first: pd.Series, second: pd.Series) -> bool:
    return len(first) > 1 and mean_interval(first - second)["high"] < 0


def _grouped(table: pd.DataFrame, keys: list[str]) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    for values, group in table.groupby(keys, dropna=False, sort=False):
        named = zip(keys, values, strict=True)
        yield {key: None if it != it else it for key, it in named}, group  # NaN stands for None.
