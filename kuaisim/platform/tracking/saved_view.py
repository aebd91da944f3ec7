"""A saved view for MLflow's pages, in the form that its own Share button writes."""

import base64
import json
import zlib
from collections.abc import Collection
from typing import Any

from kuaisim.envs.registry import TASKS
from kuaisim.platform.tracking.mlflow_writer import REQUESTED_AT_TAG

KEY = "kuaisim"
TAG = f"mlflow.sharedViewState.{KEY}"
_SECTIONS = ("retention", "session", "request", "behaviour", "train")
_PRIMARY_METRICS = [task.primary_metric for task in TASKS.values()]


def view(metrics: Collection[str], stage: str, requested_at: str) -> str:
    """Chart one command's runs of a stage, in a section for each time scale, the longest first.

    A label's seeds are one curve with a band. Each trial of a search has a separate curve.
    """
    charted = [name for name in metrics if name.partition("/")[0] in _SECTIONS]
    charted.sort(key=lambda name: (name not in _PRIMARY_METRICS, name))
    sections = [it for it in _SECTIONS if any(name.startswith(f"{it}/") for name in charted)]
    by_label = {
        "aggregateFunction": "average",
        "groupByKeys": [{"mode": "tag", "groupByData": "label"}],
    }
    finals = [f"metrics.`final/{name}`" for name in _PRIMARY_METRICS if name in metrics]
    state = {
        "searchFilter": f"tags.stage = '{stage}' and tags.`{REQUESTED_AT_TAG}` = '{requested_at}'",
        "selectedColumns": [*finals, "tags.`label`", "tags.`seed`"],
        "runsHiddenMode": "SHOW_ALL",
        "groupBy": by_label if stage == "run" else None,
        "isAccordionReordered": True,
        "compareRunSections": [
            {"uuid": name, "name": name, "display": name in _SECTIONS[:3], "isReordered": True}
            | {"columns": 2, "cardHeight": 420}
            for name in sections
        ],
        "compareRunCharts": [_chart(name, shown=True) for name in charted]
        + [_chart(name, shown=False) for name in metrics if name not in charted],
    }
    return f"deflate;{base64.b64encode(zlib.compress(json.dumps(state).encode())).decode()}"


def _chart(metric: str, shown: bool) -> dict[str, Any]:
    """MLflow adds a chart for each metric that has none, so unwanted charts are marked deleted."""
    section, _, name = metric.partition("/")
    chart = {"uuid": metric, "type": "LINE", "metricKey": metric, "deleted": not shown}
    if not shown:
        return chart
    axes = {"xAxisKey": "step", "yAxisKey": "metric", "scaleType": "linear", "lineSmoothness": 0}
    return (
        chart | axes | {"displayName": name, "metricSectionId": section, "runsCountToCompare": 100}
    )
