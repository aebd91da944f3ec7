"""Saved views for MLflow's pages, in the form that its own Share button writes."""

import base64
import json
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from kuaisim.envs.registry import TASKS
from kuaisim.platform.tracking.mlflow_reader import LoggedRun
from kuaisim.platform.tracking.mlflow_writer import REQUESTED_AT_TAG

_SECTIONS = ("retention", "session", "request", "behaviour", "train")
_PRIMARY_METRICS = [task.primary_metric for task in TASKS.values()]
_SETTING_PREFIXES = ("settings.", "env.")


def tag(key: str) -> str:
    """The experiment's tag that holds the view which an address names by `key`."""
    return f"mlflow.sharedViewState.{key}"


def curves(runs: Sequence[LoggedRun]) -> str:
    """Chart one command's runs of a stage, in a section for each tier, the longest first.

    A label's seeds are one curve with a band. Each trial of a search has a separate curve.
    """
    metrics = _metrics(runs)
    charted = [name for name in metrics if name.partition("/")[0] in _SECTIONS]
    charted.sort(key=lambda name: (name not in _PRIMARY_METRICS, name))
    sections = [
        section for section in _SECTIONS if any(name.startswith(f"{section}/") for name in charted)
    ]
    by_label = {
        "aggregateFunction": "average",
        "groupByKeys": [{"mode": "tag", "groupByData": "label"}],
    }
    finals = [f"metrics.`final/{name}`" for name in _PRIMARY_METRICS if name in metrics]
    state = {
        "selectedColumns": [*finals, "tags.`label`", "tags.`seed`"],
        "groupBy": by_label if runs[0].tags["stage"] == "run" else None,
        "compareRunSections": [
            {"uuid": name, "name": name, "display": name in _SECTIONS[:3], "isReordered": True}
            | {"columns": 2, "cardHeight": 420}
            for name in sections
        ],
        "compareRunCharts": [_chart(name, shown=True) for name in charted]
        + [_chart(name, shown=False) for name in metrics if name not in charted],
    }
    return _encoded(runs, state)


def settings(runs: Sequence[LoggedRun]) -> str | None:
    """Plot the primary metric against each setting that varies, or return None if none does.

    MLflow's compare-runs page is not used, because an address cannot choose what it plots. A
    scatter chart also leaves out the runs that lack its setting, such as the baselines.
    """
    keys = varying_settings(runs)
    if not keys:
        return None
    metric = TASKS[runs[0].params["task"]].primary_metric
    # A search's trial that was stopped early has no final figure, and is shown at its last score.
    metric = f"final/{metric}" if runs[0].tags["stage"] == "run" else metric
    scatters = [
        {"uuid": key, "type": "SCATTER", "metricSectionId": "settings", "deleted": False}
        | {"xaxis": {"key": key, "type": "PARAM"}, "yaxis": {"key": metric, "type": "METRIC"}}
        | {"runsCountToCompare": len(runs)}
        for key in keys
    ]
    section = {"uuid": "settings", "name": "settings", "display": True, "isReordered": True}
    state = {
        "selectedColumns": [f"metrics.`{metric}`", *(f"params.`{key}`" for key in keys)],
        "groupBy": None,
        "compareRunSections": [section | {"columns": min(2, len(keys)), "cardHeight": 420}],
        "compareRunCharts": scatters + [_chart(name, shown=False) for name in _metrics(runs)],
    }
    # A chart's legend lists every run in the view, even one that has no point.
    learners_only = all(key.startswith("settings.") for key in keys)
    return _encoded(runs, state, ["tags.learns = 'true'"] if learners_only else [])


def varying_settings(runs: Sequence[LoggedRun]) -> list[str]:
    """The settings that differ between runs of the same algorithm."""
    values = defaultdict(set)
    for run in runs:
        for key, value in run.params.items():
            if key.startswith(_SETTING_PREFIXES):
                values[run.params["algorithm"], key].add(value)
    return sorted({key for (_, key), found in values.items() if len(found) > 1})


def _metrics(runs: Sequence[LoggedRun]) -> list[str]:
    return sorted({metric for run in runs for metric in run.latest})


def _encoded(
    runs: Sequence[LoggedRun], view: Mapping[str, Any], filters: Sequence[str] = ()
) -> str:
    """`runs` are those of one command and one stage, and the view shows no others."""
    stage = runs[0].tags["stage"]
    requested_at = runs[0].requested_at
    command = [f"tags.stage = '{stage}'", f"tags.`{REQUESTED_AT_TAG}` = '{requested_at}'"]
    state = {
        "searchFilter": " and ".join([*command, *filters]),
        "runsHiddenMode": "SHOW_ALL",
        "isAccordionReordered": True,
        **view,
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
