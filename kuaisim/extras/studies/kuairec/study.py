"""Runs the fully-observed study as cached Ray tasks, and records its results."""

from collections import defaultdict
from functools import partial
from itertools import product
from typing import Annotated, Any

import pandas as pd
from pydantic import Field, field_validator

from kuaisim.core.plugins.loading import is_plugin
from kuaisim.core.plugins.sources import running_digest
from kuaisim.core.seeding import digest
from kuaisim.core.settings import Seed
from kuaisim.data.readers.kuairec import read_labels
from kuaisim.extras.studies.kuairec.findings import KuaiRecFindings, means, rankings
from kuaisim.extras.studies.kuairec.judging import (
    METHODS,
    METRICS,
    evaluate_methods,
    train_method,
)
from kuaisim.extras.studies.kuairec.sparse_data import EXPOSURES, Exposure
from kuaisim.extras.studies.results import StudyResult, publish, settings_of
from kuaisim.platform.config.run_config import RunConfig
from kuaisim.platform.execution.cached_tasks import CachedTask, run_cached
from kuaisim.platform.execution.driver import ProgressReporter, open_driver
from kuaisim.platform.storage.layout import CurvePoint
from kuaisim.platform.tracking.mlflow_writer import SummaryRun

Density = Annotated[float, Field(ge=0.01, le=1, multiple_of=0.01)]
_REVISION = "0.1.0"
"""Change it when a change to the code alters a task's result. Stored tasks are then redone."""


class KuaiRecStudy(RunConfig):
    name: str = "kuairec"
    methods: list[str] = Field(list(METHODS.built_in), min_length=1, max_length=50)
    exposures: list[Exposure] = Field(list(EXPOSURES), min_length=1)
    densities: list[Density] = Field([tenths / 10 for tenths in range(1, 11)])
    """A density of 1, which is the whole matrix, is always added."""
    repeats: int = Field(10, ge=1, le=100)
    dialogues: int = Field(1000, ge=1, le=20_000)
    """This many are drawn for each repeat, setting and imputation."""
    seed: Seed = 0

    @field_validator("methods")
    @classmethod
    def _known(cls, names: list[str]) -> list[str]:
        for name in names:
            METHODS.class_of(name)
        return list(dict.fromkeys(names))

    @field_validator("exposures")
    @classmethod
    def _distinct(cls, exposures: list[Exposure]) -> list[Exposure]:
        return list(dict.fromkeys(exposures))

    @field_validator("densities")
    @classmethod
    def _with_full_density(cls, densities: list[float]) -> list[float]:
        return sorted({*densities, 1.0})


def run_study(
    data: str, study: KuaiRecStudy, reporter: ProgressReporter, rerun: bool
) -> StudyResult:
    labels = read_labels(data)
    for note in labels.notes:
        reporter.notify(note)
    fingerprint = labels.fingerprint

    def shared(waiting: list[CachedTask]) -> list[object]:
        """Train the methods that the unfinished tasks need. All tasks get them and the labels."""
        methods = {}
        names = dict.fromkeys(name for task in waiting for name in task.key["names"])
        # Custom methods are trained first, because they are the likeliest to fail.
        for name in sorted(names, key=lambda name: not is_plugin(name)):
            reporter.notify(f"Training {name}")
            methods[name] = train_method(name, labels.training, study.seed)
        return [labels, methods]

    with open_driver(study, reporter) as driver:
        tasks = _tasks(study, fingerprint)
        done = run_cached(driver, "cells", tasks, rerun, shared)
        if done.failures:
            return StudyResult.failed(done.failures)
        found = pd.DataFrame(
            {key: task.key[key] for key in ("exposure", "density", "repeat")} | row
            for task, result in zip(tasks, done.results, strict=True)
            for row in result
        )
        rows = means(found)
        for method in study.methods:
            driver.record(_record(study, fingerprint, method, rows))
        findings = KuaiRecFindings(
            labels, settings_of(study), rows, rankings(found), tasks=len(tasks), reused=done.reused
        )
        return publish(driver, findings, fingerprint)


def _tasks(study: KuaiRecStudy, fingerprint: str) -> list[CachedTask]:
    """Make a task for each repeat, exposure and density, which scores all the built-in methods.

    A custom method has tasks of its own, so that a change to its code redoes only those.
    """
    built_in = [name for name in METHODS.built_in if name in study.methods]
    groups = [(built_in, "")] if built_in else []
    groups += [([name], running_digest(name)) for name in study.methods if is_plugin(name)]
    tasks = []
    for (names, source), repeat, exposure, density in product(
        groups, range(study.repeats), study.exposures, study.densities
    ):
        given: dict[str, Any] = {"exposure": exposure, "density": density, "repeat": repeat}
        given |= {"names": names, "dialogues": study.dialogues, "seed": study.seed}
        key = given | {"labels": fingerprint, "source": source, "version": _REVISION}
        name = f"{exposure} {density} repeat {repeat}"
        tasks.append(CachedTask(name, key, partial(evaluate_methods, **given), names))
    return tasks


def _record(
    study: KuaiRecStudy, fingerprint: str, method: str, rows: list[dict[str, Any]]
) -> SummaryRun:
    """Make a method's MLflow run. The step of its curves is the density, in percent."""
    steps: dict[int, dict[str, float]] = defaultdict(dict)
    for row in rows:
        if row["method"] == method:
            where = f"{row['exposure']} {row['imputation'] or 'as drawn'}"
            values = {f"{row['setting']} {metric}/{where}": row[metric] for metric in METRICS}
            steps[round(100 * row["density"])] |= values
    params = settings_of(study) | {"methods": method, "labels": fingerprint}
    curve = [CurvePoint(user_steps=step, values=values) for step, values in steps.items()]
    return SummaryRun(digest(params)[:16], method, params, curve, {"stage": "study"})
