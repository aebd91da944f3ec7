"""The fully-observed study, as cells on the platform."""

from collections import defaultdict
from dataclasses import asdict
from functools import partial
from itertools import product
from typing import Annotated, Any

import pandas as pd
from pydantic import Field, field_validator

from kuaisim.core.plugin_sources import source_digest
from kuaisim.core.plugins import is_plugin
from kuaisim.core.seeding import digest
from kuaisim.core.settings import Seed
from kuaisim.data.readers.kuairec_labels import read_labels
from kuaisim.platform.config.run_config import RunConfig
from kuaisim.platform.execution.cached_tasks import CachedTask, run_cached
from kuaisim.platform.execution.driver import ProgressReporter, open_driver
from kuaisim.platform.storage.layout import CurvePoint
from kuaisim.platform.tracking.mlflow_writer import SummaryRun
from kuaisim.studies.conclusion import Conclusion, design_of, publish
from kuaisim.studies.kuairec import page
from kuaisim.studies.kuairec.exposure import EXPOSURES, Exposure
from kuaisim.studies.kuairec.judging import MEASURES, METHODS, judge, method_named, trained
from kuaisim.studies.kuairec.ranking import means, rankings

Density = Annotated[float, Field(ge=0.01, le=1, multiple_of=0.01)]
_REVISION = "0.1.0"
"""Change it when a change to the code alters a cell's result. Stored cells are then redone."""


class KuaiRecStudy(RunConfig):
    name: str = "kuairec"
    methods: list[str] = Field(list(METHODS), min_length=1, max_length=50)
    exposures: list[Exposure] = Field(list(EXPOSURES), min_length=1)
    densities: list[Density] = Field([tenths / 10 for tenths in range(1, 11)])
    """The whole matrix is always among them."""
    repeats: int = Field(10, ge=1, le=100)
    dialogues: int = Field(1000, ge=1, le=20_000)
    """Drawn for each repeat, setting and imputation."""
    seed: Seed = 0

    @field_validator("methods")
    @classmethod
    def _known(cls, names: list[str]) -> list[str]:
        return list({name: method_named(name) for name in names})

    @field_validator("exposures")
    @classmethod
    def _distinct(cls, exposures: list[Exposure]) -> list[Exposure]:
        return list(dict.fromkeys(exposures))

    @field_validator("densities")
    @classmethod
    def _with_the_whole(cls, densities: list[float]) -> list[float]:
        return sorted({*densities, 1.0})


def run_study(
    data: str, study: KuaiRecStudy, reporter: ProgressReporter, rerun: bool
) -> Conclusion:
    labels = read_labels(data)
    for note in labels.notes:
        reporter.say(note)
    fingerprint = labels.fingerprint
    cells = _cells(study, fingerprint)

    def shared(waiting: list[CachedTask]) -> list[object]:
        methods = {}
        names = dict.fromkeys(name for cell in waiting for name in cell.key["names"])
        for name in sorted(names, key=lambda name: not is_plugin(name)):  # Theirs may fail: first.
            reporter.say(f"Training {name}")
            methods[name] = trained(name, labels.training, study.seed)
        return [labels, methods]

    with open_driver(study, reporter) as driver:
        done = run_cached(driver, "cells", cells, rerun, shared)
        if done.failures:
            return Conclusion.failed(done.failures)
        found = pd.DataFrame(
            {key: cell.key[key] for key in ("exposure", "density", "repeat")} | row
            for cell, result in zip(cells, done.results, strict=True)
            for row in result
        )
        rows, ranked = means(found), rankings(found)
        for method in study.methods:
            driver.record(_record(study, fingerprint, method, rows))
        parts = page.parts(labels, design_of(study), rows, ranked)
        file = publish(driver, page.TITLE, fingerprint, parts, page.figures(ranked))
    document = {
        "page": file,
        "settings": design_of(study),
        "cells": len(cells),
        "reused": done.reused,
    }
    document |= {"rows": rows, "rankings": [asdict(ranking) for ranking in ranked]}
    return Conclusion(document, [page.whole(rows), page.straying(ranked)], [])


def _cells(study: KuaiRecStudy, fingerprint: str) -> list[CachedTask]:
    """Ours share their cells, and a user's method has its own. So adding one redoes nothing."""
    ours = [name for name in METHODS if name in study.methods]
    groups = [(ours, "")] * bool(ours)
    groups += [([name], source_digest(name)) for name in study.methods if is_plugin(name)]
    cells = []
    for (names, source), repeat, exposure, density in product(
        groups, range(study.repeats), study.exposures, study.densities
    ):
        given: dict[str, Any] = {"exposure": exposure, "density": density, "repeat": repeat}
        given |= {"names": names, "dialogues": study.dialogues, "seed": study.seed}
        key = given | {"labels": fingerprint, "source": source, "version": _REVISION}
        cells.append(
            CachedTask(f"{exposure} {density} repeat {repeat}", key, partial(judge, **given))
        )
    return cells


def _record(
    study: KuaiRecStudy, fingerprint: str, method: str, rows: list[dict[str, Any]]
) -> SummaryRun:
    """Its curves' step is the density, in percent."""
    steps: dict[int, dict[str, float]] = defaultdict(dict)
    for row in rows:
        if row["method"] == method:
            where = f"{row['exposure']} {row['imputation'] or 'as drawn'}"
            values = {f"{row['setting']} {measure}/{where}": row[measure] for measure in MEASURES}
            steps[round(100 * row["density"])] |= values
    params = design_of(study) | {"methods": method, "labels": fingerprint}
    curve = [CurvePoint(user_steps=step, values=values) for step, values in steps.items()]
    return SummaryRun(digest(params)[:16], method, params, curve, {"stage": "study"})
