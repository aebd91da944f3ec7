"""Describes a fit as an MLflow run."""

from collections.abc import Mapping

from kuaisim.platform.storage.layout import CurvePoint
from kuaisim.platform.tracking.mlflow_writer import SummaryRun
from kuaisim.simulator.simulator import Simulator

_METRICS = ("auc", "user_auc", "log_loss", "calibration_error", "logged_rate", "simulated_rate")


def fit_record(simulator: Simulator, files: Mapping[str, str]) -> SummaryRun:
    report = simulator.fit_report
    parts = {} if "choices" in report else {"": report, "unbiased_": report["unbiased"]}
    values = {
        f"{prefix}{metric}/{name}": value
        for prefix, metrics in parts.items()
        for metric in (_METRICS if metrics else ())
        for name, value in metrics[metric].items()
    }
    if choices := report.get("choices"):
        values |= {f"choices/{key}": choices[key] for key in ("precision", "popularity_precision")}
    else:
        values |= {f"validation_auc/{name}": it for name, it in report["validation"]["auc"].items()}
        values["drift/correlation"] = report["drift"]["correlation"]
    for name, means in (report.get("amounts") or {}).items():
        values |= {f"{kind}_mean/{name}": it["mean"] for kind, it in means.items()}
    values["exposure/auc"] = report.get("exposure", {}).get("auc")
    for name, terms in (report.get("correction") or {"terms": {}})["terms"].items():
        values |= {f"correction_{term}/{name}": value for term, value in terms.items()}
    values["returns/total_variation"] = (report["returns"] or {}).get("total_variation")
    known = {key: value for key, value in values.items() if value is not None}
    tags = {"simulator": simulator.name, "model": report["model"], "preset": report["preset"]}
    params = {key: report[key] for key in ("model", "preset", "seed", "split", "rows")}
    params |= {"settings": simulator.model.settings.model_dump(), "checksum": simulator.checksum}
    return SummaryRun(
        id=simulator.checksum[:16],
        name=f"{simulator.name} {report['model']}" + " (paper)" * (simulator.preset == "paper"),
        params=params,
        curve=[CurvePoint(user_steps=0, values=known)],
        tags=tags | {"stage": "fit"},
        files=files,
    )
