"""What every study ends with."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kuaisim.core.seeding import digest
from kuaisim.platform.config.run_config import RunConfig
from kuaisim.platform.execution.driver import Driver, Failure
from kuaisim.platform.storage.layout import CurvePoint
from kuaisim.platform.tracking.mlflow_writer import SummaryRun
from kuaisim.reporting.page import Part, render
from kuaisim.reporting.tables import Table


@dataclass(frozen=True)
class Conclusion:
    document: dict[str, Any]
    """For `--json`."""
    tables: list[Table]
    """For a terminal."""
    failures: list[Failure]
    """With any, there are no results."""

    @classmethod
    def failed(cls, failures: list[Failure]) -> "Conclusion":
        return cls({"page": None}, [], failures)


def design_of(study: RunConfig) -> dict[str, Any]:
    """The study's own settings."""
    return study.model_dump(exclude=set(RunConfig.model_fields))


def publish(
    driver: Driver,
    title: str,
    data: str,
    parts: Iterable[Part],
    figures: Mapping[str, float | None],
) -> str:
    """Write the page into storage, and log it with the figures as the run `summary`.

    `data` is a fingerprint. MLflow keeps a summary for each, and storage the latest page.
    """
    name, page = f"{driver.run_config.name}.html", render(title, parts)
    (file := driver.storage.root / name).write(page.encode())
    design = design_of(driver.run_config) | {"data": data}
    values = {key: value for key, value in figures.items() if value is not None}
    curve, tags = [CurvePoint(user_steps=0, values=values)], {"stage": "study"}
    driver.record(
        SummaryRun(digest([title, design])[:16], "summary", design, curve, tags, {name: page})
    )
    return str(file)
