"""Describes a fit as an MLflow run."""

from collections.abc import Mapping

from kuaisim.platform.storage.layout import CurvePoint
from kuaisim.platform.tracking.mlflow_writer import SummaryRun
from kuaisim.simulator.report import BehaviourReport, FitReport
from kuaisim.simulator.simulator import Simulator


def fit_record(simulator: Simulator, files: Mapping[str, str]) -> SummaryRun:
    report = simulator.report
    assert report is not None
    name = f"{simulator.name} {report.model}"
    if report.preset == "paper":
        name += " (paper)"
    defined = {key: value for key, value in _metrics(report).items() if value is not None}
    return SummaryRun(
        id=simulator.checksum[:16],
        name=name,
        params={
            "model": report.model,
            "preset": report.preset,
            "seed": report.seed,
            "split": report.split,
            "rows": report.rows,
            "settings": simulator.model.settings.model_dump(),
            "checksum": simulator.checksum,
        },
        curve=[CurvePoint(user_steps=0, values=defined)],
        tags={
            "simulator": simulator.name,
            "model": report.model,
            "preset": report.preset,
            "stage": "fit",
        },
        files=files,
    )


def _metrics(report: FitReport) -> dict[str, float | None]:
    metrics: dict[str, float | None] = {}
    if report.responses is not None:
        metrics |= _behaviour_metrics(report.responses.test, prefix="")
        if report.responses.unbiased is not None:
            metrics |= _behaviour_metrics(report.responses.unbiased.behaviours, prefix="unbiased_")
        for name, auc in report.responses.validation.auc.items():
            metrics[f"validation_auc/{name}"] = auc
        if report.responses.drift is not None:
            metrics["drift/correlation"] = report.responses.drift.correlation
    if report.ranking is not None:
        metrics["ranking/simulator"] = report.ranking.score
        for name, model in report.ranking.ordinary.items():
            metrics[f"ranking/{name}"] = model.score
    if report.choices is not None:
        metrics["choices/precision"] = report.choices.precision
        metrics["choices/popularity_precision"] = report.choices.popularity_precision
    for name, amount in (report.amounts or {}).items():
        metrics[f"logged_mean/{name}"] = amount.logged.mean
        metrics[f"simulated_mean/{name}"] = amount.simulated.mean
    if report.exposure is not None:
        metrics["exposure/auc"] = report.exposure.auc
    if report.correction is not None:
        for name, terms in report.correction.terms.items():
            metrics |= {f"correction_{term}/{name}": value for term, value in terms.items()}
    if report.returns is not None:
        metrics["returns/total_variation"] = report.returns.total_variation
    return metrics


def _behaviour_metrics(
    behaviours: Mapping[str, BehaviourReport], prefix: str
) -> dict[str, float | None]:
    metrics: dict[str, float | None] = {}
    for name, behaviour in behaviours.items():
        metrics |= {
            f"{prefix}auc/{name}": behaviour.simulator.auc,
            f"{prefix}user_auc/{name}": behaviour.simulator.user_auc,
            f"{prefix}log_loss/{name}": behaviour.simulator.log_loss,
            f"{prefix}calibration_error/{name}": behaviour.simulator.calibration_error,
            f"{prefix}logged_rate/{name}": behaviour.logged_rate,
            f"{prefix}simulated_rate/{name}": behaviour.simulated_rate,
        }
    return metrics
