"""What all the studies share: their findings are shown and saved in the same way."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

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


class Findings(ABC):
    """What a study found, in each of the forms that `publish` needs."""

    title: ClassVar[str]

    @abstractmethod
    def page(self) -> Iterator[Part]:
        """Yield the parts of the HTML page."""

    @abstractmethod
    def tables(self) -> list[Table]:
        """Return the main tables, for the terminal."""

    @abstractmethod
    def metrics(self) -> dict[str, float | None]:
        """Return the main numbers, for MLflow."""

    @abstractmethod
    def document(self) -> dict[str, Any]:
        """Return all the numbers as JSON values."""


@dataclass(frozen=True)
class StudyResult:
    document: dict[str, Any]
    """What `--json` prints."""
    tables: list[Table]
    """What is printed without `--json`."""
    failures: list[Failure]
    """If there are any, the study has no results."""

    @classmethod
    def failed(cls, failures: list[Failure]) -> "StudyResult":
        return cls({"page": None}, [], failures)


def settings_of(study: RunConfig) -> dict[str, Any]:
    """Return a study's settings, without those that only say where and how it runs."""
    return study.model_dump(exclude=set(RunConfig.model_fields))


def publish(driver: Driver, findings: Findings, fingerprint: str) -> StudyResult:
    """Write the page into storage, and log it with the metrics as the MLflow run `summary`.

    MLflow keeps a summary for each `fingerprint` of the data. Storage keeps only the latest page.
    """
    name = f"{driver.run_config.name}.html"
    page = render(findings.title, findings.page())
    file = driver.storage.root / name
    file.write(page.encode())

    settings = settings_of(driver.run_config)
    params = settings | {"data": fingerprint}
    values = {key: value for key, value in findings.metrics().items() if value is not None}
    curve = [CurvePoint(user_steps=0, values=values)]
    run_id = digest([findings.title, params])[:16]
    driver.record(SummaryRun(run_id, "summary", params, curve, {"stage": "study"}, {name: page}))

    document = {"page": str(file), "settings": settings, **findings.document()}
    return StudyResult(document, findings.tables(), failures=[])


def in_words(key: str) -> str:
    return key.replace("_", " ")


def kendall_tau(first: ArrayLike, second: ArrayLike) -> float | None:
    """Return Kendall's tau-b of two lists of scores, or None if either list is constant."""
    scores = np.asarray(first, float), np.asarray(second, float)
    return float(kendalltau(*scores).statistic) if all(map(np.ptp, scores)) else None
