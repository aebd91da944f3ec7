"""The warnings of a fit's report, for callers that hold it as a dict."""

from collections.abc import Mapping
from typing import Any

from kuaisim.simulator.report import FitReport


def stale_item_notes(report: Mapping[str, Any]) -> list[str]:
    return FitReport.from_dict(report).stale_item_notes() if "model" in report else []


def leak_notes(report: Mapping[str, Any]) -> list[str]:
    return FitReport.from_dict(report).leak_notes() if "model" in report else []
