"""The study's findings: how each ranking differs from the fully observed one, and their page."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd

from kuaisim.core.statistics import Estimate, mean_interval
from kuaisim.data.readers.kuairec import Labels
from kuaisim.extras.studies.kuairec.dialogue import SETTINGS
from kuaisim.extras.studies.kuairec.judging import METRICS
from kuaisim.extras.studies.results import Findings, in_words, kendall_tau
from kuaisim.reporting.page import Bullets, Chart, Charts, Heading, Part, Series, axis_range
from kuaisim.reporting.tables import Table, interval, number

_CONDITION = ["setting", "exposure", "density", "imputation"]
_IMPUTATIONS = {None: "as drawn", "mf": "plain MF", "exposure_mf": "exposure-aware MF"}
_PERCENT = {"tickformat": ".0%"}

Means = Sequence[Mapping[str, Any]]
"""The result of `means`: a mapping for each method and condition."""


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
    for condition, group in _grouped(results, ["method", *_CONDITION]):
        for metric in METRICS:
            found = mean_interval(group[metric])
            ends = {f"{metric}_low": found["low"], f"{metric}_high": found["high"]}
            condition |= {metric: found["mean"], **ends}
        rows.append(condition)
    return rows


def rankings(results: pd.DataFrame) -> list[Ranking]:
    """Rank the methods under each condition, and compare that with the fully observed ranking."""
    turns = [
        (condition, group.pivot(index="repeat", columns="method", values="turns"))
        for condition, group in _grouped(results, _CONDITION)
    ]
    full = {condition["setting"]: table for condition, table in turns if condition["density"] == 1}
    found = []
    for condition, observed in turns:
        truth = full[condition["setting"]]
        order = list(observed.mean().sort_values(kind="stable").index)
        true_turns = truth.mean()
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
    """Whether the first takes significantly fewer turns, when the two are paired by repeat."""
    return len(first) > 1 and mean_interval(first - second)["high"] < 0


def _grouped(table: pd.DataFrame, keys: list[str]) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    for values, group in table.groupby(keys, dropna=False, sort=False):
        named = zip(keys, values, strict=True)
        # pandas has turned the imputation None into NaN.
        yield {key: None if pd.isna(value) else value for key, value in named}, group


@dataclass(frozen=True)
class KuaiRecFindings(Findings):
    title = "Does sparse, biased data pick the wrong winner?"

    labels: Labels
    settings: Mapping[str, Any]
    rows: Means
    ranked: Sequence[Ranking]
    tasks: int
    reused: int
    """How many of the tasks had a result in storage already."""

    def page(self) -> Iterator[Part]:
        labels, settings = self.labels, self.settings
        users, items = labels.positives.shape
        yield (
            f"{users:,} users each saw {items:,} videos, and liked {int(labels.positives.sum()):,} "
            "times. That matrix is cut down, and conversational recommenders are scored on what is "
            f"left. They learn from {len(labels.training.users):,} positives outside it. The "
            "protocol is KuaiRec's (Gao et al., CIKM 2022), and the choice of methods is kuaisim's."
        )
        yield (
            f"Each number is from {settings['repeats']} repeats of {settings['dialogues']:,} "
            "sampled dialogues. Its 95% interval is over the repeats, so it covers both the "
            "entries and the dialogues that were drawn. Fewer turns are better, and a failure "
            "counts as 15."
        )
        yield Heading("Fully observed")
        yield _fully_observed(self.rows)
        yield Heading("Errors in the ranking")
        yield Bullets(
            [
                "Tau is Kendall's, between the ranking by turns and the fully observed one.",
                "Regret is how many more turns the winner takes than the true winner, fully "
                "observed.",
                "A winner counts as wrong where its regret is significant, paired by repeat.",
                "A reversal is a pair that is significantly in one order here, and in the other "
                "when fully observed. Methods that are nearly tied can lower tau without one.",
            ]
        )
        yield _ranking_errors(self.ranked)
        exposures = settings["exposures"]
        yield _by_density(self.ranked, exposures, "tau", lambda ranking: ranking.tau)
        yield _by_density(
            self.ranked, exposures, "error in turns", lambda ranking: ranking.turns_error["mean"]
        )
        for setting, metric in product(SETTINGS, METRICS):
            yield Heading(f"{setting.capitalize()}-target: {in_words(metric)}")
            chosen = [row for row in self.rows if row["setting"] == setting]
            yield _curves(chosen, exposures, metric)

    def tables(self) -> list[Table]:
        return [_fully_observed(self.rows), _ranking_errors(self.ranked)]

    def metrics(self) -> dict[str, float | None]:
        return {
            f"{setting} tau/{exposure} {imputation or 'as drawn'}": _mean_tau(group)
            for (setting, exposure, imputation), group in _partly_observed(self.ranked).items()
        }

    def document(self) -> dict[str, Any]:
        return {
            "cells": self.tasks,
            "reused": self.reused,
            "rows": self.rows,
            "rankings": [asdict(ranking) for ranking in self.ranked],
        }


def _fully_observed(rows: Means) -> Table:
    full = {(row["setting"], row["method"]): row for row in rows if row["density"] == 1}
    order = sorted(full.values(), key=lambda row: (SETTINGS.index(row["setting"]), row["turns"]))
    lines = [
        [row["method"], row["setting"], *(interval(_estimate(row, metric)) for metric in METRICS)]
        for row in order
    ]
    return Table(["method", "target", *map(in_words, METRICS)], lines)


def _ranking_errors(ranked: Sequence[Ranking]) -> Table:
    rows = [
        [
            exposure,
            setting,
            _IMPUTATIONS[imputation],
            number(_mean_tau(group), ".2f"),
            f"{sum(ranking.wrong_winner for ranking in group)} of {len(group)}",
            f"{max(ranking.regret for ranking in group):.3f}",
            str(sum(len(ranking.reversals) for ranking in group)),
            interval(group[0].turns_error, "+.2f"),
        ]
        for (setting, exposure, imputation), group in _partly_observed(ranked).items()
    ]
    lowest = f"error in turns at {min(ranking.density for ranking in ranked):.0%}"
    headers = ["exposure", "target", "estimation", "mean tau", "wrong winners", "worst regret"]
    return Table([*headers, "reversals", lowest], rows, "Over the densities below 100%")


def _partly_observed(ranked: Sequence[Ranking]) -> dict[tuple[str, str, str | None], list[Ranking]]:
    groups = defaultdict(list)
    for ranking in sorted(ranked, key=lambda ranking: SETTINGS.index(ranking.setting)):
        if ranking.density < 1:
            groups[ranking.setting, ranking.exposure, ranking.imputation].append(ranking)
    return groups


def _mean_tau(group: Sequence[Ranking]) -> float | None:
    taus = [ranking.tau for ranking in group if ranking.tau is not None]
    return sum(taus) / len(taus) if taus else None


def _by_density(
    ranked: Sequence[Ranking],
    exposures: Sequence[str],
    name: str,
    value: Callable[[Ranking], float | None],
) -> Charts:
    charts = []
    axis = axis_range(map(value, ranked))
    for setting, exposure in product(SETTINGS, exposures):
        series = []
        for imputation, words in _IMPUTATIONS.items():
            condition = (setting, exposure, imputation)
            line = [
                ranking
                for ranking in ranked
                if (ranking.setting, ranking.exposure, ranking.imputation) == condition
            ]
            densities = [ranking.density for ranking in line]
            series.append(Series(words, densities, list(map(value, line))))
        title = f"{setting}-target, {exposure}"
        charts.append(Chart(title, "density", name, series, _PERCENT, axis))
    return Charts(charts, len(exposures))


def _curves(rows: Means, exposures: Sequence[str], metric: str) -> Charts:
    charts = []
    axis = axis_range(row[metric] for row in rows)
    for imputation, exposure in product(_IMPUTATIONS, exposures):
        lines = defaultdict(list)
        for row in rows:
            if (row["imputation"], row["exposure"]) == (imputation, exposure):
                lines[row["method"]].append({"x": row["density"], **_estimate(row, metric)})
        series = []
        for method, line in lines.items():
            x, y, low, high = (
                [point[key] for point in line] for key in ("x", "mean", "low", "high")
            )
            series.append(Series(method, x, y, band=(low, high)))
        title = f"{exposure}, {_IMPUTATIONS[imputation]}"
        charts.append(Chart(title, "density", in_words(metric), series, _PERCENT, axis))
    return Charts(charts, len(exposures))


def _estimate(row: Mapping[str, Any], metric: str) -> dict[str, float]:
    return {"mean": row[metric], "low": row[f"{metric}_low"], "high": row[f"{metric}_high"]}
