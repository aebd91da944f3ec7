"""A study's result, and how it is saved to storage and MLflow."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import kendalltau

from kuaisim.core.seeding import digest
from kuaisim.platform.config.run_config import RunConfig
from kuaisim.platform.execution.driver import Driver, Failure
from kuaisim.platform.storage.layout import CurvePoint
from kuaisim.platform.tracking.mlflow_writer import SummaryRun
from kuaisim.reporting.page import Part, render
from kuaisim.reporting.tables import Table


@dataclass(frozen=True)
class StudyResult:
    document: dict[str, Any]
    """It is what `--json` prints. Otherwise the tables are printed."""
    tables: list[Table]
    failures: list[Failure]
    """If there are any, the study has no results."""

    @classmethod
    def failed(cls, failures: list[Failure]) -> "StudyResult":
        return cls({"page": None}, [], failures)


def settings_of(study: RunConfig) -> dict[str, Any]:
    """Leave out the settings that only say where and how the study runs."""
    return study.model_dump(exclude=set(RunConfig.model_fields))


def publish(
    driver: Driver,
    title: str,
    fingerprint: str,
    parts: Iterable[Part],
    metrics: Mapping[str, float | None],
) -> str:
    """Write the page into storage, and log it with the metrics as the run `summary`.

    MLflow keeps a summary for each `fingerprint` of the data. Storage keeps only the latest page.
    """
    name, page = f"{driver.run_config.name}.html", render(title, parts)
    (file := driver.storage.root / name).write(page.encode())
    settings = settings_of(driver.run_config) | {"data": fingerprint}
    values = {key: value for key, value in metrics.items() if value is not None}
    curve, tags = [CurvePoint(user_steps=0, values=values)], {"stage": "study"}
    driver.record(
        SummaryRun(digest([title, settings])[:16], "summary", settings, curve, tags, {name: page})
    )
    return str(file)


def kendall_tau(first: ArrayLike, second: ArrayLike) -> float | None:
    """Return Kendall's tau-b of two lists of scores, or None if either list is constant."""
    scores = np.asarray(first, float), np.asarray(second, float)
    return float(kendalltau(*scores).statistic) if all(map(np.ptp, scores)) else None
