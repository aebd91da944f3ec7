"""The benchmark's results, in the form that both the published file and a user's run have."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel, ValidationError

from kuaisim.core.errors import InputError, first_line
from kuaisim.core.statistics import Estimate
from kuaisim.envs.registry import TASKS
from kuaisim.platform.execution.run import ExperimentResult
from kuaisim.reporting.aggregate import aggregate

VERSION = 1
"""The benchmark's version. A change to what a setting measures needs a new one."""
FILE = "published.json"


class Result(BaseModel):
    """One row's result on one setting: the task's primary metric, with its 95% interval."""

    mean: float
    low: float
    high: float
    gap_closed: float | None
    seconds: float | None
    """The mean time of a seed's training, or None if the row does not learn."""

    @property
    def estimate(self) -> Estimate:
        return Estimate(mean=self.mean, low=self.low, high=self.high)

    def covers(self, value: float) -> bool:
        return self.low <= value <= self.high or math.isclose(value, self.mean, rel_tol=1e-6)


class Row(BaseModel):
    task: str
    label: str
    algorithm: str
    offline: bool
    results: dict[str, Result]
    """Its result on each setting that it ran on."""
    aggregate: dict[str, float] | None
    """The `mean`, `low` and `high` of its gap closed over the task's aggregated settings."""

    @property
    def learns(self) -> bool:
        return any(result.seconds is not None for result in self.results.values())


class PublishedSetting(BaseModel):
    conditions: dict[str, Any]
    gap: tuple[str, str] | None
    """The references at 0% and 100% of its gap closed."""
    aggregated: bool


class Published(BaseModel):
    version: int = VERSION
    kuaisim: str
    """The release that ran them."""
    settings: dict[str, PublishedSetting]
    rows: list[Row]

    @staticmethod
    def read(folder: Path) -> "Published | None":
        file = folder / FILE
        if not file.exists():
            return None
        try:
            return Published.model_validate_json(file.read_bytes())
        except ValidationError as error:
            raise InputError(
                f"{file} is damaged ({first_line(error)}). Install kuaisim again."
            ) from None

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")


def rows_of(
    task: str, results: Mapping[str, ExperimentResult], aggregated: Sequence[str]
) -> list[Row]:
    """Gather each label's results on a task's settings. A missing one leaves it no aggregate."""
    leaderboards = {
        name: results[name].leaderboard if name in results else [] for name in aggregated
    }
    rows: dict[str, Row] = {}
    for name, result in results.items():
        for ranked in result.leaderboard:
            label = ranked.label
            if label not in rows:
                score = aggregate(task, label, leaderboards).score if aggregated else None
                about = {"algorithm": ranked.algorithm, "offline": ranked.offline}
                rows[label] = Row.model_validate(
                    {"task": task, "label": label, **about, "results": {}, "aggregate": score}
                )
            trained = [run for run in result.runs if run.policy != run.algorithm]
            seconds = [run.seconds for run in trained if run.label == label]
            rows[label].results[name] = Result(
                **ranked.metrics[TASKS[task].primary_metric],
                gap_closed=ranked.gap_closed,
                seconds=round(fmean(seconds), 1) if seconds else None,
            )
    return list(rows.values())
