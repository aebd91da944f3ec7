"""From the cells' figures to means, and to how far each ranking of the methods strays."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from kuaisim.envs.intervals import Estimate, mean_of
from kuaisim.studies.agreement import kendall_tau
from kuaisim.studies.kuairec.judging import MEASURES

CONDITION = ["setting", "exposure", "density", "imputation"]


@dataclass(frozen=True)
class Ranking:
    """Of the methods by their turns, under one condition."""

    setting: str
    exposure: str
    density: float
    imputation: str | None
    order: list[str]
    """Best first."""
    tau: float | None
    """Kendall's, with the fully observed ranking."""
    regret: float
    """The turns that its winner takes beyond the true winner's, when fully observed."""
    wrong_winner: bool
    """Whether that regret is clear."""
    reversals: list[tuple[str, str]]
    """Pairs whose first is clearly ahead here, and clearly behind when fully observed."""
    turns_error: Estimate
    """The methods' mean turns less their fully observed ones."""


def means(cells: pd.DataFrame) -> list[dict[str, Any]]:
    """Each measure's mean over the repeats, with its 95% interval as `_low` and `_high`."""
    rows = []
    for condition, group in _grouped(cells, ["method", *CONDITION]):
        for measure in MEASURES:
            found = mean_of(group[measure])
            ends = {f"{measure}_low": found["low"], f"{measure}_high": found["high"]}
            condition |= {measure: found["mean"], **ends}
        rows.append(condition)
    return rows


def rankings(cells: pd.DataFrame) -> list[Ranking]:
    """A difference is clear if its interval, paired by repeat, excludes zero."""
    turns = [
        (condition, group.pivot(index="repeat", columns="method", values="turns"))
        for condition, group in _grouped(cells, CONDITION)
    ]
    whole = {condition["setting"]: of for condition, of in turns if condition["density"] == 1}
    found = []
    for condition, here in turns:
        truth = whole[condition["setting"]]
        order, true_turns = list(here.mean().sort_values(kind="stable").index), truth.mean()
        reversals = [
            (ahead, behind)
            for ahead, behind in combinations(order, 2)
            if _clearly_fewer(here[ahead], here[behind])
            and _clearly_fewer(truth[behind], truth[ahead])
        ]
        ranking = Ranking(
            **condition,
            order=order,
            tau=kendall_tau(here.mean(), true_turns),
            regret=float(true_turns[order[0]] - true_turns.min()),
            wrong_winner=_clearly_fewer(truth[true_turns.idxmin()], truth[order[0]]),
            reversals=reversals,
            turns_error=mean_of(np.mean((here - truth).to_numpy(), 1)),
        )
        found.append(ranking)
    return found


def _clearly_fewer(first: pd.Series, second: pd.Series) -> bool:
    return len(first) > 1 and mean_of(first - second)["high"] < 0


def _grouped(cells: pd.DataFrame, keys: list[str]) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    for values, group in cells.groupby(keys, dropna=False, sort=False):
        named = zip(keys, values, strict=True)
        yield {key: None if it != it else it for key, it in named}, group
